"""Preference-steered chest X-ray report drafting. The output is a draft for a radiologist, never a diagnosis.

docs/api.md lists the public names, which later releases keep. All else in this package is internal.
"""

from typing import TYPE_CHECKING, Any

from rrg.core.errors import UserError

if TYPE_CHECKING:
    from rrg.runtime.reporter import Report, Reporter

__version__ = "4.0.0"
__all__ = ["Report", "Reporter", "UserError"]


def __getattr__(name: str) -> Any:
    """Import onnxruntime on first use: training does without it."""
    if name in __all__:
        from rrg.runtime import reporter

        return getattr(reporter, name)
    raise AttributeError(f"module 'rrg' has no attribute {name!r}")
