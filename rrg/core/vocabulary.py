"""A model's tokens and their ids."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

END = 0  # starts, ends and pads a sequence
UNKNOWN = "<unk>"
SEPARATOR = "<impression>"  # between findings and impression. No cleaning can make it of a report's own text
_DEIDENTIFIED = re.compile(r"xxxx|__")


class Vocabulary:
    """Tokens numbered from 1 in code-point order, as in R2Gen. Id 0 is END."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens, start=1)}
        self.has_parts = SEPARATOR in self._ids  # its model keeps findings and impression apart

    def __len__(self) -> int:
        return len(self.tokens) + 1

    def encode(self, tokens: Sequence[str], max_length: int) -> list[int]:
        """Ids and END, cut so that with the start token they fit `max_length`. A cut report has no END."""
        return [*(self._ids.get(token) or self._ids[UNKNOWN] for token in tokens), END][: max_length - 1]

    def known(self, tokens: Sequence[str]) -> list[int]:
        """The ids of those tokens that have one."""
        return [self._ids[token] for token in tokens if token in self._ids]

    def decode(self, ids: Iterable[int]) -> list[str]:
        tokens = []
        for index in ids:
            if index == END:
                break
            tokens.append(self.tokens[index - 1])
        return tokens

    def placeholders(self) -> list[int]:
        """The ids that mean nothing to a reader: <unk> and de-identification marks."""
        return [index for token, index in self._ids.items() if token == UNKNOWN or _DEIDENTIFIED.search(token)]


def is_clinical(cleaning: str) -> bool:
    """Whether the cleaning is for readers, and not for comparison with published scores."""
    return cleaning.startswith("clinical")


def whole(tokens: Sequence[str]) -> list[str]:
    """A report as it is read and scored."""
    return [token for token in tokens if token != SEPARATOR]


def parts(tokens: Sequence[str]) -> tuple[list[str], list[str]]:
    """The findings and the impression. Without a separator all is findings."""
    end = tokens.index(SEPARATOR) if SEPARATOR in tokens else len(tokens)
    return list(tokens[:end]), whole(tokens[end:])


def indication_words(indication: str) -> list[str]:
    """By a rule of its own, simple enough for a host in any language. IU's XXXX is no word."""
    return [word for word in re.findall("[a-z0-9]+", indication.lower()) if word != "xxxx"]


def indication_ids(indications: Sequence[str], vocabulary: Vocabulary, length: int) -> np.ndarray:
    """The first `length` known words of each, padded with END: int64 [B, length]. All END says that there is none."""
    ids = np.full((len(indications), length), END, np.int64)
    for row, indication in zip(ids, indications, strict=True):
        known = vocabulary.known(indication_words(indication))[:length]
        row[: len(known)] = known
    return ids
