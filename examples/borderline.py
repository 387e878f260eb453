"""Print the frontal drawing on which a model's fluent and clinical reports differ most: in findings, then in words.

    python examples/borderline.py model data/synthetic/images

Where a finding is plain, every preference names it. `make demo` shows a case where the preference decides.
"""

import sys
from pathlib import Path

from rrg import Reporter


def main(model: str, folder: str) -> None:
    reporter = Reporter(model, device="cpu")

    def difference(image: Path) -> tuple[int, int]:
        fluent, clinical = reporter.sweep(image, [(1, 0), (0, 1)])
        return len(set(fluent.stated) ^ set(clinical.stated)), len(set(fluent.tokens) ^ set(clinical.tokens))

    print(max(sorted(Path(folder).glob("*/0.png"))[:200], key=difference))


if __name__ == "__main__":
    main(*sys.argv[1:])
