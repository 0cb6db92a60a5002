"""What `predict` reads: images, folders, globs, videos and cameras."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from openvocab.errors import UserError
from openvocab.media.images import UnreadableImage, is_image_name, read_image

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
_USUAL_RATE = 30.0


@dataclass
class Source:
    """An image, a video or a camera.

    name: the file's path, or the camera's number.
    rate, length: a video's frames a second and in all, once it is being read.
    """

    name: str
    camera: bool = False
    rate: float = _USUAL_RATE
    length: int = 1

    @property
    def is_video(self) -> bool:
        """Whether it is a video file or a camera."""
        return self.camera or Path(self.name).suffix.lower() in VIDEO_SUFFIXES

    def frames(self) -> Iterator[np.ndarray]:
        """Decode each frame, upright and BGR. An image has one. Raises UnreadableImage."""
        if not self.is_video:
            yield read_image(self.name)
            return
        # An absolute path, so that a file's name is never taken for an address.
        capture = cv2.VideoCapture(int(self.name) if self.camera else str(Path(self.name).absolute()))
        try:
            self.rate = rate if (rate := capture.get(cv2.CAP_PROP_FPS)) > 0 else _USUAL_RATE
            self.length = max(0, round(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
            for index in count():
                success, frame = capture.read()
                if not success and index == 0:
                    what = f"Camera {self.name} gives no image" if self.camera else f"{self.name} is no readable video"
                    raise UnreadableImage(f"{what}.")
                if not success:
                    return
                yield frame
        finally:
            capture.release()


def find_sources(arguments: Sequence[str], excluded: Path | None = None) -> list[Source]:
    """Expand the SOURCE arguments of `predict`.

    arguments: files, folders, patterns and cameras' numbers.
    excluded: a folder of results, which is not searched unless it is named itself.
    """
    return [source for argument in arguments for source in _expand(argument, excluded and excluded.resolve())]


def _expand(argument: str, excluded: Path | None) -> list[Source]:
    path = Path(argument)
    if path.is_file():
        return [Source(argument)]
    if path.is_dir():
        matches = [each for each in path.rglob("*") if not any(p[0] == "." for p in each.relative_to(path).parts)]
    elif argument.isdecimal() and len(argument) < 3:
        return [Source(argument, camera=True)]
    elif glob.has_magic(argument):
        matches = [Path(each) for each in glob.glob(argument, recursive=True)]  # noqa: PTH207
    else:
        raise UserError(f"{argument} does not exist. Give an image, a video, a folder, a pattern or a camera's number.")
    if excluded and not path.resolve().is_relative_to(excluded):
        matches = [each for each in matches if not each.resolve().is_relative_to(excluded)]
    files = [each for each in matches if each.is_file() and (is_image_name(each) or Source(str(each)).is_video)]
    if not files:
        raise UserError(f"There is no image or video in {argument}.")
    return [Source(str(file)) for file in sorted(files)]
