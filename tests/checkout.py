"""Where the checkout is, for tests that do without PyTorch."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
