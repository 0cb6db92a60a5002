"""Small HTTP and RTSP servers on loopback, and videos whose frames show their own numbers."""

import base64
import io
import itertools
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import av
import numpy as np

RATE = 25
LOGIN = "admin:hunter2"
_AUTHORIZATION = "Basic " + base64.b64encode(LOGIN.encode()).decode()


def numbered_image(number, noise=0):
    """Eight stripes, each of which is a bit of the number."""
    stripes = np.unpackbits(np.uint8([number % 256])).repeat(8) * np.uint8(200)
    grain = np.random.default_rng(number).integers(0, noise + 1, (48, 64, 3), np.uint8)
    return grain + stripes[None, :, None]


def number_in(image):
    return int(np.packbits(image.mean((0, 2))[4::8] > 125)[0])


def encode_video(count, format, noise=0):
    """The bytes of an H.264 video. An MP4's index is at its end."""
    with av.open(content := io.BytesIO(), "w", format) as container:
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10", "crf": "10"}
        stream = container.add_stream("libx264", RATE, options)
        stream.width, stream.height, stream.thread_count = 64, 48, 1
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_image(number, noise), "bgr24")))
        container.mux(stream.encode())
    return content.getvalue()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True


@contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def http_server(chunks, headers=None, status=200, login=False):
    """Answers every request with the bytes that `chunks()` yields. Like Python's own server, it knows no ranges."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            refused = login and self.headers["Authorization"] != _AUTHORIZATION
            self.send_response_only(401 if refused else status)
            for header in ({"WWW-Authenticate": 'Basic realm="camera"'} if refused else headers or {}).items():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in () if refused else chunks():
                    self.wfile.write(chunk)

    return _serving(Handler)


def file_server(content, **options):
    return http_server(lambda: [content], {"Content-Length": len(content)}, **options)


def in_real_time(chunks):
    """Yield the chunks, RATE a second."""
    start = time.monotonic()
    for number, chunk in enumerate(chunks):
        time.sleep(max(0, start + number / RATE - time.monotonic()))
        yield chunk


def _rtp_frames(count):
    """Each frame's RTP packets, with one NAL unit in each, framed for the RTSP connection."""
    sequence = itertools.count()
    with av.open(io.BytesIO(encode_video(count, "h264"))) as container:
        for number, packet in enumerate(each for each in container.demux() if each.size):
            units, packets = re.split(b"\0?\0\0\1", bytes(packet))[1:], []
            for unit in units:
                marker = 128 * (unit is units[-1])
                header = struct.pack(">BBHII", 128, 96 + marker, next(sequence), number * 90_000 // RATE, 1)
                packets.append(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
            yield b"".join(packets)


def rtsp_server(count, pace=iter):
    """A camera that wants LOGIN, and then sends `pace` of `count` frames' bytes."""
    frames = list(_rtp_frames(count))
    description = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                    if self.answer(request):
                        for frame in pace(frames):
                            self.wfile.write(frame)
                        return

        def answer(self, request):
            self.server.requests.append(request)
            status = "200 OK" if _AUTHORIZATION in request else '401 No\r\nWWW-Authenticate: Basic realm="camera"'
            body = description if request.startswith("DESCRIBE") else ""
            lines = [
                f"RTSP/1.0 {status}",
                re.search(r"CSeq: \d+", request)[0],
                "Session: 1",
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1",
                f"Content-Length: {len(body)}",
            ]
            self.wfile.write("\r\n".join([*lines, "", body]).encode())
            return request.startswith("PLAY")

    return _serving(Handler)


def circular_rtsp_server():
    """Redirects to itself, and gives up after 20,000 requests."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                self.server.requests.append(b"".join(itertools.takewhile(bytes.strip, self.rfile)))
                status = "302 Moved" if len(self.server.requests) < 20_000 else "404 Not Found"
                self.wfile.write(f"RTSP/1.0 {status}\r\nLocation: rtsp://{self.server.host}/a\r\n\r\n".encode())

    return _serving(Handler)
