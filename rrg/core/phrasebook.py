"""What a findings head looks for, and the record of a sentence that a model may write."""

from typing import NamedTuple

from rrg.core.observations import NO_FINDING, OBSERVATIONS

# What reports often assert beside the 13 observations, each with the one of those that it is a kind of, if any.
FURTHER = {
    "Scarring": "Lung Opacity",
    "Mass": "Lung Lesion",
    "Rib Fracture": "Fracture",
    **dict.fromkeys(
        ("Pacemaker", "Central Line", "Endotracheal Tube", "Enteric Tube", "Chest Tube"), "Support Devices"
    ),
    **dict.fromkeys(("Low Volumes", "Hyperinflation", "Emphysema", "Granuloma", "Elevated Diaphragm"), ""),
    **dict.fromkeys(("Hilar Enlargement", "Tracheal Deviation", "Hiatal Hernia", "Tortuous Aorta"), ""),
    **dict.fromkeys(("Aortic Calcification", "Spondylosis", "Scoliosis", "Sternotomy", "Surgical Clips"), ""),
}
FINDINGS = (*OBSERVATIONS[:NO_FINDING], *FURTHER)  # the head's outputs. A change needs a new checkpoint format
URGENT = ("Pneumothorax",)  # no preference may deny these lightly, and a study that may have one is read first


class Details(NamedTuple):
    """Each is 0 where it is not given."""

    side: int = 0  # 1 to 3: the patient's right, left, or both
    zone: int = 0  # upper, middle or lower
    size: int = 0  # small, moderate or large

    def lessened(self) -> list["Details"]:
        """These and all that say less, the most telling first."""
        side, zone, size = (dict.fromkeys([code, 0]) for code in self)
        return [Details(one, two, three) for one in side for two in zone for three in size]


class Phrase(NamedTuple):
    """A sentence that states one finding, or denies some. One that does neither is for when nothing can be said."""

    text: str  # its tokens and a full stop, joined by spaces
    topics: tuple[str, ...] = ()  # a draft speaks of each once
    states: str = ""
    hedged: bool = False
    details: Details = Details()
    denies: tuple[str, ...] = ()
    otherwise: bool = False  # it needs one of `denies` to be stated, and denies only the rest

    @classmethod
    def from_json(cls, fields: list) -> "Phrase":
        text, topics, states, hedged, details, denies, otherwise = fields
        return cls(text, tuple(topics), states, hedged, Details(*details), tuple(denies), otherwise)
