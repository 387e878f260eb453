"""An evaluation as one HTML page that needs no other file and runs no script: plot, tables and sample studies."""

import io
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from PIL import Image

from rrg.evaluation.results import Results, Table, conditions, run_tables, title, weights
from rrg.evaluation.scoring import Report, Row, Scorer
from rrg.evaluation.steering import preference_matrix
from rrg.metrics.observations import NO_FINDING, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.rules import mentions
from rrg.text import readable

SAMPLE_STUDIES = 12
SAMPLE_PREFERENCES = 6
IMAGE_SIDE = 448

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #22272e; background: #fff; max-width: 1100px; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin: 2.2rem 0 .5rem; font-size: 1.2rem } h3 { margin: 0 0 .4rem; font-size: 1rem }
img { max-width: 100% } .note { color: #59636e; font-size: .9rem }
.warnings { background: #fdf3ec; border-left: 4px solid #c2402a; padding: .7rem 1rem .7rem 2rem }
.scroll { overflow-x: auto } table { border-collapse: collapse }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e4e7eb; text-align: left; vertical-align: top }
.scroll :is(th, td) { white-space: nowrap; font-variant-numeric: tabular-nums }
.scroll :is(th, td):not(:first-child) { text-align: right } .scroll tbody th { font-weight: normal }
thead th { border-bottom: 2px solid #8a929c } .scroll tbody tr:hover { background: #f3f6fa }
article { display: flex; flex-wrap: wrap; gap: 1rem; padding: 1.2rem 0; border-top: 2px solid #d5d9de }
figure { margin: 0; width: 224px } figure img { width: 224px; border-radius: 4px }
article table { flex: 1 1 30rem; align-self: start } article th { width: 6rem; color: #1764ab }
.reference { background: #f3f6fa } .reference th { color: inherit }
mark { background: #ffe9a3; color: inherit; border-radius: 3px }
.tag { display: inline-block; font-size: .78rem; border-radius: 1rem; padding: 0 .55rem; margin: .2rem .25rem 0 0;
       background: #e4e7eb }
.found { background: #d3f0df; color: #0b5a36 } .extra { background: #fbdcd6; color: #8f2413 }
.missed { background: none; color: #59636e; outline: 1px dashed #8a929c }
"""
KEY = (
    "<mark>Marked</mark> words state or suspect a finding, by the rule labeler. Tags compare with the reference: "
    '<span class="tag found">✓ found</span><span class="tag extra">+ not in the reference</span>'
    '<span class="tag missed">− missed</span>'
)


class Sample(NamedTuple):
    id: str
    pixels: np.ndarray  # uint8 [views, size, size], as the model saw them
    reference: Report
    reports: list[Report]  # one for each row of the grid


def sample_indices(true: np.ndarray) -> list[int]:
    """A seeded draw that never looks at the model's reports: two abnormal studies to each normal one."""
    order = np.random.default_rng(0).permutation(len(true))
    abnormal = true[order, :NO_FINDING].any(1)
    normal = order[~abnormal][: max(SAMPLE_STUDIES // 3, SAMPLE_STUDIES - abnormal.sum())]
    return [*order[abnormal][: SAMPLE_STUDIES - len(normal)].tolist(), *normal.tolist()]


def page(results: Results, plot: bytes, samples: Sequence[Sample], scorer: Scorer) -> str:
    run = escape(results["run"])
    warnings = "".join(f"<li>{escape(warning[0].upper() + warning[1:])}</li>" for warning in results["warnings"])
    fixed = "".join(
        f"<p><b>For {escape(title(row['built_for']))}:</b> {marked(row['report'])}</p>"
        for row in results["controls"]["fixed_reports"]
    )
    objectives = escape(", ".join(map(title, results["objectives"])))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Evaluation of {run}</title>
<style>{STYLE}</style>
<h1>Evaluation of {run}</h1>
<p class="note">{escape(conditions(results))};
beam {results["beam"]}; checkpoint {results["checkpoint_sha256"][:12]}</p>
{f'<ul class="warnings">{warnings}</ul>' if warnings else "<p>The model beats every image-blind control.</p>"}
<img src="{_data_url("png", plot)}" alt="The scores at each preference and those of the controls, as tabulated below">
{"".join(map(_table, run_tables(results)))}
<h2>The fixed reports</h2>
{fixed}
<h2>Sample studies</h2>
<p class="note">Drawn at random, the abnormal ones first. Rows are weights of {objectives}. {KEY}</p>
{"".join(_study(sample, results["grid"], scorer) for sample in samples)}
</html>
"""


def marked(text: str) -> str:
    """Text as HTML, with the findings that it states or suspects marked."""
    parts, done = [], 0
    for mention in mentions(text):
        if mention.status in (POSITIVE, UNCERTAIN) and mention.end > done:
            start, name = max(mention.start, done), OBSERVATIONS[mention.observation]
            parts += [escape(text[done:start]), f'<mark title="{name}">{escape(text[start : mention.end])}</mark>']
            done = mention.end
    return "".join(parts) + escape(text[done:])


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in table.header)
    body = "\n".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, *cells in table.rows
    )
    return (
        f'<h2>{escape(table.title)}</h2>\n<div class="scroll"><table><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{body}</tbody></table></div>\n"
    )


def _study(sample: Sample, grid: Sequence[Row], scorer: Scorer) -> str:
    labels: dict[Report, list[str]] = {}  # preferences that give the same report share a row
    for index in _shown(grid):
        labels.setdefault(sample.reports[index], []).append(weights(grid[index]["preference"]))
    true, *found = scorer.findings([sample.reference, *labels])

    rows = [f'<tr class="reference"><th>Reference</th><td>{_report(sample.reference, _tags(true, "", ""))}</td></tr>']
    for (report, preferences), stated in zip(labels.items(), found, strict=True):
        tags = _tags(stated & true, "found", "✓ ") + _tags(stated & ~true, "extra", "+ ")
        tags += _tags(true & ~stated, "missed", "− ")
        rows.append(f"<tr><th>{'<br>'.join(preferences)}</th><td>{_report(report, tags)}</td></tr>")
    images = "".join(f'<img src="{_jpeg(view)}" alt="The image as the model saw it">' for view in sample.pixels)
    return f"<article><figure><h3>{escape(sample.id)}</h3>{images}</figure><table>{''.join(rows)}</table></article>\n"


def _shown(grid: Sequence[Row]) -> list[int]:
    """A few preferences far apart: the first, then always the one that is farthest from those taken."""
    preferences = preference_matrix(grid)
    taken = [0]
    while len(taken) < min(len(grid), SAMPLE_PREFERENCES):
        taken.append(int(np.linalg.norm(preferences[:, None] - preferences[taken], axis=2).min(1).argmax()))
    return sorted(set(taken))


def _report(report: Report, tags: str) -> str:
    cut = ' <span class="note">[cut at the length limit]</span>' * report.cut
    return f"{marked(readable(report.tokens))}{cut}<div>{tags}</div>"


def _tags(findings: np.ndarray, kind: str, sign: str) -> str:
    names = (OBSERVATIONS[index] for index in np.flatnonzero(findings[:NO_FINDING]))
    return "".join(f'<span class="tag {kind}">{sign}{name}</span>' for name in names)


def _jpeg(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    image.save(file, "JPEG", quality=88)
    return _data_url("jpeg", file.getvalue())


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(data).decode()}"
