"""Tables of drafts, from plain texts."""

from rrg.data.studies import Study
from rrg.evaluation.drafts import Draft, Drafts, Text
from rrg.evaluation.scoring import Method, Scorer
from rrg.reading.rules import RuleLabeler


def reports(*texts):
    return [Text.of(text.split()) if isinstance(text, str) else text for text in texts]


def rows(references, patients=()):
    people = patients or [""] * len(references)
    return [Draft(Study(str(n), (), x.text, people[n]), x) for n, x in enumerate(reports(*references))]


def scorer_of(*references, patients=(), **how):
    return Scorer(rows(references, patients), Method(RuleLabeler(), **how))


def table(scorer, preferences, columns):
    each = zip(scorer.rows, *columns, strict=True)
    return Drafts(preferences, [row._replace(reports=reports(*made)) for row, *made in each])
