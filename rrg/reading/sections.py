"""The findings, impression and indication of a report, found by their headings."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rrg.reading.layout import Heading, headings, kind_of, line_ends_statement, with_ends
from rrg.reading.notation import spell_out

_NAMES = ("preamble", "indication", "findings", "impression")
_MIMIC_HEADING = re.compile(r"\n ([A-Z ()/,-]+):\s")
_MIMIC_VIEW = re.compile(
    r"chest|portable|ribs|bone window|(?:pa|ap) and lat|lateral and (?:pa|ap)|frontal (?:and|upright|semi-upright)"
    r"|(?:two|one|frontal|pa|ap|lateral) view"
)
_INTERRUPTION = re.compile(r"\W*(?:compari|technique)[^:]*:\s*.*?(?:\.(?=\s)|$)", re.IGNORECASE | re.MULTILINE)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t]*\n")


class Chosen(NamedTuple):
    """The text of a study, named as Study's fields are."""

    report: str
    impression: str = ""
    indication: str = ""


def parse(report: str) -> dict[str, str]:
    """The non-empty sections among `findings`, `impression`, `indication` and `preamble`, the text before any heading.

    A section ends only at a heading that is known to start another, and the parts of a repeated one are joined.
    A report with neither findings nor impression may have a `last_paragraph`: what follows the first blank line
    of its last section.
    """
    report = re.sub(r"\r\n?", "\n", report)
    return _sections(report, list(_section_starts(report)), joined=_NAMES)


def parse_mimic(report: str) -> dict[str, str]:
    """As `parse`, with the headings of MIMIC-CXR's own parser, which published work rests on.

    There every title in capitals starts a section, and of repeated findings or impressions the last counts.
    """
    report = report.replace("\r\n", "\n")
    starts = [Heading(_mimic_kind(match[1].lower()), *match.span()) for match in _MIMIC_HEADING.finditer(report)]
    return _sections(report, starts, joined=("indication",)) if starts else parse(report)


@lru_cache(maxsize=4096)
def _mimic_kind(title: str) -> str:
    if "impression" in title or title.strip() == "conclusion":
        return "impression"
    if "findings" in title:
        return "findings"
    if misspelt := get_close_matches(title.strip(), ["findings", "impression"], n=1, cutoff=0.8):
        return misspelt[0]
    if "history" in title or kind_of(title) == "indication":
        return "indication"
    return "findings" if _MIMIC_VIEW.search(title) and not re.search("comparison|addendum", title) else "other"


def _section_starts(report: str) -> Iterator[Heading]:
    """Views and parts of the chest are subheadings, unless they open findings that have no heading of their own.

    A comparison or technique within the findings interrupts them for one sentence.
    """
    current, concluded = "preamble", False
    for heading, end in with_ends(report, headings(report)):
        if current == "findings" and (interruption := _INTERRUPTION.match(report, heading.start, end)):
            yield heading
            yield Heading("findings", interruption.end(), interruption.end())
            continue
        aside = current in ("indication", "other", "detail") and not concluded
        if heading.kind == "part" and aside:
            heading = Heading("findings", heading.start, heading.start)
        elif heading.kind == "view" and (aside or current == "preamble"):
            heading = heading._replace(kind="findings")
        if heading.kind in ("part", "view") or (heading.kind == "detail" and not aside):
            continue
        current = heading.kind
        concluded |= current == "impression"
        yield heading


def _sections(report: str, starts: list[Heading], joined: tuple[str, ...]) -> dict[str, str]:
    found = dict.fromkeys(_NAMES, "")
    for heading, end in with_ends(report, starts):
        text = report[heading.end : end]
        if heading.kind in found and text.strip():
            found[heading.kind] = f"{found[heading.kind]}\n\n{text}".strip() if heading.kind in joined else text
    _, *last_paragraph = _PARAGRAPH_BREAK.split(text.strip(), maxsplit=1)
    if last_paragraph and not found["findings"] and not found["impression"]:
        found["last_paragraph"] = last_paragraph[0]
        found["indication"] = found["indication"].removesuffix(last_paragraph[0])
    return {name: line for name, text in found.items() if text.strip() and (line := _unwrapped(text))}


def _unwrapped(text: str) -> str:
    """One line, but for the line breaks that end a statement where no full stop does."""
    lines = [" ".join(line.split()) for line in spell_out(text).strip().split("\n")]
    joined = lines[0]
    for line, following in pairwise(lines):
        if not following:
            continue
        if joined.endswith((".", ":")):
            joined += " "
        elif not line:
            joined += "\n\n"
        else:
            joined += "\n" if line_ends_statement(line, following) else " "
        joined += following
    return joined


def select(found: Mapping[str, str], sections: str) -> Chosen:
    """The text to learn from, for "findings", "impression" or "both"."""
    findings, impression, indication = (found.get(name, "") for name in ("findings", "impression", "indication"))
    if sections != "both":
        return Chosen(found.get(sections, ""), indication=indication)
    if findings and impression and not findings.endswith("."):
        findings += "."
    return Chosen(f"{findings} {impression}".strip(), impression, indication)
