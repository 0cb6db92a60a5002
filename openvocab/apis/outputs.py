"""What `predict` writes: a line of JSON for each frame, and annotated images and videos."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from openvocab.errors import UserError
from openvocab.files import atomic_path
from openvocab.media.detections import ImageDetections
from openvocab.media.images import comparable_name, write_image
from openvocab.media.sources import Source


def record(
    source: Source, frame: int, image: np.ndarray, found: ImageDetections, names: Sequence[str]
) -> dict[str, Any]:
    columns = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    detections = [
        {"label": label, "prompt": names[label], "score": round(score, 5), "box": [round(side, 2) for side in box]}
        for label, score, box in columns
    ]
    if found.masks is not None:
        for detection, mask in zip(detections, found.masks.to_coco_rle(), strict=True):
            detection["mask"] = mask
    height, width = image.shape[:2]
    return {"source": source.name, "frame": frame, "width": width, "height": height, "detections": detections}


class AnnotatedMediaWriter:
    """Writes each source's annotated copy into a folder, under a name that no input and no other result has."""

    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        inputs = (path for source in sources for path in (Path(source.name).absolute(), Path(source.name).resolve()))
        self._taken = {comparable_name(path.name) for path in inputs if path.parent.resolve() == folder.resolve()}
        self._video, self._source, self._writer = ExitStack(), Source(""), cv2.VideoWriter()

    def free_path(self, source: Source, tag: str = "") -> Path:
        path = Path(f"camera{source.name}" if source.camera else source.name)
        suffix = ".mp4" if source.is_video else path.suffix if path.suffix.lower() in (".png", ".jpeg") else ".jpg"
        names = (f"{path.stem}{tag}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
        name = next(name for name in names if comparable_name(name) not in self._taken)
        self._taken.add(comparable_name(name))
        return self.folder / name

    def add(self, source: Source, picture: np.ndarray) -> None:
        if not source.is_video:
            write_image(self.free_path(source), picture)
            return
        if source is not self._source:
            self._video.close()
            self._source = source
            self._writer = self._video.enter_context(_video_file(self.free_path(source), source.rate, picture))
        self._writer.write(picture)

    def __enter__(self) -> "AnnotatedMediaWriter":
        return self

    def __exit__(self, *error: Any) -> None:
        self._video.__exit__(*error)


@contextmanager
def _video_file(path: Path, rate: float, first: np.ndarray) -> Iterator[Any]:
    with atomic_path(path) as partial:
        writer = cv2.VideoWriter(str(partial.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), rate, first.shape[1::-1])
        try:
            yield writer
        finally:
            writer.release()
        if not cv2.VideoCapture(str(partial.absolute())).isOpened():  # the writer reports no errors
            raise UserError(f"{path} could not be written. Check that the disk has room.")
