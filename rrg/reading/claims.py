"""What a sentence states, doubts and denies."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from rrg.core.observations import BLANK, NEGATIVE, POSITIVE, UNCERTAIN
from rrg.reading import phrases


def any_of(patterns: dict[str, str]) -> re.Pattern[str]:
    """Whole-word matches of any pattern, whose key is the match's `lastgroup`."""
    return re.compile(r"\b(?=\w)(?:" + "|".join(f"(?P<{key}>{value})" for key, value in patterns.items()) + r")\b")


# The kind of each term, with the finding that it names.
_NAMED = [
    *(("finding", name, pattern) for name, pattern in (phrases.FINDINGS | phrases.UNLABELLED).items()),
    *(("part", name, pattern) for name, pattern in phrases.PARTS.items()),
    ("congestion", "Edema", phrases.CONGESTION),
    ("clear", "Lung Opacity", phrases.CLEAR_LUNGS),
]
_NAMES = {f"term{index}": (kind, name) for index, (kind, name, _) in enumerate(_NAMED)}
_TERM = any_of(phrases.CUES | {f"term{index}": pattern for index, (_, _, pattern) in enumerate(_NAMED)})
_PIECE = re.compile(  # a slash is a word, and so is the empty place where one was deleted
    r"(?P<mark>[,?=]|(?<!\d):|:(?!\d)|(?<!\S)(?<!\d )[-\N{EN DASH}]+(?!\S))|\b(?:w/out|[a-z]/[a-z]\b|w/|[a-z]+n't\b)"
    rf"|(?:{phrases.SLASHED})(?={phrases.SLASHED})|(?<=[a-z])(?={phrases.SLASHED})|[^\W_]+|[/&]",
    re.IGNORECASE,
)
_MARKS = {",": ",", "?": "?", ":": ":", "=": ":"}  # any other is a dash
_WITHOUT_MARKS = str.maketrans(",?:-", "    ")
_SIZE_BEFORE, _SIZE_AFTER = re.compile(phrases.SIZE_BEFORE), re.compile(phrases.SIZE_AFTER)
_NEW_STATEMENT, _DESCRIBED = re.compile(phrases.NEW_STATEMENT), re.compile(phrases.DESCRIBED)
_LIST_GOES_ON, _GONE = re.compile(phrases.LIST_GOES_ON), re.compile(phrases.GONE)
_SECOND_SIZE = re.compile(phrases.SECOND_SIZE)
_GONE_PART = re.compile(phrases.HAS_GONE)
_RATIO, _RATIO_VALUE = re.compile(phrases.RATIO), re.compile(phrases.RATIO_VALUE, re.IGNORECASE)
_PART_IN_TITLE = re.compile(  # "Heart and mediastinum: the heart is enlarged" says nothing of the mediastinum
    r"(?:[ ,](?:and|or|heart|mediastinum|hila|great|vessels))*:(?:\w+ ){0,4}(?:heart|cardi|mediastin)(?!\w*:)"
)
_AWAITS, _GOES_AWAY = re.compile(phrases.AWAITS), re.compile(phrases.GOES_AWAY)
_DENIES_LIST = re.compile(phrases.DENIES_LIST)
_SCOPES = {"stop": POSITIVE, "denies": NEGATIVE, "hedges": UNCERTAIN, "foresees": BLANK}
ANSWER = any_of(phrases.ANSWERS)
STATUS_OF_ANSWER = {"yes": POSITIVE, "maybe": UNCERTAIN, "absent": NEGATIVE, "no": NEGATIVE}
_HEADS_LIST = re.compile(r"\b(?:of|for|following|is no|are no|negatives|absent):")
_OWN_VERB = re.compile(r" (?:is|are) \w+[, ]")


@dataclass(slots=True)
class Claim:
    finding: str  # an observation, or a key of phrases.UNLABELLED
    status: int
    start: int  # in the sentence's `words`
    end: int
    kind: str
    # rrg.reading.facts fills these in.
    context: str = ""  # the phrases that describe it
    details: list[tuple[str, str]] = field(default_factory=list)  # such as ("side", "left"), in reading order


class Sentence:
    """One sentence, or the part of one between semicolons, read in one pass over its findings and cues."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._origins: list[tuple[int, int]] = []  # for each character of `marked`, where its word stands in the text
        self.marked = ""  # the words, each followed by one character: the mark after it, or else a space
        for piece in _PIECE.finditer(text):
            if piece["mark"] and self.marked.endswith(" "):
                self.marked = self.marked[:-1] + _MARKS.get(piece[0], "-")
            elif not piece["mark"] or piece[0] == "?":
                for word in _spelt_out(piece[0].lower()).split():
                    self.marked += word + " "
                    self._origins += [piece.span()] * (len(word) + 1)
        self.words = self.marked[:-1].translate(_WITHOUT_MARKS)
        title = _DENIES_LIST.match(self.marked[:-1])
        terms = _TERM.finditer(self.words, title.end() if title else 0)
        self.terms = [term for term in terms if term.lastgroup != "ignore"]
        self.claims: list[Claim] = []
        awaits = _AWAITS.search(self.words)
        self._awaited_from = awaits.start() if awaits else len(self.words)
        self._begin(NEGATIVE if title else POSITIVE)
        for index, term in enumerate(self.terms):
            self._take(index, term)
        self._read_fields()
        self.claims = [claim for claim in self.claims if claim.status != BLANK]

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Where a stretch of `words` stands in the text."""
        return self._origins[start][0], self._origins[end][1]

    def _begin(self, scope: int, cue: str = "") -> None:
        self._scope, self._cue = scope, cue  # the status that the next finding takes, and the words that gave it
        self._clause: list[Claim] = []  # the findings that a later cue can still reach
        self._either = False  # whether the next finding is the second of two alternatives

    def _take(self, index: int, term: re.Match[str]) -> None:
        kind, finding = _NAMES.get(str(term.lastgroup), (term.lastgroup, ""))
        if finding and index and self._opens_clause(index, finding):
            self._begin(POSITIVE)
        if not finding and self._is_awaited(term):
            kind = "stop"
        match kind:
            case "finding" | "congestion":
                self._state(Claim(finding, self._scope, *term.span(), str(kind)))
            case "clear":
                self.claims.append(Claim(finding, NEGATIVE, *term.span(), "clear"))
            case "part":
                self._size(index, finding)
            case "either":
                self._either |= bool(self._clause) and self.words.count(" ", self._clause[-1].end, term.start()) <= 2
                if self._either and term[0] in ("versus", "vs"):  # the alternative need not be a finding
                    _hedge_alternatives(self._clause[-1:])
            case "denies_previous":
                for claim in self._last_list():
                    claim.status = NEGATIVE
                self._begin(POSITIVE)
            case "hedges_previous":
                _hedge(self._last_list())
            case "suspects":
                self._scope = NEGATIVE if self._scope == NEGATIVE else UNCERTAIN
            case _:
                self._begin(_SCOPES[str(kind)], term[0])

    def _is_awaited(self, cue: re.Match[str]) -> bool:
        return cue.start() >= self._awaited_from and _GOES_AWAY.search(cue[0]) is not None

    def _state(self, claim: Claim) -> None:
        asks_next = self.marked[claim.end] == "?" and _TERM.match(self.words, claim.end + 1)
        queried = "?" in self.marked[max(0, claim.start - 1) : claim.end + 1] and not asks_next
        if (gone := _GONE.match(self.marked, claim.end)) and not self._is_awaited(gone):
            claim.status = NEGATIVE
        elif claim.kind == "congestion" or queried:
            _hedge([claim])
        if self._either and claim.finding not in phrases.UNLABELLED:
            _hedge_alternatives([self._clause[-1], claim])
        self._clause.append(claim)
        self.claims.append(claim)
        self._either = False
        if self._scope != POSITIVE and _NEW_STATEMENT.match(self.words, claim.end):
            self._begin(POSITIVE)

    def _opens_clause(self, index: int, finding: str) -> bool:
        """Whether a finding is beyond the reach of the last cue, and not one more item of its list.

        In "no edema, large effusion" it is described, and no "or" closes a list.
        """
        previous, term = self.terms[index - 1], self.terms[index]
        gap = self.marked[previous.end() : term.start()]
        if _HEADS_LIST.search(self.marked[previous.start() : term.start()]):
            return False
        if re.search("[:?-]", gap) or (previous.lastgroup == "denies" and gap.startswith(",")):
            return True
        joints = list(re.finditer(",| and " if self._scope == NEGATIVE else ",", gap))
        if not joints or self._scope == POSITIVE or previous.lastgroup == "either":
            return False
        start = previous.end() + joints[-1].end()
        cues = (later.start() for later in self.terms[index:] if later.lastgroup not in (*_NAMES, "either"))
        rest = self.marked[start : next(cues, None)]
        if _NEW_STATEMENT.match(self.words, start - 1):
            return True
        if _LIST_GOES_ON.search(rest) or self._cue in ("removal of", "resolution of"):
            return False
        item = rest.partition(",")[0]
        lone_device = finding == "Support Devices" and all(claim.finding != finding for claim in self._clause)
        second_verb = len(self._clause) < 2 and joints[-1][0] == "," and re.search("present|noted", item)
        list_closed = _OWN_VERB.match(gap)
        return bool(lone_device or second_verb or list_closed or _DESCRIBED.search(item))

    def _size(self, index: int, finding: str) -> None:
        """What the sentence says of the size of the heart or mediastinum."""
        part, last = self.terms[index], self.claims[-1] if self.claims else None
        # In "enlarged heart" a size is spoken for, and cannot also be that of a part that follows.
        taken = last.end if last and last.start == self.terms[index - 1].start() else 0
        if _PART_IN_TITLE.match(self.marked, part.end()):
            return
        earliest = max(taken, part.start() - 60, self.marked.rfind(":", 0, part.start()) + 1)
        size = _SIZE_BEFORE.search(self.words, earliest, part.start()) or _SIZE_AFTER.match(self.words, part.end())
        status = self._status_of_ratio(part)
        # Words count for more than a ratio's value, but for the range in "0.58 (normal < 0.5)".
        if size and (status == BLANK or size["large"] or not re.search(r"\d", self.words[size.end() :])):
            status = self._status_of(size)
        elif status == BLANK:
            return
        start, end = min((size or part).start(), part.start()), max((size or part).end(), part.end())
        self.claims.append(Claim(finding, status, start, end, "part"))
        if (gone := _GONE_PART.match(self.words, end)) and not self._is_awaited(gone):
            self.claims[-1].status = NEGATIVE
        if second := _SECOND_SIZE.match(self.words, end):
            self.claims.append(Claim(finding, POSITIVE if second["large"] else NEGATIVE, start, second.end(), "part"))

    def _status_of_ratio(self, part: re.Match[str]) -> int:
        """The heart is enlarged if it is over half as wide as the chest."""
        given = _RATIO.fullmatch(part[0]) and _RATIO_VALUE.match(self.text, self.span(*part.span())[1])
        if not given:
            return BLANK
        ratio = float(given["value"]) / float(given["of"] or (100 if float(given["value"]) > 1 else 1))
        if not 0.25 < ratio < 1:  # a date, say
            return BLANK
        return POSITIVE if ratio > 0.5 or (ratio == 0.5 and given["over"]) else NEGATIVE

    def _status_of(self, size: re.Match[str]) -> int:
        said = set(size[0].split())
        if not size["large"]:
            return BLANK if "not" in said else NEGATIVE
        if said & {"not", "without", "no"}:
            return NEGATIVE
        if said & {"may", "possibly"}:
            return UNCERTAIN
        has_own_verb = said & {"is", "are", "appears", "remains"}  # and so is beyond the reach of earlier cues
        return POSITIVE if has_own_verb else self._scope

    def _read_fields(self) -> None:
        """In a form, as in "Effusion or pneumothorax: none", the answer gives the status of the findings before it."""
        marks = [mark.start() for mark in re.finditer("[:?-]", self.marked)]
        for before, at in pairwise([-1, *marks]):
            named = [claim for claim in self.claims if before < claim.start and at - 60 < claim.end <= at]
            described = _DESCRIBED.search(self.words, before + 1, at)
            if before >= 0 or described:  # not all that stands before is the field's name
                named = [claim for claim in named if claim.end == at]
            for claim in named:
                if claim.status != NEGATIVE:
                    self._answer(claim, at, is_title=self.marked[at] == ":" and not described)

    def _answer(self, claim: Claim, at: int, is_title: bool) -> None:
        """A bare title states nothing itself. "Left effusion: no edema" does, so only a whole answer counts there."""
        restated = any(later.start > at and later.finding == claim.finding for later in self.claims)
        if is_title and (restated or at == len(self.words)):
            claim.status = BLANK
        elif answer := ANSWER.match(self.words, at + 1):
            whole = answer.end() == len(self.words) or self.marked[answer.end()] != " "
            if is_title or whole or answer.lastgroup == "absent":
                claim.status = STATUS_OF_ANSWER[str(answer.lastgroup)]

    def _last_list(self) -> list[Claim]:
        """The last finding and those listed with it, as in "edema, effusion or pneumonia is not seen"."""
        listed = self._clause[-1:]
        for claim in reversed(self._clause[:-1]):
            between = self.words[claim.end : listed[-1].start].split()
            joined = len(listed) > 1 or {"and", "or"} & {*between, *self.words[listed[-1].end :].split()[:1]}
            if not joined or len(between) > 3:
                break
            listed.append(claim)
        return listed


def _spelt_out(word: str) -> str:
    if word.endswith("n't"):
        return {"can't": "cannot", "won't": "will not"}.get(word, f"{word[:-3]} not")
    return phrases.SHORTHAND.get(word, word.replace("/", " or "))


def _hedge_alternatives(claims: list[Claim]) -> None:
    """In "atelectasis or scarring" the cause is in doubt, but there is an opacity either way."""
    _hedge([claim for claim in claims if claim.finding != "Lung Opacity"])


def _hedge(claims: list[Claim]) -> None:
    for claim in claims:
        if claim.status == POSITIVE:
            claim.status = UNCERTAIN
