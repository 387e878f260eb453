"""From the training reports to a phrasebook, and from a report to the same in that phrasebook's sentences."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from rrg.core.errors import UserError, log
from rrg.core.phrasebook import FINDINGS, FURTHER, Details, Phrase
from rrg.core.vocabulary import SEPARATOR, parts
from rrg.reading.lexicon import INCONCLUSIVE, PLAIN_DENIALS
from rrg.reading.text import readable, sentence_texts
from rrg.reading.wording import Statement, denial, denied_in, plain, statements

MOST_SENTENCES = 4096
MOST_WORDINGS = 4  # of one finding with the same details and sureness
SHOWN = 8  # of the sentences that were left out
LOSES_DETAIL, IS_HEDGED, IS_UNDECIDED = 0.3, 0.3, 0.1  # chances, in a report that is learned


def make_phrasebook(patients: Mapping[str, int], min_count: int) -> tuple[Phrase, ...]:
    """`patients` says of each sentence how many patients' reports have it."""
    denials: Counter[Phrase] = Counter()
    said: Counter[Statement] = Counter()
    left_out: Counter[str] = Counter()
    for sentence, count in patients.items():
        if (phrase := denial(sentence)) and count >= min_count:
            denials[phrase] = count
        elif found := statements(sentence):
            said.update(dict.fromkeys(found, count))
        else:
            left_out[sentence] = count

    alike: dict[tuple[str, bool, Details], Counter[Phrase]] = defaultdict(Counter)
    for statement, count in said.items():
        side = statement.details.side
        for details in {*statement.details.lessened(), *statement.details._replace(side=(0, 2, 1, 3)[side]).lessened()}:
            for phrase in {statement._replace(details=details, hedged=hedged).phrase() for hedged in (False, True)}:
                alike[phrase.states, phrase.hedged, phrase.details][phrase] += count
    for finding, hedged, codes in product(FINDINGS, (False, True), product(range(4), repeat=3)):
        phrase = plain(finding, Details(*codes), hedged).phrase()
        alike.setdefault((finding, phrase.hedged, phrase.details), Counter([phrase]))

    book = [Phrase(INCONCLUSIVE), *filter(None, map(denial, PLAIN_DENIALS))]
    book += [phrase for wordings in alike.values() for phrase in _commonest(wordings)[:MOST_WORDINGS]]
    book = list(dict.fromkeys(book + _commonest(denials)))[:MOST_SENTENCES]

    kept = 1 - left_out.total() / max(1, sum(patients.values()))
    log.info(f"phrasebook: {len(book):,} sentences, which keep {kept:.0%} of those in the training reports")
    # One patient's sentence could name that patient.
    if common := [f"{readable(one.split())} ({n})" for one, n in left_out.most_common(SHOWN) if n >= max(3, min_count)]:
        log.info("the commonest that it leaves out, with their patients:\n  %s", "\n  ".join(common))
    return in_order(book)


def _commonest(counts: Counter[Phrase]) -> list[Phrase]:
    return sorted(counts, key=lambda phrase: (-counts[phrase], phrase.text))


def in_order(book: Iterable[Phrase]) -> tuple[Phrase, ...]:
    """For a reader: the statements by finding, then the denials by topic."""
    rank = {name: index for index, name in enumerate((*FINDINGS, ""))}
    return tuple(sorted(set(book), key=lambda one: (rank[one.states], one.topics, one.hedged, one.details, one.text)))


def printed(phrase: Phrase) -> str:
    return readable(phrase.text.split())


def signed_off(book: Sequence[Phrase], lines: Sequence[str], where: object) -> tuple[Phrase, ...]:
    """Those of its sentences that `lines` still has. Each finding keeps one without details, plain and hedged."""

    def words(line: str) -> str:
        return " ".join(line.lower().split()).removesuffix(".")

    known = {words(printed(phrase)): phrase for phrase in book}
    for number, line in enumerate(lines, start=1):
        if words(line) and words(line) not in known:
            raise UserError(f"line {number} of {where} is none of the model's sentences; lines can only be deleted")
    kept = {known[words(line)] for line in lines if words(line)}
    can_say = {(one.states, one.hedged) for one in kept if not one.denies and one.details == Details()}
    for one in book:
        if not one.denies and one.details == Details() and (one.states, one.hedged) not in can_say:
            what = f"state {'a possible ' * one.hedged}{one.states}" if one.states else "say that nothing can be said"
            raise UserError(f'{where} can no longer {what}; keep a line such as "{printed(one)}"')
    return in_order(kept)


class Rewriter:
    """Gives a report as a draft could have it: in the phrasebook's sentences, findings first, and no topic twice.

    A head is less sure than a report. So at random, findings lose details or are hedged, and denials are left out.
    """

    def __init__(self, book: Sequence[Phrase]) -> None:
        self.alike: dict[object, list[Phrase]] = defaultdict(list)
        for phrase in book:
            self.alike[_gist(phrase)].append(phrase)

    def __call__(self, tokens: Sequence[str], rng: random.Random) -> list[str]:
        if SEPARATOR in tokens:
            findings, impression = (self(part, rng) for part in parts(tokens))
            return [*findings, SEPARATOR, *impression]
        sentences, kept = sentence_texts(tokens), []
        said = {one.finding: one for sentence in sentences for one in statements(sentence)}
        for one in said.values():
            if one.finding not in map(FURTHER.get, said):  # or a further finding says it more exactly
                details = Details(*(code * (rng.random() >= LOSES_DETAIL) for code in one.details))
                hedged = one.hedged or rng.random() < IS_HEDGED
                kept += self._nearest(one._replace(details=details, hedged=hedged).phrase(), rng)

        undecided, covered = {name for name in FINDINGS if said and rng.random() < IS_UNDECIDED}, {*said}
        for sentence in sentences:
            for phrase in self._nearest(denial(sentence) or Phrase("", denied_in(sentence)), rng):
                is_true = phrase.denies and phrase.otherwise != said.keys().isdisjoint(phrase.denies)
                if is_true and undecided.isdisjoint(phrase.denies) and covered.isdisjoint(phrase.topics):
                    kept.append(phrase)
                    covered |= {*phrase.topics}
        return " ".join(phrase.text for phrase in kept).split()

    def _nearest(self, phrase: Phrase, rng: random.Random) -> list[Phrase]:
        """The phrase itself, or another that says the same, or none."""
        alike = self.alike.get(_gist(phrase), [])
        return [phrase] if phrase in alike else rng.sample(alike, min(1, len(alike)))


def _gist(phrase: Phrase) -> Phrase:
    return phrase._replace(text="", denies=())
