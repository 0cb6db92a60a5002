"""Writing annotated copies of images and videos."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType

import numpy as np

from openvocab.media.frames import Frame
from openvocab.media.images import UnwritableImage, write_image
from openvocab.media.sources import Source
from openvocab.outputs import free_path


def saved_image_suffix(source: Source) -> str:
    """Give the suffix of the images that are made from a source: JPEG's, unless it is a PNG."""
    suffix = source.file_name.suffix
    return suffix if suffix.lower() in (".png", ".jpeg") else ".jpg"


class AnnotatedMediaWriter:
    """Writes each source's annotated copy into a folder, under a name that nothing there has.

    faults: an error for each image or video that could not be saved. The others still are.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.faults: list[UnwritableImage] = []
        folder.mkdir(parents=True, exist_ok=True)
        self._video = ExitStack()
        self._video_source: Source | None = None
        self._video_path = folder
        self._write_frame: Callable[[Frame], None] | None = None

    def add(self, source: Source, frame: Frame) -> Path:
        """Write an annotated image, or a video's next frame, and give its path. A video ends when the next starts."""
        if not source.is_video:
            return self.add_image(source, frame.image)
        if source is not self._video_source:
            self._start_video(source, frame)
        if self._write_frame:
            with self._noting_faults(), self._video.pop_all() as video:  # an error removes the partial file
                self._write_frame(frame)
                self._video = video.pop_all()
        return self._video_path

    def add_image(self, source: Source, image: np.ndarray, tag: str = "") -> Path:
        """Write an image that is named after the source, with `tag` after its stem, and give its path."""
        path = self._free_path(source, tag)
        with self._noting_faults():
            write_image(path, image)
        return path

    def _start_video(self, source: Source, first: Frame) -> None:
        from openvocab.media.video_writing import writing_video  # images need no PyAV

        with self._noting_faults():
            self._video.close()
        self._video_source, self._video_path, self._write_frame = source, self._free_path(source), None
        with self._noting_faults():
            self._write_frame = self._video.enter_context(writing_video(self._video_path, first)).write
            self._video.callback(self._forget_video)

    def _forget_video(self) -> None:
        self._write_frame = None

    def _free_path(self, source: Source, tag: str = "") -> Path:
        path = source.file_name
        suffix = ".mp4" if source.is_video else saved_image_suffix(source)
        return free_path(self.folder / f"{path.stem}{tag}{suffix}")

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except UnwritableImage as error:
            self.faults.append(UnwritableImage(str(error)))  # its traceback would keep the image alive

    def __enter__(self) -> "AnnotatedMediaWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            with self._noting_faults():
                self._video.close()
        else:
            self._video.__exit__(kind, error, traceback)
