"""What can be scored without looking at the image."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from functools import cache
from typing import Any

import numpy as np

from rrg.core.errors import UserError
from rrg.core.observations import NO_FINDING
from rrg.core.vocabulary import Vocabulary
from rrg.data.studies import Study
from rrg.evaluation.drafts import Drafter, Drafts, Text, draft
from rrg.evaluation.scoring import Method, Scored, Scorer
from rrg.metrics.clinical import counted_statuses, example_scores, micro_f1
from rrg.metrics.details import detail_counts, detail_f1
from rrg.metrics.objectives import BLEU_ORDERS, TEXT
from rrg.metrics.overlap import bleu, rouge_l
from rrg.reading.facts import Fact, facts
from rrg.reading.text import readable, sentences

TRAINING_SAMPLE = 2000  # reports from which a fixed one is built
FREQUENT_SENTENCES = 100  # the candidates for BLEU
ROUGE_SENTENCES, ROUGE_SAMPLE = 30, 200  # fewer for ROUGE-L, which meets each reference in turn
LABELLED_SENTENCES = 3000  # searched for one that states each finding
DETAIL_SENTENCES = 60  # the candidates for detail F1, each with other facts
SHUFFLES = 5
CLINICAL_SEARCHES = ("abnormal_f1", "f1", "precision", "recall", "detail_f1")

Sentence = tuple[str, ...]
Merit = Callable[[list[Text]], list[float]]  # what each report would score as the answer to every training study
Search = tuple[Sequence[Sentence], Merit]


def blind_controls(
    drafter: Drafter, drafts: Drafts, scorer: Scorer, training: Sequence[Study]
) -> tuple[dict[str, list[Scored]], int]:
    """The scores of the fixed reports and of the grid on shuffled images, and the number of shuffles."""
    vocabulary, studies = Vocabulary(drafter.config.vocabulary), [row.study for row in drafts.rows]
    barred = set(vocabulary.decode(vocabulary.placeholders()) if drafter.barred else ())
    sample = drafter.blank([training[n] for n in np.random.default_rng(0).permutation(len(training))[:TRAINING_SAMPLE]])
    reports = fixed_reports([row.reference for row in sample], scorer.method, drafter.config.objectives, barred)
    fixed = [scorer([x] * len(studies), True, built_for=name, report=readable(x.tokens)) for name, x in reports.items()]

    times = 1 if scorer.method.extras or drafter.config.indication else SHUFFLES  # those are slow
    orders = [derangement(len(studies), seed) for seed in range(times)]
    if drafter.config.indication:  # moving the reports would move their indications too, so the model writes again
        tables = draft([drafter], drafter.images([studies[index] for index in orders[0]]), studies)
        if len(tables[0].rows) < len(studies):
            raise UserError("an image that was read a moment ago can no longer be; check the data's disk")
    else:
        tables = [drafts._replace(rows=[drafts.rows[index] for index in order]) for order in orders]
    shuffled = [average(several) for several in zip(*map(scorer.sweep, tables), strict=True)]
    return {"fixed_reports": fixed, "shuffled_images": shuffled}, times


def fixed_reports(
    training: Sequence[Text], method: Method, objectives: Sequence[str] = (), barred: Set[str] = frozenset()
) -> dict[str, Text]:
    """The best single report of training sentences for bleu1, abnormal_f1, f1 and each other built-in objective.

    A score gets no report of its own where an earlier one does as well. The `barred` words are in none.
    """
    counts = Counter(one for report in training for one in sentences(report.tokens) if barred.isdisjoint(one))
    frequent = [sentence for sentence, _ in counts.most_common(LABELLED_SENTENCES)] or [()]
    best, wanted = dict[str, Text](), {"bleu1", "abnormal_f1", "f1", *objectives}
    for name in filter(wanted.__contains__, (*TEXT, *CLINICAL_SEARCHES) if method.labeler else TEXT):
        search = _word_search if name in TEXT else _detail_search if name == "detail_f1" else _finding_search
        candidates, merit = search(name, frequent, training, method)
        report = _climb(candidates, merit)
        if not best or merit([report])[0] > max(merit(list(best.values()))):
            best[name] = report
    return best


def _climb(candidates: Sequence[Sentence], merit: Merit) -> Text:
    """Insert the sentence that gains most, or else drop or exchange one, until nothing gains."""
    chosen: list[Sentence] = []
    best = -np.inf
    while True:
        unused = [sentence for sentence in candidates if sentence not in chosen]
        places = range(len(chosen), -1, -1)
        additions = [[*chosen[:at], sentence, *chosen[at:]] for at in places for sentence in unused]
        replacements = [[sentence] for sentence in unused]
        if len(chosen) > 1:
            replacements.insert(0, [])
        changes = [chosen[:at] + new + chosen[at + 1 :] for at in places[1:] for new in replacements]
        for moves in filter(None, (additions, changes)):
            merits = np.array(merit([_joined(move) for move in moves]))
            if merits.max() > best:
                chosen, best = moves[merits.argmax()], merits.max()
                break
        else:
            return _joined(chosen)


def _joined(chosen: Sequence[Sentence]) -> Text:
    return Text.of([token for sentence in chosen for token in (*sentence, ".")])


def _word_search(name: str, frequent: Sequence[Sentence], training: Sequence[Text], _: Method) -> Search:
    """Corpus BLEU needs no pass over the corpus: an n-gram's k-th use is matched by each reference that has a k-th."""
    if name == "rouge_l":
        sample = training[:ROUGE_SAMPLE]
        return frequent[:ROUGE_SENTENCES], lambda some: [sum(rouge_l(x.tokens, y.tokens) for y in sample) for x in some]
    orders, length = range(1, BLEU_ORDERS[name] + 1), sum(len(report.tokens) for report in training)
    matching = Counter(use for report in training for n in orders for use in _uses(report.tokens, n))

    def counts(report: Text) -> list[int]:
        uses = [_uses(report.tokens, n) for n in orders]
        matches = [sum(matching[use] for use in some) for some in uses]
        return [*matches, *(len(some) * len(training) for some in uses), length]

    return frequent[:FREQUENT_SENTENCES], lambda some: bleu(list(map(counts, some)))[:, -1].tolist()


def _finding_search(name: str, frequent: Sequence[Sentence], training: Sequence[Text], method: Method) -> Search:
    """Among the commonest sentences for each finding, or pair of them."""
    commonest, true = dict[bytes, Sentence](), method.findings(training)
    for sentence, named in zip(frequent, method.findings([_joined([one]) for one in frequent]), strict=True):
        if named.sum() <= 2:
            commonest.setdefault(named.tobytes(), sentence)

    def merit(named: np.ndarray) -> float:
        if name == "abnormal_f1":
            return micro_f1(*np.broadcast_arrays(named[:NO_FINDING], true[:, :NO_FINDING]))
        return example_scores(*np.broadcast_arrays(named, true))[name].mean()

    return list(commonest.values()) or frequent[:1], lambda some: list(map(merit, method.findings(some)))


def _detail_search(_: str, frequent: Sequence[Sentence], training: Sequence[Text], method: Method) -> Search:
    """Texts that state the same facts score alike, so one stands for them all."""
    first, counted = dict[frozenset[Fact], str](), counted_statuses(method.uncertain)

    def alike(report: Text) -> str:
        return first.setdefault(frozenset(fact for fact in facts(report.text) if fact.status in counted), report.text)

    @cache
    def merit(text: str) -> float:
        return float(detail_f1(np.dot([*true.values()], [detail_counts(text, x, method.uncertain) for x in true])))

    true, commonest = Counter(map(alike, training)), dict[str, Sentence]()
    for sentence in frequent:
        commonest.setdefault(alike(_joined([sentence])), sentence)
    return list(commonest.values())[:DETAIL_SENTENCES], lambda some: [merit(alike(one)) for one in some]


def _uses(tokens: Sentence, n: int) -> list[tuple[Sentence, int]]:
    grams = Counter(tokens[start : start + n] for start in range(len(tokens) - n + 1))
    return [(gram, k) for gram, count in grams.items() for k in range(count)]


def derangement(count: int, seed: int) -> np.ndarray:
    """A permutation that leaves nothing in its place, for two items or more."""
    cycle = np.random.default_rng(seed).permutation(count)
    return np.roll(cycle, 1)[cycle.argsort()]


def average(values: Sequence[Any]) -> Any:
    """The mean of each figure, over several scorings of the same studies."""
    if isinstance(first := values[0], Scored):
        return Scored(*map(average, zip(*values, strict=True)))
    if isinstance(first, dict):
        return {name: average([value[name] for value in values]) for name in first}
    if all(np.array_equal(value, first) for value in values):
        return first  # None stays None, and a count a whole number
    return np.mean(values, axis=0) if isinstance(first, np.ndarray) else np.mean(values, axis=0).tolist()
