import pytest
from tiny import tiny_model

from rrg.training.run_folder import StageFolder
from rrg.training.selection import Schedule, Selection, Validation
from train import Settings

START = {"bleu1": 0.3, "f1": 0.5, "length": 40, "distinct_reports": 30}


def schedule(studies, **settings):
    return Schedule(vars(Settings(warmup=0, **settings)) | {"processes": 1}, studies)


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
    folder, model = StageFolder(tmp_path / "rl"), tiny_model(findings=False, backbone_depth=1)
    model.familiarity = None
    folder.open(vars(Settings()), None, code="")
    selection = Selection(folder, schedule(16), model, None, "")
    assert selection.offer(0, Validation(1, START)) and not selection.offer(1, Validation(0, START | change))
    assert model.origin["step"] == 0
    assert warning in caplog.text if warning else not caplog.text


def test_a_large_set_is_validated_within_its_epochs():
    large = schedule(270_000, epochs=3, batch_size=6)
    assert sum(map(large.is_regular, range(1, large.steps + 1))) > 60
