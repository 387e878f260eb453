"""How a report is laid out: its headings, and where a statement ends. Sections, cleaning and labels all rest on it."""

import re
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

ABBREVIATED = r"\b(?:dr|vs|approx|e\.g|i\.e|a\.m|p\.m|neg|poss|prob|susp|bilat|rt|lt|incl|cf)\."

_PLAIN = str.maketrans(
    {"œ": "oe", "Œ": "Oe", "æ": "ae", "Æ": "Ae", "½": " 1/2", "¼": " 1/4", "¾": " 3/4", "\N{EM DASH}": " - "}
    | dict.fromkeys("\N{RIGHT SINGLE QUOTATION MARK}\N{ACUTE ACCENT}", "'")
    | dict.fromkeys("\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{MINUS SIGN}", "-")
    | dict.fromkeys("\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}", "")
    | dict.fromkeys("\v\f\x85\N{LINE SEPARATOR}\N{PARAGRAPH SEPARATOR}", "\n")
)

# The titles that are known to start a section. Any other title is a subheading.
_TITLES = {
    "impression": r"(?:findings? ?(?:and|&|/) ?|final |overall |\w+ic |\w+ical )?(?:impression|conclusion)s?"
    r"(?: ?(?:and|&|/) ?\w+)?|opinion|summary|assessment",
    "findings": r"(?:imaging |radiographic |radiologic(?:al)? |chest )?findings?|imaging notes|observations"
    r"|report|results?|description",
    "indication": r"(?:(?:clinical|patient|relevant|provided|brief|past|underlying|medical|admitting) )*"
    r"(?:history|hx|indications?|presentation|symptoms)(?: ?(?:and|&|/|for|of) ?[a-z ]+)?|pmh|chief complaint"
    r"|clinical(?: (?:information|info|details|data|notes?|question|statement|context|concern|diagnosis))?"
    r"|reasons?(?: for [a-z -]+)?|(?:admitting|referring) diagnosis|underlying medical condition",
    "other": r"compari?si?ons?(?: \w+)?|prior (?:stud|exam)\w+|reference exam|technique|procedure|study|views?|date"
    r"|(?:type of )?exam(?:ination)?(?: type| date)?|recommendations?(?:\(s\))?|notification|communication"
    r"|(?:final )?addendum|attestation|wet ?read|(?:electronically )?(?:signed|dictated|reported)(?: by)?|signature",
    # Older reports head their findings with the views taken, as in "PA AND LATERAL CHEST:".
    "view": r"(?:(?:chest|portable|pa|ap|frontal|lat|lateral|views?|upright|supine|semi|erect|single|one|two|of|the"
    r"|and|radiographs?|film|x-ray)\b[ ,()/&-]*)+",
    "part": r"(?:(?:left|right|upper|support) )?(?:lung|pleura|heart|cardi|mediastin|hil[au]|airway|bon[ey]|osseous"
    r"|soft tissue|chest wall|ribs|abdomen|lines|tubes|devices|diaphragm|pulmonary|trachea|pneumothorax|effusion).*",
}
_TITLE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TITLES.items()))
_MARKER = r"(?:[-\N{EN DASH}*•·●○▪■◦‣>\uf0b7]+(?!\d)|\(?\d{1,2}[.)](?!\d)|\(?[a-h]\)|[a-h]\.(?= ))"  # of a list item
_HEADING = re.compile(
    rf"""
      (?: ^ | (?<=[.?!;])(?=[ A-Z]) ) [ \t#*]* (?:{_MARKER}[ \t*]*)?
      (?: ([A-Za-z][A-Za-z ()/,&-]{{1,60}}) \** :             # any title before a colon
        | ([A-Z][A-Za-z /&]{{1,40}}) [ \t*\r]* $              # alone on its line
        | (FINDINGS|IMPRESSION|CONCLUSION|HISTORY|INDICATION) (?= \.?[ ]+[A-Z][a-z] ) \.?
        | ((?i:findings|impression|conclusion|(?:clinical[ ])?history|indication)) [ ]+ [-\N{{EN DASH}}] (?=\s) )
    """,
    re.MULTILINE | re.VERBOSE,
)
_RUN_IN_HEADING = re.compile(r"\b(FINDINGS|IMPRESSION|Findings|Impression):")  # where the line breaks were lost
_FINAL_REPORT = re.compile(r"^[ \t*]*final report[ \t*:\r]*$", re.IGNORECASE | re.MULTILINE)

# A line break is either the end of a statement or the work of a hard wrap. The words on both sides tell which.
_ITEM = re.compile(rf"{_MARKER}\s*\S")
_FIELD = re.compile(r"[A-Za-z][\w/&,-]*(?: [\w/&,-]+){0,3} ?:(?!\d)")
_LEADS_ON = re.compile(
    r"(?:[,/&(-]|(?<!: )\b(?:no|not)|\b(?:a|an|the|of|or|nor|and|with|without|for|to|in|on|at|by|from|is|are|any))$",
    re.IGNORECASE,
)
_CAPITALISED = re.compile(r"(?!Port|Swan|Kerley|Dobb?hoff|Hickman|Dr\b)(?:[A-Z][a-z]|A [a-z])")
_COMPLETE = re.compile(
    r"\b(?:(?:effusion|pneumothora|ptx|o?edema|consolidation|fracture|opaci|pneumonia|infiltrate|atelectasis|nodule"
    r"|mass|cardiomegaly|disease|abnormalit|process|finding|congestion|failure|change|lesion)\w*"
    r"(?::? (?:is |are |not )*(?:seen|identified|noted|present|no))?"
    r"|none|absent|(?:is|are|heart|size|lungs):? (?:normal|clear|enlarged))$",
    re.IGNORECASE,
)
_OPENS = re.compile(
    r"(?:no|there|the|mild|moderate|severe|small|large|tiny|trace|minimal|left|right|[rl][uml]l|[rl]|bilateral|bibas\w+"
    r"|basal|basilar|patchy|diffuse|new|old|healed|stable|persistent|enlarged|normal|heart|lungs?|cardi\w+|pulmonary"
    r"|pleural|possible|probable|ett?|ngt?|picc|pacemaker|\w+tracheal|\w+gastric|\d[\d.]* ?[cm]m|effusions?"
    r"|pneumothorax|o?edema|atelectasis|consolidation|pneumonia)\b(?!,| or\b)",
    re.IGNORECASE,
)
_END = re.compile(
    rf"""
      (?P<within> (?i:{ABBREVIATED}) | (?<![^\s(\d])\.(?=\d) | \?(?=\s*(?i:yes|no|none)\b[ ]*(?:[.;,\r\n]|$)) )
    | (?P<item> (?<=[\s:,;]) (?= \(?\d\)[ ]+[A-Za-z] | \d\.[ ]+[A-Z] ) )
    | [.!•●▪■|] | (?<=\?)(?=\s+[A-Z])
    | (?P<line> \n\s* )
    """,
    re.VERBOSE,
)
_LEADING_MARKER = re.compile(rf"\s*(?:{_MARKER}(?=\s*[^\s.]))?")
_NUMBERED = re.compile(r"(?<!\S)\(?(\d)[.)]\s")


class Heading(NamedTuple):
    kind: str  # a key of _TITLES
    start: int
    end: int


def fold(text: str) -> str:
    """Ligatures, typographic marks and invisible characters in their plain forms."""
    return unicodedata.normalize("NFKC", text.translate(_PLAIN))


@lru_cache(maxsize=4096)
def kind_of(title: str) -> str | None:
    title = " ".join(title.lower().split())
    if known := _TITLE.fullmatch(title):
        return known.lastgroup
    misspelt = get_close_matches(title, ["findings", "impression", "indication"], n=1, cutoff=0.85)
    return misspelt[0] if misspelt and " " not in title else None


def headings(report: str) -> list[Heading]:
    """The known headings in order. What stands before a line "FINAL REPORT", such as a wet read, is one `draft`."""
    found = []
    for match in _HEADING.finditer(report):
        kind = kind_of(match[match.lastindex or 0])
        if kind and (not match[2] or _stands_alone(report, match, kind)):
            found.append(Heading(kind, *match.span()))
    for match in _RUN_IN_HEADING.finditer(report):
        before = report[max(0, match.start() - 12) : match.start()].lower()
        taken = any(heading.start <= match.start() < heading.end for heading in found)
        if not taken and not before.endswith(("other ", "additional ", "incidental ", "critical ")):
            found.append(Heading(match[1].lower(), *match.span()))
    final = _FINAL_REPORT.search(report)
    if final and (after := [heading for heading in found if heading.start >= final.end()]):
        found = [Heading("draft", 0, final.end()), *after]
    return sorted(found, key=lambda heading: heading.start)


def _stands_alone(report: str, title: re.Match[str], kind: str) -> bool:
    """Without a colon a title needs a line of its own. "History of pneumonia" and "Lungs clear" are statements."""
    starts_line = title.start() == 0 or report[title.start() - 1] == "\n"
    is_prose = re.search(r"(?i)^(?:history|indication|hx)s? (?:of|for)|^compar\w+ (?!stud|exam)\w|^views?\b", title[2])
    return starts_line and kind not in ("part", "view") and not is_prose


def line_ends_statement(line: str, following: str) -> bool:
    """For two stripped lines of one paragraph."""
    line = line[-60:]
    if line.endswith(":"):
        return False
    if _LEADS_ON.search(line):
        return bool(_ITEM.match(following)) and not following[0].isdigit()
    if _ITEM.match(following) or _CAPITALISED.match(following):
        return True
    if _FIELD.match(following) and (following[0].isupper() or ":" in line):
        return True
    return bool(_COMPLETE.search(line) and _OPENS.match(following))


def statements(report: str) -> Iterator[tuple[int, int]]:
    """The spans of the sentences, lines and list items of a folded report, without its history or indication."""
    for start, end in _body(report):
        yield from _statements(report, start, end)


def _body(report: str) -> Iterator[tuple[int, int]]:
    found = [Heading("findings", 0, 0), *headings(report), Heading("end", len(report), len(report))]
    for index, (heading, following) in enumerate(pairwise(found)):
        start = heading.end if heading.kind in ("findings", "impression", "draft") else heading.start
        if heading.kind == "indication":
            if any(later.kind in ("findings", "part") for later in found[index + 1 :]):
                continue
            start = _end_of_indication(report, heading.end, following.start)
        yield start, following.start


def _end_of_indication(report: str, start: int, end: int) -> int:
    """Findings may follow with no heading. So it ends with its line, or in one unbroken text with its sentence."""
    spans = list(_statements(report, start, end))
    for (_, last), (first, _) in pairwise(spans):
        if "\n" in report[last:first]:
            return last
    return spans[0][1] if spans and end == len(report) else end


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
        number = int(report[mark.end() :].lstrip("(")[0])
        first_after_colon = number == 1 and report[start : mark.start()].rstrip().endswith(":")
        return first_after_colon or str(number - 1) in _NUMBERED.findall(report, 0, mark.start())[-1:]
    if mark["line"]:
        line = report[start : mark.start()].rpartition("\n")[2].strip()
        following = report[mark.end() : mark.end() + 80].partition("\n")[0]
        return (mark["line"].count("\n") > 1 and not line.endswith(":")) or line_ends_statement(line, following)
    return not mark["within"]
