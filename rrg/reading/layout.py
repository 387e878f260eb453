"""How a report is laid out: its headings, and where a statement ends. Sections, cleaning and labels all rest on it."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rrg.reading.notation import LIST_MARKER

CACHED = 2**18  # sentences, enough for the drafts and references of a large test split
ABBREVIATED = r"\b(?:dr|vs|approx|e\.g|i\.e|a\.m|p\.m|neg|poss|prob|susp|bilat|rt|lt|incl|cf|evid|sig|signif|pulm)\."

_REPORT = r"report|results?|description|observations|interpretation"
# The titles that are known. Any other is a subheading, and so is a `view`, `part` or `detail` within the findings.
_TITLES = {
    "impression": r"(?:findings? ?(?:and|&|/) ?|final |overall |\w+ic |\w+ical )?(?:impression|conclusion)s?"
    r"(?:\(s\)| ?(?:and|&|/) ?\w+)?|imp|opinion|summary|assessment",
    "findings": r"(?:(?:imaging|radio\w+|chest|x-?ray|cxr|exam\w*|final|report) )*findings?(?:\(s\))?|imaging notes",
    "indication": r"(?:(?:clinical|patient|relevant|provided|brief|past|medical|exam\w*|study) )*"
    r"(?:history|hx|indications?|presentation|(?:signs (?:and|&) )?symptoms)"
    r"(?:\(s\)| ?(?:and|&|/|for\b|of present) ?[a-z ]+)?"
    r"|clinical(?: (?:information|info|details|data|notes?|question|statement|context|concern|diagnosis))?|pmh"
    r"|reasons?(?: for [a-z -]+)?|underlying medical condition|chief complaint"
    r"|(?:admitting|referring|referral|provisional|working) diagnosis",
    "other": r"compari?si?ons?(?:\(s\)| (?:stud|exam|film|date)\w*)?|reference exam|technique"
    r"|(?:type of )?exam(?:ination)?|recommendations?(?:\(s\))?|notification|communication|(?:final )?addendum"
    r"|attestation|wet ?read|(?:electronically )?(?:signed|dictated|reported)(?: by)?|signature",
    "detail": r"procedure|study|date|views?|priors?(?: \w+)?|dx|diagnosis|question|referral",
    # Older reports head their findings with the views taken, as in "PA AND LATERAL CHEST:".
    "view": r"(?:(?:chest|portable|pa|ap|frontal|lat|lateral|views?|upright|supine|semi|erect|single|one|two|of|the"
    r"|and|radiographs?|film|x-ray)\b[ ,()/&-]*)+|" + _REPORT,
    "part": r"(?:(?:left|right|upper|support) )?(?:lung|pleura|heart|cardi|mediastin|hil[au]|airway|bon[ey]|osseous"
    r"|soft tissue|chest wall|ribs|abdomen|lines|tubes|devices|diaphragm|pulmonary|trachea|pneumothorax|effusion).*"
    r"|.* findings",
}
_TITLE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TITLES.items()))
_HEADING = re.compile(
    rf"""
      (?: ^ | (?<=[.?!;])(?=[ A-Z]) ) [ \t#*]* (?:{LIST_MARKER}[ \t*]*)?
      (?: (?P<titled> [A-Za-z][A-Za-z ()/,&-]{{1,60}} ) \** : (?:-(?=\s))? \**
        | (?P<capitals> FINDINGS|IMPRESSION|CONCLUSION|HISTORY|INDICATION|OPINION|Findings|Impression|Conclusion )
          (?: [.;]? (?=[ ]+[A-Z][a-z]) | [.;] (?=[ \r]*$) )
        | \[? (?P<alone> [A-Za-z][A-Za-z /&]{{1,40}} ) [] \t*\r]* $
        | (?P<dashed> (?i:findings|impression|conclusion|history|indication|clinical[ ]\w+) )
          [ ]+ [-\N{{EN DASH}}] (?=\s)
        | (?P<signed> (?:Electronically[ ][sS]igned|Dictated|Signed)[ ]by ) (?![ ]?:) )
      (?: [ \r]* \n [-=]{{3,}} (?=[ \r]*$) )?  # underlined
    """,
    re.MULTILINE | re.VERBOSE,
)
_RUN_IN_HEADING = re.compile(  # where the line breaks were lost
    r"\b(?<!surgical )((?:clinical )?(?:history|indication)|findings|impression|conclusion|comparison|technique):",
    re.IGNORECASE,
)
_DRAFT = re.compile(
    r"(?i:.*?^[ \t*]*final report[ \t*:\r]*$)|\s*(?:WET READ|PRELIMINARY)\b.*?\n(?=[ \t]*[A-Z][A-Z ]{3,}:)",
    re.MULTILINE | re.DOTALL,
)
_PARAGRAPH_END = re.compile(r"\S[ \t\r]*\n\s*\n")

# A line break is either the end of a statement or the work of a hard wrap. The words on both sides tell which.
_ITEM = re.compile(rf"{LIST_MARKER}\s*\S")
_FIELD = re.compile(r"[A-Za-z][\w/&,-]*(?: [\w/&,-]+){0,3} ?:(?!\d)")
_LEADS_ON = re.compile(
    r"(?:[,/&(-]|\b(?:a|an|the|of|or|nor|and|with|without|for|to|in|on|at|by|from|is|are|any"
    r"|pleural|pulmonary|focal|there (?:is|are) no))$",
    re.IGNORECASE,
)
_QUALIFIES = re.compile(
    r"\b(?:no|acute|active|new|other|significant|these|this|prior|previous|last|recent|known|chronic|abnormal|clinical"
    r"|\w*pulmonary|\w*graphic|\w*thoracic|bony|osseous|incidental|medical|surgical|smoking|aortic|vascular)$"
)
_CAPITALISED = re.compile(r"(?!Port|Swan|Kerley|Dobb?hoff|Hickman|Dr\b)(?:[A-Z][a-z]|A [a-z])")
_FINDING = (
    r"(?:effusion|pneumothora|ptx|o?edema|consolidation|fracture|opaci|pneumonia|infiltrate|atelectasis|nodule|mass"
    r"|cardiomegaly|disease|abnormalit|process|finding|congestion|failure|change|lesion|adenopathy|injur|tube|cathet)\w*"
)
_COMPLETE = re.compile(
    rf"\b(?:{_FINDING}(?::? (?:is |are |not )*(?:seen|identified|noted|present|no))?"
    r"|free air|fluid|thickening|shift|none|absent|(?:is|are|heart|size|lungs):? (?:normal|clear|enlarged))$",
    re.IGNORECASE,
)
_OPENS = re.compile(
    r"(?:no|there|the|mild|moderate|severe|small|large|tiny|trace|minimal|left|right|[rl][uml]l|[rl]|bilateral|bibas\w+"
    r"|patchy|diffuse|extensive|multi\w+|(?:in|de)creas\w+|worsening|improv\w+|new|old|healed|stable|persistent"
    r"|enlarged|normal|heart|lungs?|cardi\w+|possible|probable|ett?|ngt?|picc|pacemaker|\d[\d.]* ?[cm]m"
    rf"|(?:(?:\w+(?:al|ar|ary|ic)|rib|chest|dense|acute) ){{0,2}}{_FINDING})\b(?!,| or\b| in size)",
    re.IGNORECASE,
)
_END = re.compile(
    rf"""
      (?P<within> (?i:{ABBREVIATED}) | (?<![^\s(\d])\.(?=\d) )
    | (?P<item> (?<=[\s:,;]) (?= \(?\d\)[ ]+[A-Za-z] | \d\.[ ]+[A-Z] ) )
    | [.!•●▪■] | (?<=\w\?) (?=\s+[A-Z]) (?! \s+ (?i:yes|no|none|y|n) [ ]* (?:[.;,\r\n]|$) )
    | (?P<line> \n\s* )
    """,
    re.VERBOSE,
)
_LEADING_MARKER = re.compile(rf"\s*(?:{LIST_MARKER}(?=\s*[^\s.]))?")
_NUMBERED = re.compile(r"(?<!\S)\(?(\d)[.)]\s")
_PLAIN = re.compile(r" ?(?!o )[A-Za-z](?:[A-Za-z0-9 ,/']|\b-(?![vV][eE])\b){1,1000}(?<!\d)(?<!\b[A-Za-z])")
_ABBREVIATED = re.compile(ABBREVIATED, re.IGNORECASE)


class Heading(NamedTuple):
    kind: str  # a key of _TITLES, or `preamble`
    start: int
    end: int


def plain_sentences(report: str) -> list[str]:
    """The statements of mere prose, spelt alike for a text and its tokens. Any other report gives none.

    Most reports are of this kind, and need neither folding nor a search for headings and list items.
    """
    found = list(map(_plain_sentence, report[:-1].split("."))) if report.endswith(".") else []
    return found if all(found) else []


@lru_cache(maxsize=CACHED)
def _plain_sentence(text: str) -> str:
    if not _PLAIN.fullmatch(text) or _HEADING.match(f"{text}.") or _ABBREVIATED.search(f"{text[-8:]}."):
        return ""
    return text.lower().strip().replace(" ,", ",")


@lru_cache(maxsize=4096)
def kind_of(title: str) -> str | None:
    title = " ".join(title.lower().split())
    if known := _TITLE.fullmatch(title):
        return known.lastgroup
    misspelt = get_close_matches(title, ["findings", "impression", "indication"], n=1, cutoff=0.85)
    return misspelt[0] if misspelt and " " not in title else None


def headings(report: str) -> list[Heading]:
    """The known headings in order. What stands before the final report, such as a wet read, is skipped."""
    if plain_sentences(report) or (report.islower() and not re.search(r"[:\n]| [-\N{EN DASH}]", report)):
        return []
    found = []
    for match in _HEADING.finditer(report):
        kind = kind_of(match[match.lastindex or 0])
        if kind and (not match["alone"] or _stands_alone(report, match, kind)):
            found.append(Heading(kind, *match.span()))
    if ":" in report:
        found = sorted([*found, *_run_in(report, found)], key=lambda heading: heading.start)
    draft = _DRAFT.match(report) if found else None
    if draft and found[-1].start >= draft.end():
        found = [Heading("preamble", 0, draft.end()), *(heading for heading in found if heading.start >= draft.end())]
    # Views and parts stand in for a missing heading of the findings, so before that heading they start nothing.
    findings = next((heading.start for heading in found if heading.kind == "findings"), 0)
    return [heading for heading in found if heading.start >= findings or heading.kind not in ("view", "part")]


def _run_in(report: str, found: list[Heading]) -> Iterator[Heading]:
    """In lower case such a word is prose, as in "no acute findings:", unless it is what ends the indication."""
    for match in _RUN_IN_HEADING.finditer(report):
        earlier = bisect_right(found, match.start(), key=lambda heading: heading.start)
        last = found[earlier - 1] if earlier else Heading("", 0, 0)
        if last.end > match.start():
            continue
        if match[1][0].isupper() or last.kind == "indication":
            yield Heading(str(kind_of(match[1])), *match.span())


def _stands_alone(report: str, title: re.Match[str], kind: str) -> bool:
    """Without a colon a title needs a line of its own, and "Lungs clear" is a statement even there.

    In lower case it may also be the end of a wrapped line, as in "no acute / findings".
    """
    words, before = title["alone"].split(), report[max(0, title.start() - 40) : title.start()]
    if before and not before.endswith("\n"):
        return False
    line = before.splitlines()[-1].strip() if before else ""
    if words[0].islower() and (len(words) > 3 or _LEADS_ON.search(line) or _QUALIFIES.search(line)):
        return False
    return kind not in ("part", "view", "detail") or re.fullmatch(_REPORT, " ".join(words).lower()) is not None


def with_ends(report: str, found: list[Heading]) -> Iterator[tuple[Heading, int]]:
    """Each heading with the end of the text under it. The text before the first is under an empty `preamble`."""
    ends = [*(heading.start for heading in found), len(report)]
    return zip([Heading("preamble", 0, 0), *found], ends, strict=True)


def line_ends_statement(line: str, following: str) -> bool:
    """For two stripped lines of one paragraph."""
    line = line[-60:]
    if line.endswith(":"):
        return False
    is_field = _FIELD.match(following) and (following[0].isupper() or ":" in line)
    if _LEADS_ON.search(line):
        return bool(_ITEM.match(following) and not following[0].isdigit()) or bool(is_field and ":" in line)
    if is_field or _ITEM.match(following) or _CAPITALISED.match(following):
        return True
    return bool(_COMPLETE.search(line) and _OPENS.match(following))


def statements(report: str) -> Iterator[tuple[int, int]]:
    """The spans of the sentences, lines and list items of a folded report.

    The history or indication is left out, and so are the technique and comparison that precede the findings.
    """
    for start, end in _body(report):
        yield from _statements(report, start, end)


def _body(report: str) -> Iterator[tuple[int, int]]:
    found = headings(report)
    findings = next((heading.end for heading in found if heading.kind == "findings"), 0)
    for heading, end in with_ends(report, found):
        if heading.kind in ("findings", "impression", "preamble"):
            yield heading.end, end
        elif heading.kind != "indication" and heading.start >= findings:
            yield heading.start, end
        elif not findings:
            yield _end_of_indication(report, heading.end, end), end


def _end_of_indication(report: str, start: int, end: int) -> int:
    """Findings may follow unheaded. So it ends at a blank line, the next heading, its line's end or a full stop."""
    if paragraph := _PARAGRAPH_END.search(report, start, end):
        return paragraph.end()
    spans = list(_statements(report, start, end))
    if end < len(report) or not spans:
        return end
    line_ends = (last for (_, last), (first, _) in pairwise(spans) if "\n" in report[last:first])
    return next(line_ends, spans[0][1])


def _statements(report: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    start = _skip_marker(report, start, end)
    for mark in _END.finditer(report, start, end):
        if mark.start() >= start and _is_end(report, mark, start):
            if report[start : mark.start()].strip():
                yield start, mark.start()
            start = _skip_marker(report, mark.end(), end)
    if report[start:end].strip():
        yield start, end


def _skip_marker(report: str, start: int, end: int) -> int:
    marker = _LEADING_MARKER.match(report, start, end)
    return marker.end() if marker else start


def _is_end(report: str, mark: re.Match[str], start: int) -> bool:
    if mark["item"] is not None:  # or it is the number in "ribs 4 and 5. No effusion"
        number = int(report[mark.end() : mark.end() + 2].lstrip("(")[0])
        first_after_colon = number == 1 and report[start : mark.start()].rstrip().endswith(":")
        earlier = _NUMBERED.findall(report, max(0, mark.start() - 2000), mark.start())
        return first_after_colon or str(number - 1) in earlier[-1:]
    if mark["line"]:
        line = report[start : mark.start()].rpartition("\n")[2].strip()
        following = report[mark.end() : mark.end() + 80].partition("\n")[0]
        return (mark["line"].count("\n") > 1 and not line.endswith(":")) or line_ends_statement(line, following)
    return not mark["within"]
