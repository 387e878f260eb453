import numpy as np
import pytest
import torch
from fake_dicom import phantom
from PIL import Image
from tiny import WORDS, tiny_model

from rrg import Reporter, UserError
from rrg.evaluation.notebook import CheckpointReporter
from rrg.imaging.images import read_image


def test_a_checkpoint_reports_as_its_export_on_a_path_a_pil_image_and_an_array(exported, tmp_path):
    folder, _ = exported
    Image.fromarray(phantom()).save(path := tmp_path / "a.png")
    reporter, expected = CheckpointReporter(folder.parent / "checkpoint.safetensors"), Reporter(folder)(path, "0,1")
    for image in (path, Image.open(path), np.asarray(Image.open(path))):
        report = reporter(image, "0,1")
        assert (report.report, report.warning_codes) == (expected.report, expected.warning_codes)
        assert len(report.findings) == 13 and report.findings == pytest.approx(expected.findings, abs=1e-4)
        assert report.regions == expected.regions is not None


def test_the_indication_reaches_a_checkpoint(tmp_path):
    model = tiny_model(vocabulary=(*WORDS, "cough"), indication=4, findings=False)
    model.save(tmp_path / "best.safetensors")
    model.bar_placeholders()
    pixels = torch.from_numpy(read_image(phantom(), model.config.preprocessing).pixels)
    ((expected,),) = model.generate(pixels[None, None], [(1, 0)], indications=["Cough"])
    reporter = CheckpointReporter(tmp_path)
    report = reporter(phantom(), "1,0", indication="Cough")
    assert report.tokens == expected.ids and report.findings is None
    assert report.score == pytest.approx(expected.score, abs=1e-5) != reporter(phantom(), "1,0").score


def test_a_folder_without_a_checkpoint_gets_one_line(tmp_path):
    with pytest.raises(UserError, match="no checkpoint"):
        CheckpointReporter(tmp_path)
