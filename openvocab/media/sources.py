"""What `predict` reads: images, folders, globs, videos, addresses and cameras."""

import glob
import logging
import math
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
from openvocab.media.addresses import Address, is_address, parse_address, refuse_login
from openvocab.media.frames import USUAL_RATE, Frame
from openvocab.media.images import IMAGE_SUFFIXES, UnreadableImage, count_pages, decode_image, read_image
from openvocab.outputs import portable_name

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = set(
    ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mj2 .mkv .webm .avi .divx .wmv .asf .flv .ogv .rm .rmvb .mxf .dv .nut .wtv "
    ".mpg .mpeg .m1v .m2v .vob .ts .mts .m2ts .m2t .dav .y4m .ivf .h264 .264 .h265 .265 .hevc .mjpg .mjpeg".split()
)


@dataclass
class Source:
    """An image or a video, in a file or at an address, or a camera.

    name: the file's path, the camera's number, or the address without its secrets.
    length: the number of frames that it will give, once it is being read; 0 if it is unknown.
    live: whether its frames come at their own pace and may never end, once it is being read.
    """

    name: str
    camera: bool = False
    address: Address | None = None
    length: int = 1
    live: bool = False

    @property
    def is_file(self) -> bool:
        """Whether it is neither a camera nor an address."""
        return not (self.camera or self.address)

    @cached_property
    def file_name(self) -> Path:
        """A name without folders, after which its results are named."""
        if self.address:
            return Path(portable_name(self.address.file_name))
        return Path(f"camera{self.name}" if self.camera else Path(self.name).name)

    @cached_property
    def is_video(self) -> bool:
        """Whether it is anything but an image. Where a file's suffix does not tell, the content does."""
        suffix = self.file_name.suffix.lower()
        if self.address:
            return self.address.is_rtsp or suffix not in IMAGE_SUFFIXES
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

    def timed_frames(self, every: int = 1) -> Iterator[Frame]:
        """Decode frames as `frames` does, with their times and numbers.

        every: gives only the frames whose numbers are multiples of it.
        """
        if self.camera:
            return self._camera_frames(every)
        return self._video_frames(every) if self.is_video else self._image_frames()

    def _image_frames(self) -> Iterator[Frame]:
        if self.address:
            from openvocab.media.streams import download_image

            yield Frame(decode_image(download_image(self.address), self.name))
            return
        image = read_image(self.name)
        if (pages := count_pages(self.name)) > 1:
            logger.warning("Left out of %s: %d of its %d pages or frames. One is read.", self.name, pages - 1, pages)
        yield Frame(image)

    def _video_frames(self, every: int) -> Iterator[Frame]:
        from openvocab.media.streams import StreamReader
        from openvocab.media.video import VideoReader

        reader = StreamReader(self.address, every) if self.address else VideoReader(Path(self.name), every)
        for frame in reader:
            self.length, self.live = math.ceil(reader.length / every), reader.live
            yield frame

    def _camera_frames(self, every: int) -> Iterator[Frame]:
        """Frames are timed by the clock, since a camera drops those that the network has no time for."""
        capture = cv2.VideoCapture(int(self.name))
        try:
            success, image = capture.read()
            if not success:
                raise UnreadableImage(f"Camera {self.name} gives no image.")
            self.length, self.live = 0, True
            start, rate, number = time.monotonic(), capture.get(cv2.CAP_PROP_FPS), 0
            while success:
                if number % every == 0:
                    yield Frame(image, time.monotonic() - start, every / (rate if rate > 0 else USUAL_RATE), number)
                success, image = capture.read()
                number += 1
        finally:
            capture.release()


def find_sources(arguments: Sequence[str], excluded: Path | None = None) -> list[Source]:
    """Expand the SOURCE arguments of `predict`, and log a count of what a folder or a pattern leaves out.

    arguments: files, folders, patterns, addresses and cameras' numbers.
    excluded: a folder of results, which is not searched unless it is named itself.
    """
    sources = [source for argument in arguments for source in _expand(argument, excluded and excluded.resolve())]
    namesakes = Counter[str]()
    for source in sources:
        if source.address:  # two channels of a recorder may differ only in their parameters
            namesakes[source.name] += 1
            if namesakes[source.name] > 1:
                source.name += f"#{namesakes[source.name]}"
    return sources


def _expand(argument: str, excluded: Path | None) -> list[Source]:
    if is_address(argument):
        address = parse_address(argument)
        return [Source(address.name, address=address)]
    path, left_out = Path(argument), Counter[str]()
    if path.is_file():
        return [Source(argument)]
    if path.is_dir():
        matches = list(_walk(path, left_out))
    elif argument.isdecimal() and len(argument) < 3:
        return [Source(argument, camera=True)]
    elif glob.has_magic(argument):
        matches = [Path(each) for each in glob.glob(argument, recursive=True)]  # noqa: PTH207
        if not matches:
            refuse_login(argument)  # an address's ? makes it look like a pattern
        if "**" in argument:  # the folders' files are among the matches
            matches = [each for each in matches if not each.is_dir()]
    else:
        refuse_login(argument)
        raise UserError(
            f"{argument} does not exist. Give an image, a video, a folder, a pattern, an address or a camera's number."
        )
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
