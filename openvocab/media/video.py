"""Decoding and encoding video files, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import av.filter
import cv2
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from openvocab.files import atomic_path
from openvocab.media.frames import USUAL_RATE, Frame
from openvocab.media.images import MAX_PIXELS, UnreadableImage, UnwritableImage

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would show a text file as a terminal does
_FORMATS_WITH_DURATION = {"mov", "matroska", "avi", "flv"}  # for the others it is an estimate
_SECONDS_OF_SLACK = 0.25
_TICKS_PER_SECOND = 90_000


@contextmanager
def _open_stream(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """FFmpeg gets the open file and no protocol, so a playlist can't send it to an address or to another file."""
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams or container.format.name in _TEXT_FORMATS:
                raise UnreadableImage(f"{path} holds no video. Leave it out.")
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream not in streams:
                stream = streams[0]
            if stream.codec_context is None:
                raise UnreadableImage(f"FFmpeg has no decoder for the video in {path}. Convert it to H.264.")
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise UnreadableImage(
            f"{path} is no readable video ({error.strerror}). If it is a playlist, name the files that it lists."
        ) from error


def holds_video(path: Path) -> bool:
    """Tell from a file's content whether it is a video."""
    try:
        with _open_stream(path) as (container, _):
            return not container.format.name.endswith(("_pipe", "image2"))  # FFmpeg's readers of still images
    except UnreadableImage:
        return False


class VideoReader:
    """Iterates over every frame that decodes. If any was lost or damaged, it then raises UnreadableImage.

    length: the number of frames that the file declares, once reading has begun; 0 if it is unknown.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.length = path, 0
        self._faults, self._seconds_missing = 0, 0.0

    def __iter__(self) -> Iterator[Frame]:
        count = 0
        with _open_stream(self.path) as (container, stream):
            stream.thread_type = "AUTO"
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
            self.length = stream.frames or round((container.duration or 0) / av.time_base * rate)
            clock = _Clock(float(stream.time_base or 0), 1 / rate, container.format.name)
            converter, matrix = _BgrConverter(), None
            for frame in self._decode(container, stream):
                if count == 0:
                    matrix = _display_matrix(frame)
                yield Frame(_upright(converter(frame), matrix), *clock.place(frame))
                count += 1
        if not count:
            raise UnreadableImage(f"{self.path} is no readable video: none of its frames decodes.")
        if self._faults or self._seconds_missing:
            raise UnreadableImage(f"{self.path} is damaged: {self._describe_loss(count)}. Copy or export it again.")

    def _describe_loss(self, count: int) -> str:
        expected = f" of {self.length:,}" if count < self.length else ""
        parts = [f"{count:,}{expected} frames were read"]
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
            for packet in container.demux():  # all streams, since the sound may be what lasts longest
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None and packet.time_base:
                    end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
                if packet.size and packet.stream.index == stream.index:
                    self._faults += packet.is_corrupt
                    count += 1
                    yield packet
        except av.FFmpegError:
            self._faults += 1
        except IndexError:  # PyAV's last step fails if a stream began midway, as they may in MPEG-TS
            pass
        yield None
        if container.format.name.split(",")[0] in _FORMATS_WITH_DURATION and count != stream.frames:
            self._faults += max(0, sum(entry.size > 0 for entry in stream.index_entries) - count)
            missing = (container.duration or 0) / av.time_base - end
            if missing > max(_SECONDS_OF_SLACK, 2 * end / max(count, 1)):
                self._seconds_missing = missing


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


class VideoWriter:
    """Encodes frames at their own times, as the H.264 that browsers play: 8 bits and 4:2:0, in BT.709.

    first: a frame that gives the size. 4:2:0 needs even sides, so an odd one gets its last row or column twice.
    """

    def __init__(self, container: OutputContainer, first: Frame) -> None:
        self._container, self._reformatter = container, VideoReformatter()
        rate = Fraction(1 / first.duration).limit_denominator(1001) or 1
        # Without B-frames, MP4 keeps the length of a video whose frame rate varies.
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"})
        assert isinstance(stream, av.VideoStream)
        self._stream, codec = stream, stream.codec_context
        codec.height, codec.width = _with_even_sides(first.image).shape[:2]
        codec.pix_fmt, codec.thread_type = "yuv420p", "AUTO"
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        stream.time_base = codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._durations: dict[int | None, int] = {}
        self._pts = -1

    def write(self, frame: Frame) -> None:
        """Add a frame. One of another size than the first is scaled."""
        pixels = av.VideoFrame.from_ndarray(_with_even_sides(frame.image), "bgr24")
        pixels = self._reformatter.reformat(
            pixels,
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        self._pts = max(self._pts + 1, round(frame.time * _TICKS_PER_SECOND))
        pixels.pts, pixels.time_base = self._pts, Fraction(1, _TICKS_PER_SECOND)
        self._durations[self._pts] = round(frame.duration * _TICKS_PER_SECOND)
        self._encode(pixels)

    def flush(self) -> None:
        """Write the frames that the encoder still holds."""
        self._encode(None)

    def _encode(self, pixels: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(pixels):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


def _with_even_sides(image: np.ndarray) -> np.ndarray:
    bottom, right = image.shape[0] % 2, image.shape[1] % 2
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if bottom or right else image


@contextmanager
def writing_video(path: Path, first: Frame) -> Iterator[VideoWriter]:
    """Write an MP4 file, whole or not at all. Raises UnwritableImage.

    first: a frame that gives the size. It is not written yet.
    """
    try:
        with atomic_path(path) as partial, av.open(str(partial), "w", "mp4", {"movflags": "faststart"}) as container:
            writer = VideoWriter(container, first)
            yield writer
            writer.flush()
    except (av.FFmpegError, OSError) as error:
        height, width = first.image.shape[:2]
        raise UnwritableImage(f"{path} ({width:,}x{height:,}) could not be saved: {error.strerror}.") from error
