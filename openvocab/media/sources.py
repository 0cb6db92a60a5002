"""What `predict` reads: images, folders, globs, videos and cameras."""

import glob
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from openvocab.errors import UserError, some_of
from openvocab.media.frames import USUAL_RATE, Frame
from openvocab.media.images import IMAGE_SUFFIXES, UnreadableImage, count_pages, read_image

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = set(
    ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mj2 .mkv .webm .avi .divx .wmv .asf .flv .ogv .rm .rmvb .mxf .dv .nut .wtv "
    ".mpg .mpeg .m1v .m2v .vob .ts .mts .m2ts .m2t .dav .y4m .ivf .h264 .264 .h265 .265 .hevc .mjpg .mjpeg".split()
)


@dataclass
class Source:
    """An image, a video or a camera.

    name: the file's path, or the camera's number.
    length: the number of frames, once it is being read; 0 if it is unknown.
    """

    name: str
    camera: bool = False
    length: int = 1

    @cached_property
    def is_video(self) -> bool:
        """Whether it is a video file or a camera. Where the suffix does not tell, the content does."""
        suffix = Path(self.name).suffix.lower()
        if self.camera or suffix in VIDEO_SUFFIXES:
            return True
        if suffix in IMAGE_SUFFIXES:
            return False
        from openvocab.media.video import holds_video  # images need no PyAV

        return holds_video(Path(self.name))

    def frames(self) -> Iterator[np.ndarray]:
        """Decode each frame, upright and BGR. An image has one.

        Raises UnreadableImage; for a damaged video, after the last frame that decodes.
        """
        return (frame.image for frame in self.timed_frames())

    def timed_frames(self) -> Iterator[Frame]:
        """Decode each frame as `frames` does, with its time."""
        if self.camera:
            return self._camera_frames()
        return self._video_frames() if self.is_video else self._image_frames()

    def _image_frames(self) -> Iterator[Frame]:
        image = read_image(self.name)
        if (pages := count_pages(self.name)) > 1:
            logger.warning("Left out of %s: %d of its %d pages or frames. One is read.", self.name, pages - 1, pages)
        yield Frame(image)

    def _video_frames(self) -> Iterator[Frame]:
        from openvocab.media.video import VideoReader

        reader = VideoReader(Path(self.name))
        for frame in reader:
            self.length = reader.length
            yield frame

    def _camera_frames(self) -> Iterator[Frame]:
        """Frames are timed by the clock, since a camera drops those that the network has no time for."""
        capture = cv2.VideoCapture(int(self.name))
        try:
            success, image = capture.read()
            if not success:
                raise UnreadableImage(f"Camera {self.name} gives no image.")
            self.length, start, rate = 0, time.monotonic(), capture.get(cv2.CAP_PROP_FPS)
            while success:
                yield Frame(image, time.monotonic() - start, 1 / (rate if rate > 0 else USUAL_RATE))
                success, image = capture.read()
        finally:
            capture.release()


def find_sources(arguments: Sequence[str], excluded: Path | None = None) -> list[Source]:
    """Expand the SOURCE arguments of `predict`, and log a count of what a folder or a pattern leaves out.

    arguments: files, folders, patterns and cameras' numbers.
    excluded: a folder of results, which is not searched unless it is named itself.
    """
    return [source for argument in arguments for source in _expand(argument, excluded and excluded.resolve())]


def _expand(argument: str, excluded: Path | None) -> list[Source]:
    path, left_out = Path(argument), Counter[str]()
    if path.is_file():
        return [Source(argument)]
    if path.is_dir():
        matches = list(_walk(path, left_out))
    elif argument.isdecimal() and len(argument) < 3:
        return [Source(argument, camera=True)]
    elif glob.has_magic(argument):
        matches = [Path(each) for each in glob.glob(argument, recursive=True)]  # noqa: PTH207
        if "**" in argument:  # the folders' files are among the matches
            matches = [each for each in matches if not each.is_dir()]
    else:
        raise UserError(f"{argument} does not exist. Give an image, a video, a folder, a pattern or a camera's number.")
    if excluded and path.resolve().is_relative_to(excluded):
        excluded = None
    sources = []
    for match in sorted(matches):
        if reason := _reason_to_leave_out(match, excluded):
            left_out[reason] += 1
        else:
            sources.append(Source(str(match)))
    counts = some_of((f"{count:,} {reason}" for reason, count in left_out.most_common()), 12)
    note = f"Left out of {argument}: {counts}." if left_out else ""
    if not sources:
        raise UserError(f"There is no image or video in {argument}. {note}".strip())
    if note:
        logger.warning(note)
    return sources


def _reason_to_leave_out(path: Path, excluded: Path | None) -> str | None:
    """Give the words that follow a count of such files. A broken link stays, so that reading it names it."""
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return "hidden"
    if excluded and path.resolve().is_relative_to(excluded):
        return "in the folder of results"
    if not path.is_file() and path.exists():
        return "folders or special files"
    if suffix not in IMAGE_SUFFIXES and suffix not in VIDEO_SUFFIXES:
        return suffix or "without a suffix"
    return None


def _walk(root: Path, left_out: Counter[str]) -> Iterator[Path]:
    """Yield the files at any depth, through links, and count the folders that are not entered."""
    seen = set()
    walk = os.walk(root, followlinks=True, onerror=lambda _: left_out.update(["folders that can't be opened"]))
    for folder, subfolders, files in walk:
        if (real := os.path.realpath(folder)) in seen:
            left_out["folders already read under another name"] += 1
            subfolders.clear()
            continue
        seen.add(real)
        left_out.update("hidden folders" for name in subfolders if name.startswith("."))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in files)
