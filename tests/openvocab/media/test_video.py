import socket
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from openvocab.media.images import UnreadableImage
from openvocab.media.sources import find_sources


def pattern(width=96, height=64, shift=0):
    image = np.full((height, width, 3), 60, np.uint8)
    image[:16, shift : shift + 32], image[-8:, -8:] = (30, 30, 220), (255, 200, 10)
    return image


def write(path, times=range(0, 600, 100), codec="libx264", size=(96, 64), turn=None, noise=0, sound=0, **options):
    """Write a frame at each time, in milliseconds, and `sound` seconds of silence."""
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream(codec, 10, {"qmax": "2", "g": "5"} if noise else {})
        stream.width, stream.height = size
        stream.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        if path.suffix in (".mp4", ".mkv"):
            stream.codec_context.time_base = Fraction(1, 1000)
            stream.codec_context.max_b_frames = 0
        if turn:
            stream.set_display_rotation(*turn)
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for index, time in enumerate(times):
            grain = np.random.default_rng(index).integers(0, noise + 1, (*size[::-1], 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(pattern(*size, index) + grain, "bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def frames(path):
    return [frame for source in find_sources([str(path)]) for frame in source.frames()]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *[(name, "libx264", {}) for name in ("a.ts", "a.MTS", "a.flv", "a.h264", "a.avi")],
        *[(name, "libx264", {"sound": 3}) for name in ("a.mkv", "a.mp4")],
        ("a.wmv", "wmv2", {}),
        ("a.webm", "libvpx", {}),
        ("recording.001", "libx264", {"format": "matroska"}),
    ],
)
def test_any_container_is_read_and_is_not_called_damaged(tmp_path, name, codec, options):
    read = frames(write(tmp_path / name, codec=codec, **options))
    assert len(read) == 6
    assert np.abs(read[5].astype(int) - pattern(shift=5)).mean() < 5


@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (5, 2)])  # BT.709 or 601; limited or full
def test_colours_follow_the_streams_tags(tmp_path, colorspace, color_range):
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=96, height=64, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        frame = av.VideoFrame.from_ndarray(pattern(), "bgr24")
        frame = frame.reformat(format="yuv444p", dst_colorspace=colorspace, dst_color_range=color_range)
        container.mux(stream.encode(frame) + stream.encode())
    assert np.abs(frames(tmp_path / "a.mkv")[0].astype(int) - pattern()).max() <= 3


def test_the_size_may_change_midway(tmp_path):
    parts = [write(tmp_path / "part.h264", size=size).read_bytes() for size in ((96, 64), (128, 48))]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    assert [frame.shape[:2] for frame in frames(tmp_path / "a.h264")] == 6 * [(64, 96)] + 6 * [(48, 128)]


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    expected = np.rot90(pattern(), degrees // 90)
    read = frames(write(tmp_path / "a.mp4", turn=(degrees, mirrored)))[0]
    assert np.abs(read.astype(int) - (expected[:, ::-1] if mirrored else expected)).mean() < 5


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
@pytest.mark.parametrize("damage", ["hole", "cut"])
def test_damage_is_named_after_the_frames_that_decode(tmp_path, stored, cli, suffix, damage):
    options = {"options": {"movflags": "faststart"}} if suffix == "mp4" else {}
    path = write(tmp_path / f"a.{suffix}", range(0, 3000, 100), "mpeg4", noise=30, **options)
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle:] = bytes(2000) + content[middle + 2000 :] if damage == "hole" else b""
    path.write_bytes(content)
    read = []
    with pytest.raises(UnreadableImage, match=rf"a\.{suffix} is damaged"):
        for frame in find_sources([str(path)])[0].frames():
            read.append(frame)
    assert len(read) > (18 if damage == "hole" else 5)
    if (suffix, damage) == ("mp4", "hole"):
        status, output, errors = cli("predict", stored / "export.onnx", path)
        assert (status, len(output.splitlines())) == (1, len(read))
        assert "a.mp4 is damaged" in errors


def test_a_saved_video_is_whole_h264_and_lasts_as_long_as_its_source(tmp_path, stored, cli):
    times = [0, 40, 80, 1000, 1040, 2500]
    source = write(tmp_path / "a.mp4", times, size=(127, 95))
    arguments = ["predict", stored / "export.onnx", source, source, "--save-dir", tmp_path / "out", "--score-thr", 1]
    assert cli(*arguments)[0] == 0
    for name in ("a.mp4", "a-2.mp4"):
        with av.open(tmp_path / "out" / name) as saved, av.open(source) as original:
            codec = saved.streams.video[0].codec_context
            assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 128, 96)
            assert saved.duration == pytest.approx(original.duration, abs=1000)
            assert [round(1000 * frame.time) for frame in saved.decode(video=0)] == times
    first = cv2.VideoCapture(str(tmp_path / "out/a.mp4")).read()[1]
    assert np.abs(first[:95, :127].astype(int) - pattern(127, 95)).mean() < 5


def test_a_video_that_cannot_be_saved_loses_nothing_else(tmp_path, stored, cli):
    wide, usual = write(tmp_path / "wide.mkv", [0, 100], "ffv1", (20_000, 32)), write(tmp_path / "a.mp4", [0, 100])
    status, output, errors = cli("predict", stored / "export.onnx", wide, usual, "--save-dir", tmp_path / "out")
    assert (status, len(output.splitlines()), errors.count("could not be saved")) == (1, 4, 1)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.mp4"]


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_a_playlist_opens_no_other_file_and_no_address(tmp_path, name):
    write(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in ("ffconcat version 1.0\nfile other.ts\n", hls.format("other.ts"), hls.format(address)):
            (tmp_path / name).write_text(text)
            with pytest.raises(UnreadableImage):
                frames(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
