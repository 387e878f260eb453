"""Typographic marks, tick boxes and signs as plain words, so that cleaning and labelling read only prose."""

import re
import unicodedata
from collections.abc import Iterator

LIST_MARKER = (
    r"(?:[-\N{EN DASH}*+•·●○▪■◦‣>\uf0b7]+(?!\d)|[(\#]?\d{1,2}(?:[.)](?!\d)|[-:](?=[ ][A-Za-z]))|\#\d"
    r"|\(?[a-h]\)|[a-h]\.(?=[ ])|o(?=[ \t]))"
)

_PLAIN = str.maketrans(
    {"œ": "oe", "Œ": "Oe", "æ": "ae", "Æ": "Ae", "½": " 1/2", "¼": " 1/4", "¾": " 3/4"}
    | dict.fromkeys("|\N{EM DASH}", " - ")
    | dict.fromkeys("\N{RIGHT SINGLE QUOTATION MARK}\N{ACUTE ACCENT}", "'")
    | dict.fromkeys("\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{MINUS SIGN}", "-")
    | dict.fromkeys("\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}", "")
    | dict.fromkeys("\v\f\x85\N{LINE SEPARATOR}\N{PARAGRAPH SEPARATOR}", "\n")
)

_LINE_END = r"(?=[ \t\r.]*$)"
_SIGN_LEADS = r"(?= ?[a-z])(?![^\n.,;]*\([-+]\)[ \t\r.]*$)"
_LABEL = r"[^\[\n:;?.]{0,60}"
# In this order. The label of an empty box is dropped. It stands before the box if the line ends in a box.
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE | re.MULTILINE), words)
    for pattern, words in [
        (r"\r(?!\n)|<br ?/?>|\\\.br\\", "\n"),
        (r"-\r?\n *(?=(?:fusion|sion|thora(?:x|ces)|(?:soli)?dation|(?:lec)?tasis|megaly|monia|ture)s?\b)", ""),
        (rf" ?\.{{3,60}} ?(?=(?:none|no|yes|absent|present){_LINE_END})", ": "),
        (rf"\(-\){_SIGN_LEADS}|(?<!\S)[ø∅](?= ?[a-z])", "; no "),
        (rf"\(\+\){_SIGN_LEADS}", "; "),
        (r"\(-\)|(?<![a-z])-ve\b|-ve\b(?! *[a-z])", " negative "),
        (r"\(\+\)|\+ve\b", " positive "),
        (r"(?:(?<=\brib )|(?<=\bribs ))#(?! ?\d)", "fracture"),
        (r"(?:(?<=\brib )|(?<=\bribs ))(?:no\.|#)(?= ?\d)", ""),
        (r"(?<=[a-z] )(?:#\d|\(?[b-e]\))(?= [a-z])", "•"),
        (r"[☐□]|\[_?\]|^ *\( \)", "[ ]"),
        (r"\[[✓✔]\]|[☑☒]|^ *\(x\)", "[x]"),
        (rf"(?<=[:?]) ?\[ \]{_LINE_END}", " no"),
        (rf"(?<=[:?]) ?(?:\[x\]|\+){_LINE_END}", " yes"),
        (r"(?<=:) ?\[ \](?!.*\[)", " "),  # a template's unfilled place, and no box
        (rf"(?:(?<=[\]:;?.])|^){_LABEL}\[ \](?=(?:.*\[[ x]\])?[ \t\r]*$)", " "),
        (rf"\[ \]{_LABEL}", ""),
        (r"(?<=[:?])\s{0,9}\[x\]|\[x\](?= ?(?:yes|no|none|absent|present)\b(?! ?[a-z]))", " "),
        (r"\[x\]", "•"),
    ]
]
_NOT_PROSE = re.compile(r"[\r<\\#)\[+øØ∅☐□☑☒]|-\n|-[vV][eE]|\.\.\.|[oO]\. ?\d")  # or no rewrite can match

_BARE_FINDING = r"(?:pleural |pulmonary |focal )?(?:pneumothorax|effusion|o?edema|consolidation|pneumonia|fracture)s?"
_ITEM = rf"(?:{LIST_MARKER}[^\n:]+|{_BARE_FINDING}{_LINE_END}\.?\r?)$"
_DENIED_LIST = re.compile(
    r"\b(?:negative for|(?:no (?:\w+ ){0,2}|clear |free )of|(?:is|are) no|negatives|absent)(?: the following)?:\s*\n"
    rf"(?P<items>(?P<indent>[ \t]*){_ITEM}(?:\n(?P=indent){_ITEM})*)",
    re.IGNORECASE | re.MULTILINE,
)
_ITEM_START = re.compile(rf"(?:[.,;]?\r?\n|^)[ \t]*{LIST_MARKER}?", re.MULTILINE)


def fold(text: str) -> str:
    return spell_out(_plain(text))


def fold_with_origins(text: str) -> tuple[str, list[int]]:
    """The folded text, and for each of its characters the index in `text` that it came from."""
    pieces = [_plain(character) for character in text]
    origins = [index for index, piece in enumerate(pieces) for _ in piece]
    text = "".join(pieces)
    for start, end, words in _edits(text):
        text = text[:start] + words + text[end:]
        origins[start:end] = origins[start : start + 1] * len(words)
    return text, origins


def spell_out(text: str) -> str:
    """Boxes and signs as words, and the list under a denial as one sentence."""
    for start, end, words in _edits(text):
        text = text[:start] + words + text[end:]
    return text


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_PLAIN))


def _edits(text: str) -> Iterator[tuple[int, int, str]]:
    """Spans to replace, each in the text as the edits before it leave it."""
    for pattern, words in _REWRITES if _NOT_PROSE.search(text) else ():
        for match in reversed(list(pattern.finditer(text))):
            yield *match.span(), words
        text = pattern.sub(words, text)
    for denied in reversed(list(_DENIED_LIST.finditer(text))) if "\n" in text else ():
        for item in reversed(list(_ITEM_START.finditer(text, *denied.span("items")))):
            yield *item.span(), " or " if item.start() > denied.start("items") else ""
