"""The 14 CheXpert observations, and what every labeler returns."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

# In the order of CheXbert's heads, which is not that of MIMIC-CXR's label files.
OBSERVATIONS = (
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
    "No Finding",
)
SUPPORT_DEVICES = 12
NO_FINDING = 13
SENSITIVE = ("f1", "abnormal_f1", "detail_f1", "recall")  # the objectives that a missed finding lowers

BLANK, POSITIVE, NEGATIVE, UNCERTAIN = 0, 1, 2, 3  # what a labeler reads in a text
UNLIKELY, UNDECIDED, POSSIBLE, LIKELY = 0, 1, 2, 3  # what a findings head calls: a draft states the last two


class Labeler(Protocol):
    name: str

    @property
    def version(self) -> str:
        """It changes with the labeler's rules or weights."""

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Statuses as int8 [N, 14], for raw reports or tokens joined by spaces. No Finding is BLANK or POSITIVE."""
        ...
