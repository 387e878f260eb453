"""What no reader wants in a report at any preference, and no metric minds. Training and evaluation both count it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rrg.rules import contradictions
from rrg.text import sentences


class Flaws(NamedTuple):
    repeated_sentences: int
    unfinished: int
    contradictions: int
    loops: int


def flaws(tokens: Sequence[str], cut: bool = False) -> Flaws:
    """`cut` says that the length limit ended the report."""
    found = sentences(tokens)
    empty = sum(pair == (".", ".") for pair in pairwise([".", *tokens]))
    broken_off = cut or not found or tokens[-1] != "."
    loops = sum(any(first == second for first, second in pairwise(words)) for words in found)
    return Flaws(len(found) - len(set(found)), broken_off + empty, contradictions(" ".join(tokens)), loops)
