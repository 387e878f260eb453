"""Cheap checks for reports that the labelers would misread: those not in English, and those with markup."""

import re
from collections.abc import Sequence
from functools import lru_cache

from rrg.core.errors import UserError
from rrg.reading.notation import fold

SAMPLE = 2000
FOREIGN_SHARE = 0.05  # one odd report among many changes no score

# General language detectors take most terse English reports for another language, so the words are listed.
_ENGLISH = re.compile(
    r"the|are|was|of|and|or|with|without|there|not|has|at|from|than|left|right|lungs?|heart|chest|clear|size|seen"
    r"|acute|mild|small|large|lower|upper|effusions?|atelectasis|disease|changes?|fractures|ribs?|positive"
    r"|unremarkable|\w{3,}(?:(?<!ken|ull|ijk)ing|ly|ary|ity|ities|ed)"
)
# Words and endings of reports in other languages that are neither English nor usual abbreviations.
_FOREIGN = re.compile(
    r"kein\w*|und|der|das|im|ohne|mit|nicht|rechts|links|beidseits|bds|frei|herz\w*|lunge\w*|kardio\w+|unauff\w+"  # de
    r"|regelre\w+|emphysem|infiltraa?t|\w*(?:befund|ergu|frakt|lappen|oedee?m\b|rundherd|ektas|elekt|groess|zwerch)\w*"
    r"|\w{3,}(?<![lo])ung(?:en|s\w+)?"
    r"|geen|het|een|niet|zijn|hart|slank|normaal|vergroot|\w*(?:ijk|vocht|tuur|kwab|velden|teken)\w*|longen"  # nl
    r"|pas|sans|avec|les|du|de|une|est|droite?|gauche|aucune?|coeur|poumons?|examen|foyer|libres?|oedeme"  # fr
    r"|epanch\w+|pneumonie|anomalie|cardiaque|thoracique|\w{3,}(?:(?<!nn)aires?|tiel(?:le)?)"
    r"|sin|con|los|las|del|y|se|hay|hallazgos?|derrame|(?:derech|izquierd|agud|limpi)[oa]s?|neumo\w+|estudio"  # es
    r"|pulmon(?:ar|es|ares)?|normal[ei]s?|nodulos?|signos|marcapasos?|enfisema|intersticial|silueta|infiltrados?"
    r"|sem|nao|da|e[xs]ame|(?:direit|esquerd|destr|sinistr|cardiac|negativ)[oa]|livres|fra[ct]?tura"  # pt
    r"|senza|della|nella|nei|cuore|polmon\w+|nessun\w*|ili|liberi|lesioni|(?:cost|bas|pleur)al[ei]|invariato"  # it
    r"|\w*(?:torax|torace|grafia|megali[ae]|atelectasi[ae]s?|acion|ciones|zion[ei]|idad(?:es?)?|mento)"
    r"|tidak|dan|paru|jantung|bez|zmian|ingen|inga|och|ikke|yok|normaldir|izlen\w+"
    r"|\w*[ß-ž\u0400-\u1fff\u3040-\ud7ff]\w*|[\u0370-\u03ff]{3,}"  # an accent, or another script
)
# Names and borrowed phrases, which say nothing of the language.
_NAMES = re.compile(
    r"\b(?:Dr|Prof|[Ss]igned|by)\b\.?(?: (?:[A-Z]\w+|van|de[rn]?))+"
    r"|(?i:sj\w+gren|l\w+ffler|de novo|café)"
)
# A plain <br> and HL7's \.br\ are read as line breaks, and draw no warning.
_MARKUP = {
    "HTML or XML": re.compile(
        r"</[a-z][\w:]*>|<(?:p|div|li|tr|td|hr|span|font)\b[^<>\n]{0,99}>|&(?:[a-z]{2,6}|#x?\w{2,5});", re.I
    ),
    "HL7": re.compile(r"\\(?:X(?:[0-9A-Fa-f]{2})+|[EFHNRST]|\.(?!br)[a-z]{2}[ +\d-]*)\\|OBX\||~(?:~|[A-Z][A-Za-z])"),
    "RTF": re.compile(r"\{\\rtf|\\(?:pard?|line|tab|b0|fs\d+)\b"),
}


def require_english(reports: Sequence[str], what: str) -> None:
    """`what` says what is refused, and the remedy."""
    if foreign := _foreign(reports):
        raise UserError(f"{foreign}; {what}")


def language_warning(reports: Sequence[str]) -> str | None:
    """One line on whatever keeps these reports from being plain English text."""
    warnings = [foreign] if (foreign := _foreign(reports)) else []
    for name, pattern in _MARKUP.items():
        if marks := [mark[0] for mark in map(pattern.search, reports) if mark]:
            warnings.append(
                f"{len(marks):,} of {len(reports):,} reports hold {name} markup, such as {marks[0][:20]}, "
                "which is read as words and can change their labels: convert them to plain text"
            )
    return ". ".join(warnings) or None


def _foreign(reports: Sequence[str]) -> str | None:
    sample = [report for report in reports[:: len(reports) // SAMPLE + 1] if report.strip()]
    share = sum(map(_is_foreign, sample)) / max(1, len(sample))
    if share < FOREIGN_SHARE:
        return None
    return f"{share:.0%} of the reports are not in English, and the labelers would misread them"


def _is_foreign(report: str) -> bool:
    words = re.findall(r"[^\W\d_]+", _NAMES.sub("", fold(report)).lower())
    votes = list(map(_vote, words))
    return sum(votes) > 0 or (len(words) >= 15 and -1 not in votes)


@lru_cache(maxsize=2**14)
def _vote(word: str) -> int:
    return -1 if _ENGLISH.fullmatch(word) else bool(_FOREIGN.fullmatch(word))
