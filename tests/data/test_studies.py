from hypothesis import given
from hypothesis import strategies as st

from rrg.data.splits import seeded
from rrg.data.studies import Study


def homes(studies):
    return {study.id: study.split for study in seeded(studies)}


def test_split_is_pinned():
    """A change here would let evaluation score an old run on its own training studies."""
    found = homes([Study(str(number), (), "") for number in range(10)])
    assert {name: split for name, split in found.items() if split != "train"} == {"1": "val", "3": "test", "9": "test"}


@given(st.lists(st.integers(1, 40), min_size=1))
def test_split_keeps_patients_whole_in_any_order(patients):
    studies = [Study(str(number), (), "", "0" * (number % 2) + str(patient)) for number, patient in enumerate(patients)]
    assert homes(studies) == homes(studies[::-1])
    assert len(set(zip(patients, homes(studies).values(), strict=True))) == len(set(patients))
