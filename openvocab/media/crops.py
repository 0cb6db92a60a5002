"""Saving each detection as an image of its own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from openvocab.files import numbered
from openvocab.media.annotated import saved_image_suffix
from openvocab.media.detections import NO_TRACK, ImageDetections
from openvocab.media.frames import Frame
from openvocab.media.images import UnwritableImage, comparable_name, write_image
from openvocab.media.sources import Source
from openvocab.outputs import free_path, portable_name


class CropWriter:
    """Writes the pixels of each box into a folder for its class, under a name that nothing there has.

    names: what the detections' labels index.
    faults: an error for each crop that could not be saved. The others still are.
    """

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.faults: list[UnwritableImage] = []
        self._folder, self._class_folders = folder, _distinct_folder_names(names)

    def add(self, source: Source, frame: Frame, found: ImageDetections, stem: str) -> None:
        """Write STEM_INDEX for an image's detections, and STEM_FRAME_INDEX for a video's, with _idTRACK if known.

        stem: that of the source's annotated copy, which tells sources of one name apart.
        """
        if source.is_video:
            stem = f"{stem}_{frame.number:06}"
        for index, (box, label) in enumerate(zip(found.boxes, found.labels.tolist(), strict=True)):
            track = "" if found.tracks is None or found.tracks[index] == NO_TRACK else f"_id{found.tracks[index]}"
            path = self._folder / self._class_folders[label] / f"{stem}_{index}{track}{saved_image_suffix(source)}"
            try:
                write_image(free_path(path), _crop(frame.image, box))
            except UnwritableImage as error:
                self.faults.append(UnwritableImage(str(error)))  # its traceback would keep the image alive


def _crop(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Give all pixels that an xyxy box touches, and at least one."""
    size = np.array(image.shape[1::-1])
    left, top = start = np.clip(np.floor(box[:2]).astype(int), 0, size - 1)
    right, bottom = np.clip(np.ceil(box[2:]).astype(int), start + 1, size)
    return image[top:bottom, left:right]


def _distinct_folder_names(names: Sequence[str]) -> list[str]:
    """Name each class's folder. Of two that a file system would take for one, the second gets a number."""
    folders: dict[str, str] = {}
    for name in names:
        folder = next(each for each in numbered(portable_name(name)) if comparable_name(each) not in folders)
        folders[comparable_name(folder)] = folder
    return list(folders.values())
