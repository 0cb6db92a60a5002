"""Encoding video files, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from openvocab.files import atomic_path
from openvocab.media.frames import Frame
from openvocab.media.images import UnwritableImage

_TICKS_PER_SECOND = 90_000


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
