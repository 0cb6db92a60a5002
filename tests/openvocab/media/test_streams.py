import json
import threading
import traceback
from pathlib import Path

import av
import cv2
import pytest

from openvocab import Detector
from openvocab.apis import prediction
from openvocab.errors import UserError
from openvocab.media import streams
from openvocab.media.images import UnreadableImage
from openvocab.media.sources import find_sources
from tests.video_servers import (
    LOGIN,
    RATE,
    circular_rtsp_server,
    encode_video,
    file_server,
    http_server,
    in_real_time,
    number_in,
    numbered_image,
    rtsp_server,
)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def source_at(address):
    (source,) = find_sources([address])
    return source


def numbers(frames):
    return [number_in(frame.image) for frame in frames]


def mjpeg_parts(count):
    for number in range(count):
        jpeg = cv2.imencode(".jpg", numbered_image(number))[1].tobytes()
        yield b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)


MJPEG = {"Content-Type": "multipart/x-mixed-replace; boundary=frame"}


@pytest.mark.parametrize(
    ("format", "states_length", "count"),
    [("mp4", True, 60), ("mpegts", True, 60), ("matroska", False, 60), ("mpegts", False, 60), ("mpegts", False, 600)],
)
def test_a_recording_over_http_loses_no_frame(format, states_length, count):
    content = encode_video(count, format, noise=50 * (format == "mp4"))  # more than FFmpeg's buffer holds
    with file_server(content) if states_length else http_server(lambda: [content]) as server:
        source = source_at(f"http://{server.host}/video")
        assert numbers(source.timed_frames()) == [number % 256 for number in range(count)]
    assert not source.live


@pytest.mark.parametrize("kind", ["rtsp", "mjpeg"])
def test_a_slow_reader_of_a_live_stream_gets_the_newest_frame(kind):
    with rtsp_server(91) if kind == "rtsp" else http_server(lambda: mjpeg_parts(91), MJPEG) as server:
        source = source_at(f"{'rtsp' if kind == 'rtsp' else 'http'}://{LOGIN}@{server.host}/live")
        before = set(threading.enumerate())
        frames = source.timed_frames(every=4)
        first = next(frames)
        for thread in set(threading.enumerate()) - before:  # busy until the whole stream has come
            if thread.name == "live source":
                thread.join()
        (last,) = frames
    assert source.live
    assert [first.number, last.number] == numbers([first, last]) == [0, 88]
    if kind == "rtsp":
        assert last.time == pytest.approx(88 / RATE, abs=0.05)


def test_a_stream_of_unstated_length_is_live_if_it_comes_in_real_time(monkeypatch):
    monkeypatch.setattr(streams, "_SECONDS_TO_SEND_IT", 0.1)
    content = encode_video(400, "mpegts")
    backlog = len(content) * 2 // 5  # enough for FFmpeg's first look

    def chunks():
        yield content[:backlog]
        yield from in_real_time(content[at : at + 500] for at in range(backlog, len(content), 500))

    with http_server(chunks) as server:
        source = source_at(f"http://{server.host}/live.ts")
        next(source.timed_frames())
    assert source.live


@pytest.mark.parametrize("kind", ["silent", "recording", "mjpeg", "rtsp"])
def test_a_stalled_source_times_out_after_its_frames(kind, monkeypatch):
    monkeypatch.setattr(streams, "TIMEOUT_SECONDS", 0.3)
    released, content = threading.Event(), encode_video(60, "matroska", noise=50)

    def stalling(chunks):
        yield from chunks
        released.wait(30)

    serving = {
        "silent": lambda: http_server(lambda: stalling([])),
        "recording": lambda: http_server(lambda: stalling([content[:-9000]]), {"Content-Length": len(content)}),
        "mjpeg": lambda: http_server(lambda: stalling(mjpeg_parts(9)), MJPEG),
        "rtsp": lambda: rtsp_server(60, stalling),
    }
    read = []
    with serving[kind]() as server, pytest.raises(UnreadableImage, match=r"sent nothing for 0\.3 s"):
        read.extend(source_at(f"{'rtsp' if kind == 'rtsp' else 'http'}://{LOGIN}@{server.host}/a").frames())
    released.set()
    assert bool(read) == (kind != "silent")


def test_a_download_that_breaks_off_is_named():
    content = encode_video(60, "mpegts", noise=50)
    serving = http_server(lambda: [content[: 188 * 400]], {"Content-Length": len(content)})
    with serving as server, pytest.raises(UnreadableImage, match=r"a\.ts broke off, after \d+ frames"):
        list(source_at(f"http://{server.host}/a.ts").frames())


@pytest.mark.parametrize("kind", ["redirect", "hls", "concat"])
def test_no_other_address_is_opened(kind):
    with file_server(encode_video(9, "mpegts")) as other:
        target = f"http://{other.host}/a.ts"
        serving = {
            "redirect": lambda: http_server(list, {"Location": target}, 302),
            "hls": lambda: file_server(
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode()
            ),
            "concat": lambda: file_server(b"ffconcat version 1.0\nfile a.ts\n"),
        }
        advice = "final address" if kind == "redirect" else "playlists"
        with serving[kind]() as server, pytest.raises(UnreadableImage, match=advice):
            list(source_at(f"http://{server.host}/list.m3u8").frames())
    assert (server.requests, other.requests) == (["/list.m3u8"], [])


def test_a_circle_of_rtsp_redirects_ends(monkeypatch):
    monkeypatch.setattr(streams, "_SECONDS_TO_OPEN_RTSP", 0.2)
    with circular_rtsp_server() as server, pytest.raises(UnreadableImage, match=r"sent nothing|Invalid data"):
        list(source_at(f"rtsp://{server.host}/a").frames())  # stopped within a reply, FFmpeg calls that invalid
    assert 1 < len(server.requests) < 20_000


@pytest.fixture
def ffmpeg_log(caplog):
    caplog.set_level(1, "libav")
    av.logging.set_level(av.logging.TRACE)
    yield caplog
    av.logging.set_level(None)


@pytest.mark.parametrize("name", ["clip.mkv", "photo.png", "rtsp"])
def test_secrets_reach_the_server_and_nothing_else(name, stored, tmp_path, cli, ffmpeg_log):
    content = encode_video(3, "matroska") if name == "clip.mkv" else cv2.imencode(".png", numbered_image(1))[1].data
    with rtsp_server(30) if name == "rtsp" else file_server(content, login=True) as server:
        shown = f"{'rtsp' if name == 'rtsp' else 'http'}://{server.host}/{name}"
        address = shown.replace("//", f"//{LOGIN}@") + "?token=hunter3"
        wrong = address.replace("hunter2", "hunter4")
        options = ["--save-dir", tmp_path, "--save-crops", "--score-thr", 0, "--max-detections", 1]
        status, output, errors = cli("predict", stored / "export.onnx", address, wrong, *options)
        with pytest.raises(UserError, match="Check the user and the password") as refusal:
            list(source_at(wrong).frames())
    assert status == 1
    assert any("token=hunter3" in request for request in server.requests)
    assert {json.loads(line)["source"] for line in output.splitlines()} == {shown}
    assert (tmp_path / {"clip.mkv": "clip.mp4", "rtsp": "rtsp.mp4"}.get(name, name)).exists()
    texts = [output, errors, ffmpeg_log.text, repr(source_at(address)), *traceback.format_exception(refusal.value)]
    assert "hunter" not in " ".join([*texts, *map(str, tmp_path.rglob("*"))])


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("RTSP://admin:hun@ter@[::1]:554/live#hunter", "rtsp://[::1]:554/live"),
        ("rtsp://127.0.0.1/cam/user=admin&password=hunter/1.sdp", "rtsp://127.0.0.1/cam/"),
        ("https://hunter@127.0.0.1/a.mp4;session=hunter", "https://127.0.0.1/a.mp4"),
    ],
)
def test_an_address_is_named_without_secrets(address, name):
    assert [source.name for source in find_sources([address, address])] == [name, f"{name}#2"]


@pytest.mark.parametrize(
    "start",
    [
        *("rtsp://a:hunter/2", "rtsp://a:1/hunter", "http://a:1#hunter", "rtsp:/a:hunter", "ftp://a:hunter"),
        *("admin:hunter", "admin:hunter?"),
    ],
)
def test_a_wrong_address_is_refused_and_not_repeated(start):
    with pytest.raises(UserError, match="address") as refusal:
        find_sources([f"{start}@127.0.0.1/live"])
    assert "hunter" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "arguments",
    [
        ["MODEL", "a.png", "--track", "ADDRESS"],
        ["MODEL", "a.png", "--prompts", "dog", "ADDRESS"],
        ["MODEL", "--tile", "ADDRESS"],
        ["ADDRESS", "a.png"],
    ],
)
def test_a_misplaced_address_is_not_repeated(arguments, cli, capfd):
    with pytest.raises(SystemExit, match="2"):
        cli("predict", *(each.replace("ADDRESS", f"rtsp://{LOGIN}@127.0.0.1/a") for each in arguments))
    errors = capfd.readouterr().err
    assert "before the options" in errors
    assert "hunter" not in errors


def test_an_address_in_place_of_an_image_is_neither_opened_nor_repeated(stored):
    detector = Detector(stored / "export.onnx")
    with file_server(b"") as server:
        address = f"http://{LOGIN}@{server.host}/a.jpg"
        for image in (address, [address], Path(address), "clip.MP4"):
            with pytest.raises(UserError, match=r"Detector\.stream") as refusal:
                detector(image)
            assert "hunter" not in str(refusal.value)
    assert not server.requests


@pytest.mark.parametrize("kind", ["live", "recording", "file"])
def test_ctrl_c_keeps_what_was_written_and_a_part_replaces_no_whole(kind, stored, tmp_path, cli, monkeypatch):
    def interrupted(predictor, frames, detect=prediction.detect_frames):
        for result in detect(predictor, frames):
            if len(passed) == 4:
                raise KeyboardInterrupt
            passed.append(result.frame.number)
            yield result

    passed = []
    monkeypatch.setattr(prediction, "detect_frames", interrupted)
    camera = http_server(lambda: in_real_time(mjpeg_parts(9999)), MJPEG)
    (tmp_path / "a.mkv").write_bytes(content := encode_video(20, "matroska"))
    (out := tmp_path / "a.jsonl").write_text(earlier := '{"source":"a","frame":0,"width":1}')
    with camera if kind == "live" else file_server(content) as server:
        source = tmp_path / "a.mkv" if kind == "file" else f"http://{server.host}/a"
        status, _, errors = cli("predict", stored / "export.onnx", source, "--out", out, "--save-dir", tmp_path)
    if kind == "live":
        assert status == 0
    else:
        assert (status, out.read_text()) == (130, earlier)
        out = tmp_path / "a.interrupted.jsonl"
        assert str(out) in errors
    assert [json.loads(line)["frame"] for line in out.read_text().splitlines()] == passed
    assert cv2.VideoCapture(str(tmp_path / "a.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 4


def test_a_live_frame_waits_for_no_batch_and_leaving_the_loop_ends_the_reading(stored, monkeypatch):
    detector, prepared = Detector(stored / "export.onnx"), []
    prepare = detector.predictor.prepare
    monkeypatch.setattr(detector.predictor, "prepare", lambda image: prepared.append(image) or prepare(image))
    detector.predictor.backend.batch_size = 8  # as on a GPU
    before = set(threading.enumerate())
    with http_server(lambda: in_real_time(mjpeg_parts(9999)), MJPEG) as server:
        stream = detector.stream(f"http://{server.host}/live")
        for count in (1, 2, 3):
            next(stream)
            assert len(prepared) == count
        (reader,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "live source")
        stream.close()
        reader.join(10)
        assert not reader.is_alive()
