"""An evaluation as one HTML page that needs no other file and runs no script: plot, tables and sample studies."""

import io
from base64 import b64encode
from itertools import compress

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from rrg.core.observations import NO_FINDING, OBSERVATIONS
from rrg.evaluation import plot, tables
from rrg.evaluation.drafts import Drafter
from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Scorer
from rrg.evaluation.steering import corners
from rrg.reading.text import readable

SAMPLE_STUDIES = 12


def sample_indices(true: np.ndarray) -> list[int]:
    """A seeded draw that never looks at the model's reports: two abnormal studies to each normal one."""
    order = np.random.default_rng(0).permutation(len(true))
    abnormal = true[order, :NO_FINDING].any(1)
    normal = order[~abnormal][: max(SAMPLE_STUDIES // 3, SAMPLE_STUDIES - abnormal.sum())]
    return [*order[abnormal][: SAMPLE_STUDIES - len(normal)].tolist(), *normal.tolist()]


def page(results: Results, pareto: bytes, scorer: Scorer, drafter: Drafter) -> str:
    jinja = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    jinja.filters |= {"readable": readable, "jpeg": _jpeg, "base64": lambda data: b64encode(data).decode()}
    jinja.filters["findings"] = lambda text: [*compress(OBSERVATIONS[:NO_FINDING], *scorer.method.findings([text]))]
    pixels, shown = drafter.images([row.study for row in scorer.rows]).read, corners(results.grid, tables.SHOWN)
    return jinja.get_template("page.html").render(
        results=results,
        tables=tables,
        pareto=pareto,
        calibration=plot.calibration_png(head) if (head := results.findings) and head["mean_auc_interval"] else None,
        shown={results.grid.index(row): tables.weights(row["preference"]) for row in shown},
        samples=[(scorer.rows[index], pixels(index)) for index in sample_indices(scorer.true)],
    )


def _jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()
