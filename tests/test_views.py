import numpy as np
import pytest
from fake_dicom import make_dicom, phantom
from pydicom import Dataset

from rrg.errors import UserError
from rrg.images import Preprocessing
from rrg.views import frontal_first, read_views

AS_IS = Preprocessing(size=32)
FRONT = phantom(32, 32)
SIDE = FRONT.T.copy()


def view_code(meaning):
    code = Dataset()
    code.CodeMeaning = meaning
    return [code]


def lateral(**attributes):
    return make_dicom(SIDE, **{"ViewPosition": "LL"} | attributes)


@pytest.mark.parametrize(
    "clue",
    [
        {"ViewPosition": "LL"},
        {"ViewPosition": "RL"},
        {"ViewPosition": "LATERAL"},
        {"ViewPosition": None, "ViewCodeSequence": view_code("left lateral")},
        {"ViewPosition": "", "SeriesDescription": "Chest Lat"},
        {"ViewPosition": None, "SeriesDescription": "PA and lateral", "PatientOrientation": ["A", "F"]},
    ],
)
def test_a_lateral_view_goes_second(clue):
    side, front = lateral(**clue), make_dicom(FRONT, ViewPosition=None)
    views = read_views([side, front], 2, AS_IS)
    assert np.array_equal(views.pixels, [FRONT, SIDE])
    assert (views.order, views.warnings) == ((1, 0), ())
    assert [header.SOPInstanceUID for header in views.headers] == [front.SOPInstanceUID, side.SOPInstanceUID]


def test_a_frontal_view_goes_before_an_unknown_one():
    views = read_views([SIDE, make_dicom(FRONT, ViewPosition="AP")], 2, AS_IS)
    assert (views.order, len(views.headers)) == ((1, 0), 1)


def test_plain_images_keep_their_order():
    views = read_views([SIDE, FRONT], 2, AS_IS)
    assert np.array_equal(views.pixels, [SIDE, FRONT])
    assert (views.order, views.headers, views.warnings) == ((0, 1), (), ())


def test_a_two_view_model_sees_one_image_twice():
    views = read_views([make_dicom(FRONT)], 2, AS_IS)
    assert np.array_equal(views.pixels, [FRONT, FRONT])
    assert (views.order, len(views.headers)) == ((0,), 1) and "twice" in views.warnings[0]


@pytest.mark.parametrize(
    "sources, warning",
    [
        ([lateral()], "only a lateral"),
        ([make_dicom(FRONT), make_dicom(FRONT)], "both images are frontal"),
        ([make_dicom(FRONT), lateral(StudyInstanceUID="2.25.9")], "different studies"),
        ([make_dicom(FRONT), lateral(BodyPartExamined="HAND")], "image 2: the DICOM header names a body part"),
    ],
)
def test_warnings(sources, warning):
    (found,) = read_views(sources, len(sources), AS_IS).warnings
    assert warning in found


@pytest.mark.parametrize("other", [{"PatientID": "X"}, {"PatientName": "X^Y"}, {"PatientBirthDate": "19990101"}])
def test_two_patients_are_refused_without_naming_them(other):
    with pytest.raises(UserError, match="different patients") as caught:
        read_views([make_dicom(FRONT), lateral(**other)], 2, AS_IS)
    assert "PHANTOM" not in str(caught.value).upper()


def test_a_names_case_and_gaps_in_a_header_make_no_other_patient():
    other = lateral(PatientName="PHANTOM^CHEST^^", PatientBirthDate="")
    assert read_views([make_dicom(FRONT), other], 2, AS_IS).warnings == ()


@pytest.mark.parametrize(
    "sources, reason", [([], "no image"), ([FRONT] * 3, "batch mode"), ([FRONT, b"junk"], "image 2: not a PNG")]
)
def test_refusals(sources, reason):
    with pytest.raises(UserError, match=reason):
        read_views(sources, 2, AS_IS)


@pytest.mark.parametrize(
    "views, order",
    [("LL,PA", "ba"), ("AP,AP,Lateral", "acb"), ("LATERAL,", "ba"), (",PA", "ba"), (",", "ab"), ("AP,PA", "ba")],
)
def test_frontal_first(views, order):
    assert frontal_first(list(zip("abc", views.split(","), strict=False))) == tuple(order)
