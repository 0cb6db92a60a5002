"""Decoding video, with PyAV."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import av.filter
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from openvocab.media.frames import USUAL_RATE, Frame
from openvocab.media.images import MAX_PIXELS, UnreadableImage

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would show a text file as a terminal does
_FORMATS_WITH_DURATION = {"mov", "matroska", "avi", "flv"}  # for the others it is an estimate
_SECONDS_OF_SLACK = 0.25


class DecodedFrame(NamedTuple):
    """A `Frame` before its conversion to upright BGR, which a frame that is skipped does not need."""

    pixels: av.VideoFrame
    time: float
    duration: float
    number: int


def video_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Choose the stream to decode. Raises UnreadableImage, which names `name`, if there is none."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams or container.format.name in _TEXT_FORMATS:
        raise UnreadableImage(f"{name} holds no video. Leave it out.")
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream not in streams:
        stream = streams[0]
    if stream.codec_context is None:
        raise UnreadableImage(f"FFmpeg has no decoder for the video in {name}. Convert it to H.264.")
    return stream


@contextmanager
def _open_file(path: Path, name: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """FFmpeg gets the open file and no protocol, so a playlist can't send it to an address or to another file."""
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            yield container, video_stream(container, name)
    except (av.FFmpegError, OSError) as error:
        raise UnreadableImage(
            f"{name} is no readable video ({error.strerror}). If it is a playlist, name the files that it lists."
        ) from error


def holds_video(path: Path) -> bool:
    """Tell from a file's content whether it is a video."""
    try:
        with _open_file(path, str(path)) as (container, _):
            return not container.format.name.endswith(("_pipe", "image2"))  # FFmpeg's readers of still images
    except UnreadableImage:
        return False


class FrameReader(ABC):
    """Iterates over a video's frames that decode. If any was lost or damaged, it then raises UnreadableImage.

    name: what messages call it.
    every: gives frames 0, N, 2N and so on, each of which lasts until the next.
    length: the number of frames that it declares, once reading has begun; 0 if it is unknown.
    """

    live = False

    def __init__(self, name: str, every: int = 1) -> None:
        self.name, self.length, self._every = name, 0, every

    def __iter__(self) -> Iterator[Frame]:
        self._count, self._faults, self._seconds_missing = 0, 0, 0.0
        self._read_error: av.FFmpegError | None = None
        converter, matrix = _BgrConverter(), None
        for pixels, time, duration, number in self._select(self._decoded_frames()):
            if number == 0:
                matrix = _display_matrix(pixels)
            yield Frame(_upright(converter(pixels), matrix), time, duration, number)
        self._check_whole()

    @abstractmethod
    def _open(self) -> AbstractContextManager[tuple[InputContainer, av.VideoStream]]: ...

    def _demux(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
        return container.demux()  # all streams, since the sound may be what lasts longest

    def _select(self, frames: Generator[DecodedFrame, None, None]) -> Iterator[DecodedFrame]:
        for frame in frames:
            duration = frame.duration
            for skipped in islice(frames, self._every - 1):
                duration = skipped.time + skipped.duration - frame.time
            yield frame._replace(duration=duration)

    def _decoded_frames(self) -> Generator[DecodedFrame, None, None]:
        with self._open() as (container, stream):
            stream.thread_type = "AUTO"
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
            self.length = stream.frames or round((container.duration or 0) / av.time_base * rate)
            clock = _Clock(float(stream.time_base or 0), 1 / rate, container.format.name)
            for pixels in self._decode(container, stream):
                self._count += 1
                yield DecodedFrame(pixels, *clock.place(pixels), self._count - 1)

    def _check_whole(self) -> None:
        if not self._count:
            raise UnreadableImage(f"{self.name} is no readable video: none of its frames decodes.")
        if self._faults or self._seconds_missing:
            raise UnreadableImage(f"{self.name} is damaged: {self._describe_loss()}. Copy or export it again.")

    def _describe_loss(self) -> str:
        expected = f" of {self.length:,}" if self._count < self.length else ""
        parts = [f"{self._count:,}{expected} frames were read"]
        if self._faults:
            parts.append(f"decoding met errors ({self._faults:,})")
        if self._seconds_missing:
            parts.append(f"the last {self._seconds_missing:.1f} s are missing")
        return ", and ".join(parts)

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        for packet in self._packets(container, stream):
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                self._faults += 1
                continue
            self._faults += sum(frame.is_corrupt for frame in frames)
            yield from frames

    def _packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet | None]:
        """Yield the stream's packets, and then None to drain the decoder. Notes packets that are missing."""
        end, count = 0.0, 0
        try:
            for packet in self._demux(container, stream):
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None and packet.time_base:
                    end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
                if packet.size and packet.stream.index == stream.index:
                    self._faults += packet.is_corrupt
                    count += 1
                    yield packet
        except av.FFmpegError as error:
            self._faults, self._read_error = self._faults + 1, error
        except IndexError:  # PyAV's last step fails if a stream began midway, as they may in MPEG-TS
            pass
        yield None
        if container.format.name.split(",")[0] in _FORMATS_WITH_DURATION and count != stream.frames:
            self._faults += max(0, sum(entry.size > 0 for entry in stream.index_entries) - count)
            missing = (container.duration or 0) / av.time_base - end
            if missing > max(_SECONDS_OF_SLACK, 2 * end / max(count, 1)):
                self._seconds_missing = missing


class VideoReader(FrameReader):
    """Reads a video file. `every` and `name`, which is the path by default, are as for `FrameReader`."""

    def __init__(self, path: Path, every: int = 1, name: str | None = None) -> None:
        super().__init__(name or str(path), every)
        self._path = path

    def _open(self) -> AbstractContextManager[tuple[InputContainer, av.VideoStream]]:
        return _open_file(self._path, self.name)


class _BgrConverter:
    """Converts frames to BGR arrays. A filter reuses freed buffers, which `VideoFrame.reformat` would allocate anew."""

    def __init__(self) -> None:
        self._graph = av.filter.Graph()
        self._layout: tuple[int, int, str] | None = None

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        if (layout := (frame.width, frame.height, frame.format.name)) != self._layout:
            graph = av.filter.Graph()
            graph.threads = 1
            source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
            graph.link_nodes(source, graph.add("format", "bgr24"), graph.add("buffersink")).configure()
            self._graph, self._layout = graph, layout
        self._graph.vpush(frame)
        return self._graph.vpull().to_ndarray()


class _Clock:
    """Places frames in time, also where their timestamps are missing or start again.

    tick: the seconds in a unit of the timestamps.
    usual_duration: the seconds of a frame that states none.
    container: FFmpeg's name for the file's format.
    """

    def __init__(self, tick: float, usual_duration: float, container: str) -> None:
        self._tick, self._usual_duration = tick, usual_duration
        self._has_pts = container != "avi"
        self._stamp: int | None = None
        self._time = self._duration = 0.0

    def place(self, frame: av.VideoFrame) -> tuple[float, float]:
        """Give the next frame's time and duration."""
        stamp = frame.pts if self._has_pts else frame.dts
        if stamp is not None and self._stamp is not None and stamp > self._stamp:
            self._time += (stamp - self._stamp) * self._tick
        else:
            self._time += self._duration
        self._stamp, self._duration = stamp, frame.duration * self._tick or self._usual_duration
        return self._time, self._duration


def _display_matrix(frame: av.VideoFrame) -> np.ndarray | None:
    """Give the (2, 2) matrix that takes a stored (x, y) row to where a player shows it, if there is one."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    return None if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _upright(image: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    if matrix is not None:
        if abs(matrix[0, 1]) > abs(matrix[0, 0]):
            image, matrix = cv2.transpose(image), matrix[::-1]
        if matrix[0, 0] < 0:
            image = cv2.flip(image, 1)
        if matrix[1, 1] < 0:
            image = cv2.flip(image, 0)
    return np.ascontiguousarray(image)
