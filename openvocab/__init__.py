"""Open-vocabulary object detection: find objects from any text prompt."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openvocab.apis.detector import Detector

__all__ = ["Detector"]


def __getattr__(name: str) -> "type[Detector]":
    # Imported on first use, so that the command line starts at once.
    if name == "Detector":
        from openvocab.apis.detector import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
