import numpy as np
import pytest

from rrg.evaluation.checkpoint import Checkpoint
from rrg.evaluation.drafts import Export


def test_evaluation_gets_the_same_findings_from_an_export_as_from_its_checkpoint(with_findings):
    folder, model = with_findings
    preferences = [dict.fromkeys(model.config.objectives, 0.5)]
    pixels = np.random.default_rng(0).integers(256, size=(2, model.config.views, 64, 64), dtype=np.uint8)
    sources = Export(folder, "cpu"), Checkpoint(folder.parent / "checkpoint.safetensors", "cpu", 1)
    for ours, theirs in zip(
        *(source.draft(pixels, ["", ""], preferences, 1, False) for source in sources), strict=True
    ):
        assert len(ours.probabilities) == 13 and ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-4)
        assert ours.unfamiliar is theirs.unfamiliar is not None
