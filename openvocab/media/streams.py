"""Reading videos, live streams and images from HTTP and RTSP addresses, with PyAV."""

import errno
import logging
import os
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import av
import av.logging
import certifi
from av.container import InputContainer

from openvocab.media.addresses import Address
from openvocab.media.frames import Frame
from openvocab.media.images import UnreadableImage
from openvocab.media.live import keep_newest
from openvocab.media.video import DecodedFrame, FrameReader, VideoReader, video_stream

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10.0
_SECONDS_TO_OPEN_RTSP = 30.0  # FFmpeg would follow a circle of redirects for ever, and not let Ctrl-C through
_STALLED = (av.error.TimeoutError, av.error.ExitError)  # FFmpeg's timeout, and PyAV's
_MAX_IMAGE_BYTES = 1 << 28
# The formats that hold their own frames. A playlist (HLS, DASH, SDP) would make FFmpeg open further addresses.
_HTTP_FORMATS = "mov,matroska,avi,flv,live_flv,asf,ogg,mxf,nut,ivf,yuv4mpegpipe,dhav,mpegts,mpeg,mpegvideo,m4v"
_HTTP_FORMATS += ",h264,hevc,mpjpeg,mjpeg,jpeg_pipe,png_pipe"
_FORMATS_WITHOUT_TIMES = {"mpjpeg", "mjpeg", "jpeg_pipe", "png_pipe", "h264", "hevc"}
# A live source can't send this much video in this time, even with its backlog since the last key frame.
_SECONDS_OF_RECORDING, _SECONDS_TO_SEND_IT = 20.0, 1.0


@contextmanager
def _connect(address: Address, format: str | None = None) -> Iterator[InputContainer]:
    """Open that address, and no other unless RTSP redirects. FFmpeg's errors in the block become UnreadableImage.

    format: FFmpeg's name for it, if it is not to be told from the content.
    """
    options = {
        "timeout": str(round(TIMEOUT_SECONDS * 1e6)),
        "tls_verify": "1",
        "ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where(),
    }
    if address.is_rtsp:
        options |= {"rtsp_transport": "tcp", "allowed_media_types": "video"}  # UDP loses packets, and smears frames
    else:
        options |= {
            "protocol_whitelist": "http,https,httpproxy,tcp,tls",
            "format_whitelist": format or _HTTP_FORMATS,
            "max_redirects": "0",
            "reconnect": "1",  # a server may drop a file's connection while the network is slow to take its frames
            "reconnect_max_retries": "1",
            "raw_packet_size": str(1 << 16),
        }
    # To open it, and for each packet, since a server may go on sending anything but video.
    timeout = (_SECONDS_TO_OPEN_RTSP if address.is_rtsp else None, TIMEOUT_SECONDS)
    try:
        with _without_log():
            container = av.open(address.url, "r", format, None, options, metadata_errors="ignore", timeout=timeout)
        try:
            yield container
        finally:
            with _without_log():
                container.close()
    except av.FFmpegError as error:
        raise _explain(address, error) from None


def _without_log() -> av.logging.Capture:
    """Drop this thread's lines of FFmpeg's log, which a program may have turned on. They show each request whole."""
    return av.logging.Capture()


def _demux(container: InputContainer) -> Iterator[av.Packet]:
    """Yield all packets, up to the stated size or else until the server closes the connection."""
    packets, states_size = container.demux(), bool(container.size)
    while True:
        try:
            with _without_log():
                packet = next(packets, None)
        except av.FFmpegError as error:
            if states_size or error.errno != errno.EIO:
                raise
            return
        if packet is None:
            return
        yield packet


def _explain(address: Address, error: av.FFmpegError) -> UnreadableImage:
    """Word an error, whose own text has the password."""
    if isinstance(error, _STALLED):
        return UnreadableImage(f"{address} sent nothing for {TIMEOUT_SECONDS:g} s. Check the server and the network.")
    if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
        advice = "Check the user and the password, which go before the host as USER:PASSWORD@."
    elif isinstance(error, av.error.InvalidDataError | av.error.ArgumentError):
        advice = "Give the address of the video itself. Web pages and playlists, such as HLS, are not read."
    elif error.errno == errno.EIO:
        advice = "Check the host's name and its certificate. If the server redirects, give the final address."
    else:
        advice = "Check the address and the server."
    return UnreadableImage(f"{address} can't be read ({error.strerror}). {advice}")


def _download(address: Address) -> Iterator[bytes]:
    with _connect(address, "data") as container:
        yield from map(bytes, _demux(container))


def download_image(address: Address) -> bytes:
    """Give the content of an image file at an HTTP address. Raises UnreadableImage."""
    content = bytearray()
    for chunk in _download(address):
        content += chunk
        if len(content) > _MAX_IMAGE_BYTES:
            raise UnreadableImage(f"{address} has over {_MAX_IMAGE_BYTES >> 20} MB. Download it first.")
    return bytes(content)


class StreamReader(FrameReader):
    """Iterates over the frames at an address: all of a recording, and the newest of a live stream.

    every: as for `FrameReader`.
    live: whether it is a live stream, once there is a first frame.
    """

    def __init__(self, address: Address, every: int = 1) -> None:
        super().__init__(address.name, every)
        self._address = address
        self._may_need_seeking = self._timed_by_arrival = False

    def __iter__(self) -> Iterator[Frame]:
        try:
            yield from super().__iter__()
        except UnreadableImage:
            if self._count or not self._may_need_seeking:
                raise
            # An MP4 file's index may follow its frames, and a simple server can't go back to them.
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "video.mp4")
                with path.open("wb") as file:
                    file.writelines(_download(self._address))
                yield from VideoReader(path, self._every, name=self.name)

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with _connect(self._address) as container:
            stream = video_stream(container, self.name)
            self._may_need_seeking = "mp4" in container.format.name and stream.frames > 0
            yield container, stream

    def _demux(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
        packets, name = _demux(container), container.format.name
        if self._address.is_rtsp:
            self.live = not container.duration
        elif name != "mpjpeg" and container.size:
            self.live = False
        elif name in _FORMATS_WITHOUT_TIMES:
            self.live = self._timed_by_arrival = True
        elif not (stream.frames if "mp4" in name else container.duration):  # an MP4 fragment has a duration too
            head: list[av.Packet] = []
            try:
                self.live = _arrives_in_real_time(packets, head)
            except av.FFmpegError:
                yield from head  # what came before the fault is not lost
                raise
            yield from head
        yield from packets

    def _select(self, frames: Generator[DecodedFrame, None, None]) -> Iterator[DecodedFrame]:
        if (first := next(frames, None)) is None:
            return iter(())
        if not self.live:
            return super()._select(each for each in chain([first], frames))
        logger.info("%s is live: frames that there is no time for are dropped. Ctrl-C ends it.", self._address)
        self.length = 0
        return keep_newest(first._replace(duration=first.duration * self._every), self._every_nth_at_once(frames))

    def _every_nth_at_once(self, frames: Generator[DecodedFrame, None, None]) -> Generator[DecodedFrame, None, None]:
        start = time.monotonic()
        for frame in frames:
            if frame.number % self._every == 0:
                seconds = time.monotonic() - start if self._timed_by_arrival else frame.time
                yield frame._replace(time=seconds, duration=frame.duration * self._every)

    def _check_whole(self) -> None:
        if self._read_error and not isinstance(self._read_error, av.error.InvalidDataError):
            stalled = isinstance(self._read_error, _STALLED)
            cause = f"sent nothing for {TIMEOUT_SECONDS:g} s" if stalled else "broke off"
            raise UnreadableImage(f"{self._address} {cause}, after {self._count:,} frames. Check the server.")
        if not (self.live and self._count):  # a live stream is joined midway, so some frames never decode
            super()._check_whole()


def _arrives_in_real_time(packets: Iterator[av.Packet], head: list[av.Packet]) -> bool:
    """Tell a live stream from a recording of unstated length, by the pace of its first packets.

    head: gets the packets that were read for this.
    """
    started, first = time.monotonic(), None
    for packet in packets:
        head.append(packet)
        if packet.dts is not None and packet.time_base:
            seconds = float(packet.dts * packet.time_base)
            first = seconds if first is None else first
            if seconds - first > _SECONDS_OF_RECORDING:
                return False
        if time.monotonic() - started > _SECONDS_TO_SEND_IT:
            return True
    return False
