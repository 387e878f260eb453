"""Each group of studies alone; and for a reader's, the preference whose drafts name findings as readily as they do."""

import re

import numpy as np

from rrg.core.observations import NO_FINDING
from rrg.data.tables import plain_name
from rrg.evaluation.drafts import Drafts
from rrg.evaluation.findings import seeing
from rrg.evaluation.results import Results, label
from rrg.evaluation.scoring import Method, Scorer, Scores

FEWEST_STUDIES = 50  # of a reader
_READER = re.compile(
    r"(?!.*(?:refer|order|request)).*(?:reader|radiologist|reporter|signer|author|attending|consultant|physician|doctor"
    r"|(?:signed|signedoff|read|reported|dictated|verified|approved|interpreted|authori[sz]ed|finali[sz]ed)by)"
)


def means_reader(header: str) -> bool:
    return bool(_READER.match(plain_name(header)))


def by_group(results: Results, drafts: Drafts, method: Method, column: str) -> None:
    """Numbers and dates are sorted, and words keep the order in which they first come."""
    names, groups, readers = dict.fromkeys(row.study.group for row in drafts.rows), {}, {}
    for name in sorted(names, key=lambda name: name.zfill(12) if name[:1].isdigit() else ""):
        some = drafts._replace(rows=[row for row in drafts.rows if row.study.group == name])
        scorer = Scorer(some.rows, method)
        grid = [one.row for one in scorer.sweep(some)]
        groups[name or "(blank)"] = {"studies": len(some.rows), "grid": grid} | seeing(some, scorer)
        if name and results.objectives and method.labeler and means_reader(column):
            readers[name] = fitting(some, scorer)
    results.by, results.readers = {"column": column, "groups": groups}, readers or None


def fitting(drafts: Drafts, scorer: Scorer) -> Scores:
    """A reader is reached if the grid spans their rate, or its nearest end is within chance of it."""
    if (studies := len(drafts.rows)) < FEWEST_STUDIES:
        return {"preference": None, "verdict": f"{studies} studies are too few to tell; give {FEWEST_STUDIES} or more"}
    true = scorer.true[:, :NO_FINDING]
    named = np.array([scorer.method.findings(column)[:, :NO_FINDING] for column in drafts.columns])
    misses, false_calls = (true & ~named).sum(2), (named & ~true).sum(2)  # [preferences, studies]
    excess = (false_calls - misses).sum(1)
    best = np.lexsort((misses.sum(1), abs(excess)))[0]
    chance = 1.96 * (false_calls - misses)[best].std() * np.sqrt(studies)
    is_reached, nearest = excess.min() <= 0 <= excess.max() or abs(excess[best]) <= chance, drafts.preferences[best]
    counts = {"signed": true, "drafted": named[best], "misses": misses[best], "false_calls": false_calls[best]}
    rates = {name: 100 * float(cases.sum()) / studies for name, cases in counts.items()}
    verdict = ("" if is_reached else "no preference reaches this reader; the nearest is ") + label(nearest)
    verdict += (
        ". Per 100 studies, the signed reports name {signed:.0f} findings and these drafts {drafted:.0f}: "
        "they miss {misses:.0f} of the reader's, and make {false_calls:.0f} false calls"
    ).format(**rates)
    return {"preference": nearest if is_reached else None, **rates, "verdict": verdict}
