"""The findings and impression of a report, found by their headings much as MIMIC-CXR's own parser finds them."""

import re
from difflib import get_close_matches
from functools import lru_cache

SECTIONS = ("findings", "impression", "both")

_USUAL = (
    r"findings?(?: and impression|/impression)?|impressions?|conclusions?|(?:clinical )?(?:history|indications?)"
    r"|comparisons?|technique|exam(?:ination)?|recommendations?|notification|addendum"
)
_HEADING = re.compile(
    rf"""
      ^[ \t]* (?: ([A-Z][A-Z ()/,&-]{{0,80}}) : (?=\s|$)     # any title in capitals
                | ((?i:{_USUAL.replace(" ", "[ ]")})) [ \t]* :  # a usual title in any case
                | (FINDINGS|IMPRESSION) [ \t]* $ )            # alone on its line, with no colon
    | [ ] (FINDINGS|IMPRESSION|Findings|Impression) :         # in a report whose line breaks were lost
    """,
    re.MULTILINE | re.VERBOSE,
)
_ORGAN = re.compile(
    r"(?:lungs?|pleura\w*|heart|cardi\w+|mediastinum|hila|airways?|bones?|osseous|soft tissues?|chest wall"
    r"|(?:upper )?abdomen|lines|tubes|(?:support )?devices|other)\b"
)
_NOT_A_VIEW = re.compile(r"history|comparison|addendum|indication|reason|technique|exam\b")
_VIEW = re.compile(r"\b(?:chest|portable|pa|ap|frontal|lateral|views?|ribs|upright|supine)\b")
_PARAGRAPH_BREAK = re.compile(r"\n[ \t]*\n")


def parse(report: str) -> dict[str, str]:
    """The non-empty sections among `findings`, `impression` and `preamble`, the text before any heading.

    Of a repeated section the last counts. A report with neither findings nor impression may have a
    `last_paragraph`: what follows the first blank line of its last section.
    """
    report = report.replace("\r\n", "\n")
    found = {}
    name, start = "preamble", 0
    for heading in _HEADING.finditer(report):
        title = " ".join(heading[heading.lastindex or 0].lower().split())
        if name in ("findings", "impression") and _ORGAN.match(title):
            continue  # a structured report's subheading
        if text := report[start : heading.start()].strip():
            found[name] = text
        name, start = _section_of(title), heading.end()
    if text := report[start:].strip():
        found[name] = text
    found.pop("other", None)
    if "findings" not in found and "impression" not in found:
        _, *rest = _PARAGRAPH_BREAK.split(text, maxsplit=1)
        if rest:
            found["last_paragraph"] = rest[0]
    return {name: " ".join(text.split()) for name, text in found.items()}


@lru_cache(maxsize=4096)
def _section_of(title: str) -> str:
    if "impression" in title or "conclusion" in title:
        return "impression"
    if "finding" in title:
        return "findings"
    if misspelt := get_close_matches(title, ["findings", "impression"], n=1, cutoff=0.8):
        return misspelt[0]
    # Older reports head their findings with the views taken, as in "PA AND LATERAL CHEST:".
    return "findings" if _VIEW.search(title) and not _NOT_A_VIEW.search(title) else "other"


def select(findings: str, impression: str, sections: str) -> str:
    """The text to learn from, for one of SECTIONS."""
    if sections != "both":
        return findings if sections == "findings" else impression
    if findings and impression and not findings.endswith("."):
        findings += "."
    return f"{findings} {impression}".strip()


def extract(report: str, sections: str) -> str:
    """The chosen sections of a whole MIMIC-CXR report, or nothing if it lacks them."""
    found = parse(report)
    if sections == "both" and "last_paragraph" in found:
        return found["last_paragraph"]
    return select(found.get("findings", ""), found.get("impression", ""), sections)
