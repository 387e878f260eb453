"""The scorer's Method, from a model's defaults and what the user typed."""

from collections.abc import Sequence
from importlib.util import find_spec

from rrg.core.errors import UserError
from rrg.evaluation.drafts import Draft
from rrg.evaluation.scoring import Method, ReportMetric
from rrg.metrics.objectives import external_reward
from rrg.reading.labelers import load_labeler
from rrg.reading.language import require_english


def labeler_for(rows: Sequence[Draft], wanted: str, or_none: bool = False, name: object = "the references") -> str:
    """No labeler reads another language. `or_none` is for those who can do with the scores of words."""
    try:
        texts = [row.study.report for row in rows if wanted != "none"]
        require_english(texts, f"so {name} get no clinical scores, and --labeler none scores words alone")
    except UserError:
        if or_none:
            return "none"
        raise
    return wanted


def load_method(
    name: str, uncertain: str, device: str = "cpu", own: Sequence[str] = (), radcliq: bool = False, meteor: bool = False
) -> Method:
    """Whatever is missing shows here, before the long part. `own` are the metrics that the user typed."""
    if radcliq and name == "none":
        raise UserError("RadCliQ is a clinical score, so it needs English reports and a labeler; leave it out")
    extras = list(map(_own_metric, dict.fromkeys(own)))
    if name == "chexbert" or radcliq:
        if not find_spec("torch"):
            raise UserError("CheXbert and RadCliQ need PyTorch; install mpo-rrg[train], or use --labeler rules alone")
        from rrg.metrics.radcliq import RadCliQ
        from rrg.training.processes import torch_device

        device = torch_device(device).type
        extras += [RadCliQ(device)] if radcliq else []
    return Method(None if name == "none" else load_labeler(name, device), uncertain, extras, meteor)


def _own_metric(name: str) -> ReportMetric:
    reward, trial = external_reward(name), ["the lungs are clear .", "the heart is enlarged ."]
    reward(trial, trial)
    return lambda hypotheses, references: {name: reward(hypotheses, references)}
