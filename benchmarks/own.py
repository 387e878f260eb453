"""The objective of `make own`."""


def brevity(hypotheses: list[str], references: list[str]) -> list[float]:
    return [1 - len(text.split()) / 100 for text in hypotheses]
