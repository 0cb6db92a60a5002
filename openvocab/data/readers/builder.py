"""Building a table image by image, for the formats that are not lists of records."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from openvocab.data.geometry import Box
from openvocab.data.table import AnnotationTable, Columns, Faults
from openvocab.media.images import UnreadableImage, image_size


class Region(NamedTuple):
    """One object. The fields are the columns of `AnnotationTable.regions`."""

    label: int
    box: Box
    mask: str | None = None
    difficult: bool = False


class TableBuilder:
    """Collects a split's images and regions, and the `faults` that are met on the way."""

    def __init__(self) -> None:
        self.faults = Faults()
        self._images: dict[str, Any] = defaultdict(list)
        self._owners: list[int] = []
        self._regions: list[Region] = []

    def measure(self, image_file: Path, boxes: int) -> tuple[int, int] | None:
        """Read an image's width and height. If that fails, note it with its `boxes` as lost, and give None."""
        try:
            return image_size(image_file)
        except UnreadableImage as error:
            self.faults.add(str(error), lost_boxes=boxes, lost_images=1)
            return None

    def add_image(self, file: Path | str, size: tuple[int, int], regions: Sequence[Region]) -> None:
        """Add an image of this width and height, with its objects."""
        self._owners += [len(self._images["file"])] * len(regions)
        self._regions += regions
        for column, value in (("file", str(file)), ("width", size[0]), ("height", size[1])):
            self._images[column].append(value)

    def build(self, source: Path, classes: Columns) -> AnnotationTable:
        """Make the table. The arguments are those of `AnnotationTable.build`."""
        regions: dict[str, Any] = {
            name: [region[at] for region in self._regions] for at, name in enumerate(Region._fields)
        }
        regions |= {"image": self._owners, "crowd": regions["difficult"]}
        return AnnotationTable.build(source, "detection", classes, self._images, regions, self.faults)
