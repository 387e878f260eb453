import pytest

from rrg.training.run_folder import StageFolder
from rrg.training.selection import Schedule, Selection, Validation
from rrg.training.settings import Settings

START = {"bleu1": 0.3, "f1": 0.5, "length": 40, "distinct_reports": 30}


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"bleu1": 0.0}, "bleu1 at its own corner fell from 0.300 to 0.000"),
        ({"length": 5}, "shrank from 40 to 5 tokens"),
        ({"distinct_reports": 1}, "the same report"),
        ({"bleu1": 0.25, "length": 30}, None),
    ],
)
def test_collapse_is_warned_of_while_training(tmp_path, caplog, change, warning):
    settings, saved = Settings(stage="rl"), []
    selection = Selection(StageFolder(tmp_path), settings, Schedule(settings, 16, 1), saved.append)
    assert selection.offer(0, Validation(1, START)) and not selection.offer(1, Validation(0, START | change))
    assert [about["step"] for about in saved] == [0]
    assert warning in caplog.text if warning else not caplog.text


def test_a_large_set_is_validated_within_its_epochs():
    schedule = Schedule(Settings(epochs=3, batch_size=6), 270_000, 1)
    assert sum(map(schedule.is_regular, range(1, schedule.steps + 1))) > 60
