import numpy as np
import pytest
from fake_dicom import key_object, make_dicom, phantom
from PIL import Image
from pydicom import Dataset, uid

from rrg.core.errors import UserError
from rrg.core.preprocessing import Preprocessing
from rrg.data.folders import find_studies
from rrg.imaging.views import Listed, read_views, select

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
    [("LL,PA", "ba"), ("AP,AP,Lateral", "ac"), ("LATERAL,", "ba"), (",PA", "ba"), (",", "ab"), ("AP,PA", "ba")],
)
def test_a_manifests_views_are_read_frontal_first(views, order, tmp_path):
    Image.fromarray(FRONT).save(path := tmp_path / "a.png")
    chosen, _ = select([Listed(str(path), view) for view in views.split(",")], 2)
    assert "".join("abc"[index] for index in chosen) == order


def codes(views):
    return [warning.code for warning in views.warnings]


@pytest.mark.parametrize(
    "attributes, code",
    [
        ({"PatientOrientation": ["R", "F"]}, "orientation"),
        ({"PatientOrientation": ["L", "H"]}, "orientation"),
        ({"PatientOrientation": ["FP", "L"]}, "orientation"),
        ({"BodyPartExamined": "", "StudyDescription": "XR KNEE LEFT"}, "other-body-part"),
        ({"SeriesDescription": "Hands_AP", "StudyDescription": "Chest and hands"}, "other-body-part"),
        ({"BodyPartExamined": None, "AnatomicRegionSequence": view_code("Lumbar spine")}, "other-body-part"),
        ({"ProtocolName": "Épaule droite"}, "other-body-part"),
        ({"PatientAge": "006W"}, "child"),
        ({"PatientAge": "011Y"}, "child"),
        ({"PatientBirthDate": "20240506"}, "child"),
        ({"QualityControlImage": "YES"}, "phantom"),
        ({"StudyDescription": "Weekly QA"}, "phantom"),
        ({"SeriesDescription": "Chest PA soft-tissue"}, "derived-image"),
        ({"ImageType": ["DERIVED", "PRIMARY", "SUBTRACTION"]}, "derived-image"),
        ({"ConversionType": "SD"}, "document"),
        ({"SeriesDescription": "Dose Report"}, "document"),
        ({"ViewPosition": "LLD"}, "unusual-view"),
    ],
)
def test_a_doubtful_header_draws_its_warning_and_changes_no_pixel(attributes, code):
    views = read_views([make_dicom(FRONT, **attributes)], 1, AS_IS)
    assert codes(views) == [code] and np.array_equal(views.pixels[0], FRONT)


@pytest.mark.parametrize(
    "attributes",
    [
        {"PatientOrientation": ["L", "F"], "ImageType": ["DERIVED", "PRIMARY", "POST_PROCESSED"]},
        {"StudyDescription": "XR CHEST AND ABDOMEN", "PatientAge": "018Y"},
        {"StudyDescription": "Pelvis, trauma", "SeriesDescription": "Tórax p.a."},
        {"BodyPartExamined": "PORT CHEST", "SeriesDescription": "AP, arms up", "QualityControlImage": "NO"},
        {"PatientBirthDate": "19000101", "StudyDate": "19000101"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ConversionType": "WSD"},
    ],
)
def test_an_ordinary_header_draws_none(attributes):
    assert read_views([make_dicom(FRONT, **attributes)], 1, AS_IS).warnings == ()


def listed(folder, *datasets):
    for number, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{number}.dcm")
    return [Listed(str(folder / f"{number}.dcm")) for number in range(len(datasets))]


@pytest.mark.parametrize("views", [1, 2])
def test_the_best_views_are_chosen_and_the_others_named(tmp_path, views):
    study = listed(
        tmp_path,
        make_dicom(FRONT, SOPClassUID=uid.DigitalXRayImageStorageForProcessing, AcquisitionTime="120000"),
        make_dicom(FRONT, BodyPartExamined="KNEE", AcquisitionTime="120000"),
        make_dicom(FRONT, ViewPosition="AP", AcquisitionTime="120000"),
        make_dicom(FRONT, ViewPosition=None),
        make_dicom(FRONT, AcquisitionTime="100000"),
        make_dicom(FRONT, AcquisitionTime="1005", PatientOrientation=["R", "F"]),
        lateral(PatientOrientation=["R", "F"]),
    )
    found = read_views(study, views, AS_IS)
    assert found.order == (5, 6)[:views] and codes(found) == ["orientation", "view-left-out"]
    assert "1 unusable, 1 other body part, 2 frontal" in found.warnings[1]
    assert select(study, views)[0] == list(found.order)


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize(
    "lesser",
    [
        {"SeriesDescription": "Bone"},
        {"ImageType": ["DERIVED", "PRIMARY"], "ViewPosition": None},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"ConversionType": "SD", "ViewPosition": "LL"},
        {"QualityControlImage": "YES"},
        {"ViewPosition": "AP", "SeriesDescription": "Chest decubitus"},
    ],
)
def test_the_original_is_read_alone(tmp_path, lesser, views):
    study = listed(tmp_path, make_dicom(SIDE, AcquisitionTime="23", **lesser), make_dicom(FRONT, ViewPosition=None))
    assert read_views(study, views, AS_IS).order == (1,)


@pytest.mark.parametrize(
    "first, retake",
    [
        ({"AcquisitionDateTime": "20240506235900+0100"}, {"AcquisitionDateTime": "20240507000100+0100"}),
        ({"AcquisitionTime": "100000.1"}, {"AcquisitionTime": "100000.25"}),
        ({"AcquisitionDate": "20240506"}, {"AcquisitionDate": "20240507"}),
        ({"AcquisitionDateTime": "202405061000"}, {"AcquisitionDate": "20240506", "ContentTime": "10:15:00"}),
        ({"AcquisitionTime": "10", "ContentTime": "12"}, {"AcquisitionTime": "11", "ContentTime": "11"}),
        ({"AcquisitionTime": "10", "ContentTime": "1001"}, {"AcquisitionTime": "10", "ContentTime": "1002"}),
        ({"SeriesDate": "20240506", "SeriesTime": "23"}, {"SeriesDate": "20240507", "SeriesTime": "01"}),
        ({"InstanceCreationTime": "1000"}, {"InstanceCreationTime": "1015"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_a_retake_wins_by_whichever_time_the_header_has(first, retake):
    study = [make_dicom(FRONT, SOPInstanceUID="2.25.1", **first), make_dicom(FRONT, SOPInstanceUID="2.25.2", **retake)]
    assert read_views(study, 1, AS_IS).order == (1,)


@pytest.mark.parametrize("title", ["113001", "113037", "113038", "113039", "113000"])
def test_a_rejection_note_withdraws_an_image_and_no_other_note_does(tmp_path, title):
    good, withdrawn = make_dicom(FRONT, AcquisitionTime="10"), make_dicom(SIDE, AcquisitionTime="11")
    listed(tmp_path, good, withdrawn, key_object(title, withdrawn))
    (study,) = find_studies(tmp_path, 1)
    views = read_views(study.images, 1, AS_IS)
    assert (views.order, codes(views)) == (((1,), ["view-left-out"]) if title == "113000" else ((0,), []))


def test_a_withdrawn_image_is_no_part_of_its_study():
    good, withdrawn = make_dicom(FRONT), lateral(PatientID="another")
    note = key_object("113038", withdrawn)
    assert read_views([note, withdrawn, good], 2, AS_IS).order == (2,)
    with pytest.raises(UserError, match="rejection note"):
        read_views([withdrawn, note], 2, AS_IS)


def test_a_second_patient_is_refused_even_if_left_out(tmp_path):
    with pytest.raises(UserError, match="different patients"):
        read_views(listed(tmp_path, make_dicom(FRONT), lateral(PatientID="other")), 1, AS_IS)


def test_too_many_images_are_chosen_from_only_if_they_are_one_study():
    assert read_views([lateral(), make_dicom(FRONT)], 1, AS_IS).order == (1,)
    with pytest.raises(UserError, match="batch mode"):
        read_views([lateral(StudyInstanceUID="2.25.9"), make_dicom(FRONT)], 1, AS_IS)


@pytest.fixture
def png(tmp_path):
    Image.fromarray(FRONT).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


@pytest.mark.parametrize(
    "rows, order, expected",
    [
        ([("lateral", ""), ("p.a.", "X-ray")], 1, ["view-left-out"]),
        ([("PA", "CT"), ("", "Röntgen")], 1, ["view-left-out"]),
        ([("L", "CR")], 0, ["lateral-only"]),
        ([("Axial", "")], 0, ["unusual-view"]),
        ([("AP Supine", "unknown")], 0, ["unstated-modality"]),
    ],
)
def test_a_manifest_gets_the_same_choice_and_checks_in_training_and_inference(png, rows, order, expected):
    study = [Listed(png, *row) for row in rows]
    found = read_views(study, 1, AS_IS)
    assert (found.order, codes(found)) == ((order,), expected)
    assert select(study, 1) == ([order], list(found.warnings))


@pytest.mark.parametrize("modality", ["CT", "ct scan", "MRI", "Ultrasound", "X-ray angiography"])
def test_a_manifests_other_modality_is_refused(png, tmp_path, modality):
    for path in (png, listed(tmp_path, make_dicom(FRONT))[0].path):
        with pytest.raises(UserError, match="not a radiograph"):
            read_views([Listed(path, "", modality)], 1, AS_IS)
    with pytest.raises(UserError, match="not a radiograph"):
        select([Listed(png, "", modality)], 1)
