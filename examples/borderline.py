"""Print the frontal drawing on which a model's fluent and clinical reports share the fewest words.

    python examples/borderline.py model data/synthetic/images

Where a finding is plain, every preference names it. `make demo` shows a case where the preference decides.
"""

import sys
from pathlib import Path

from rrg import Reporter


def main(model: str, folder: str) -> None:
    reporter = Reporter(model, device="cpu")

    def words_apart(image: Path) -> int:
        fluent, clinical = (set(draft.tokens) for draft in reporter.sweep(image, [(1, 0), (0, 1)]))
        return len(fluent ^ clinical)

    print(max(sorted(Path(folder).glob("*/0.png"))[:200], key=words_apart))


if __name__ == "__main__":
    main(*sys.argv[1:])
