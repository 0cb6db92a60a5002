"""Writing annotated copies of images and videos."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType

import cv2
import numpy as np

from openvocab.errors import UserError
from openvocab.files import atomic_path, numbered
from openvocab.media.images import comparable_name, write_image
from openvocab.media.sources import Source


class AnnotatedMediaWriter:
    """Writes each source's annotated copy into a folder, under a name that no input and no other result has."""

    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        inputs = (path for source in sources for path in (Path(source.name).absolute(), Path(source.name).resolve()))
        self._taken = {comparable_name(path.name) for path in inputs if path.parent.resolve() == folder.resolve()}
        self._video, self._source, self._writer = ExitStack(), Source(""), cv2.VideoWriter()

    def free_path(self, source: Source, tag: str = "") -> Path:
        """Reserve a path that is named after the source, with `tag` after its stem."""
        path = Path(f"camera{source.name}" if source.camera else source.name)
        suffix = path.suffix if path.suffix.lower() in (".png", ".jpeg") else ".jpg"
        if source.is_video:
            suffix = ".mp4"
        names = (stem + suffix for stem in numbered(path.stem + tag))
        name = next(name for name in names if comparable_name(name) not in self._taken)
        self._taken.add(comparable_name(name))
        return self.folder / name

    def add(self, source: Source, image: np.ndarray) -> None:
        """Write an annotated image, or a video's next frame. A video ends when the next one starts."""
        if not source.is_video:
            write_image(self.free_path(source), image)
            return
        if source is not self._source:
            self._video.close()
            self._source = source
            self._writer = self._video.enter_context(_video_file(self.free_path(source), source.rate, image))
        self._writer.write(image)

    def __enter__(self) -> "AnnotatedMediaWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._video.__exit__(kind, error, traceback)


@contextmanager
def _video_file(path: Path, rate: float, first: np.ndarray) -> Iterator[cv2.VideoWriter]:
    with atomic_path(path) as partial:
        writer = cv2.VideoWriter(str(partial.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), rate, first.shape[1::-1])
        try:
            yield writer
        finally:
            writer.release()
        if not cv2.VideoCapture(str(partial.absolute())).isOpened():  # the writer reports no errors
            raise UserError(f"{path} could not be written. Check that the disk has room.")
