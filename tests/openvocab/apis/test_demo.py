"""The demo page in headless Chromium. The servers run in this process, so that tests can watch the model."""

import io
import os
import re
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pillow_heif
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect

from openvocab import Detector
from openvocab.apis.demo import app, search, serve, service
from openvocab.apis.demo.messages import Query, View
from openvocab.apis.demo.photo import Photo
from openvocab.apis.finetuning import examples
from openvocab.apis.opening import open_backend
from openvocab.media import labels
from openvocab.models.model_file import SavedModel
from tests.browser import open_browser
from tests.builders import random_image

IMAGE = random_image(400, 300)
THRESHOLDS = {"cat": 0.6, "dog": 0.4}
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 375, "height": 667}, "device_scale_factor": 2}


@contextmanager
def serving(model):
    """Run `serve` in a thread, without the seconds that converting the model takes."""
    started = threading.Event()
    running = SimpleNamespace()

    class Server(uvicorn.Server):
        async def startup(self, sockets):
            await super().startup(sockets)
            running.server, running.address = self, f"http://127.0.0.1:{sockets[0].getsockname()[1]}/"
            started.set()

    thread = threading.Thread(target=serve, args=(str(model), 0), daemon=True)
    with (
        mock.patch.object(uvicorn, "Server", Server),
        mock.patch.object(service, "open_backend", partial(open_backend, convert=False, precision="fp32")),
        mock.patch.object(app, "build_app", wraps=app.build_app) as build_app,
    ):
        thread.start()
        assert started.wait(120)
    (running.demo,) = build_app.call_args.args
    running.backend = running.demo.searcher.backend
    try:
        yield running
    finally:
        running.server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def tuned(model_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "tuned.safetensors"
    replace(SavedModel.read(model_file), class_thresholds=THRESHOLDS).write(path)
    return path


@pytest.fixture(scope="module")
def predict(tuned):
    """What `predict` gives, as the rows of the page's table."""
    detector = Detector(tuned, engine="torch", precision="fp32")

    def run(prompts="cat, dog, red bus", score_thr=None, image=IMAGE):
        detector.set_prompts(prompts)
        return as_rows(detector(image, score_thr))

    return run


@pytest.fixture(scope="module")
def server(tuned):
    with serving(tuned) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=180_000)  # an export, on a busy machine
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def window(browser):
    return browser.new_context(**DESKTOP)


@pytest.fixture(scope="module")
def shared_page(window):
    return window.new_page()


@pytest.fixture
def page(shared_page, server):
    """A freshly loaded page, which must have no script error and ask no other server."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    yield load(shared_page, server)
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not faults


def load(page, server):
    page.goto(server.address)
    says(page, "Choose a photo")
    return page


def says(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def choose(page, image=IMAGE, name="photo.png", content=None):
    content = content or cv2.imencode(".png", image)[1].tobytes()
    page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "image/jpeg", "buffer": content})


def enter(page, prompts):
    page.get_by_label("Prompts").fill(prompts)
    page.get_by_label("Prompts").press("Enter")


def as_rows(found):
    columns = zip(found["class_name"], found.confidence.tolist(), found.xyxy, strict=True)
    return [f"{name}{score:.3f}{', '.join(str(int(side + 0.5)) for side in box)}" for name, score, box in columns]


def shows(page, rows):
    assert rows
    script = "rows => String([...document.querySelectorAll('#rows tr')].map(row => row.textContent)) == rows"
    page.wait_for_function(script, arg=rows)
    expect(page.locator("#found")).to_be_visible()


def test_the_page_opens_before_lvis_is_embedded_and_then_shows_progress(page, model_file, tmp_path):
    replace(SavedModel.read(model_file), classes=[], prompts=[]).write(tmp_path / "bare.safetensors")
    with (
        mock.patch.dict(os.environ, OPENVOCAB_CACHE=str(tmp_path / "cache")),
        mock.patch.multiple(search, _SECONDS_PER_ANSWER=0, _PROMPTS_PER_STEP=1),  # so that it lasts
        serving(tmp_path / "bare.safetensors") as server,
    ):
        says(load(page, server), "1,203 everyday things")
        assert not any(b"zucchini" in path.read_bytes() for path in tmp_path.glob("cache/embeddings/*"))
        choose(page)
        says(page, re.compile(r"Preparing the prompts.*: \d+ of 1,\d{3}"))
        expect(page.locator("#progress[value]")).to_be_visible()
        enter(page, "dog")  # need not wait for them
        expect(page.locator("#classes bdi")).to_have_text(["dog"])
        assert len(server.demo.searcher._embedded) < 1000


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_controls_and_a_tall_photo_are_in_view_and_nothing_covers_it(browser, server, screen):
    with browser.new_context(**screen) as context, mock.patch.object(labels, "_paste", wraps=labels._paste) as paste:
        page = load(context.new_page(), server)
        expect(page.get_by_role("heading")).to_have_text("Find anything in a photo")
        expect(page.locator("header")).to_contain_text("tuned.safetensors")
        choose(page, random_image(600, 1500))
        says(page, re.compile("Found|Showing"))
        photo = page.locator("#result img")
        for control in (photo, page.get_by_label("Prompts"), page.get_by_text("Detect", exact=True)):
            expect(control).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("slider")).to_be_in_viewport(ratio=1)
        expect(page.get_by_text(re.compile("share", re.IGNORECASE))).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        overlapping = """image => {
            const box = image.getBoundingClientRect();
            return [...document.body.querySelectorAll('*')].filter(other => {
                const {left, top, right, bottom} = other.getBoundingClientRect();
                const overlaps = left < box.right && box.left < right && top < box.bottom && box.top < bottom;
                return overlaps && !other.contains(image) && other.id != 'marks';
            }).length;
        }"""
        assert photo.evaluate(overlapping) == 0
        zoom = photo.evaluate("async image => (await image.decode(), image.height / image.naturalHeight)")
        assert min(len(call.args[1]) for call in paste.call_args_list) * zoom > 16  # a label's height on the screen


def test_the_threshold_starts_as_in_predict_and_needs_no_new_run(page, server, predict):
    with mock.patch.object(server.backend, "run", wraps=server.backend.run) as run:
        choose(page)
        shows(page, predict())
        expect(page.locator("#classes li").first).to_contain_text("above 0.6")
        run.reset_mock()
        for value in (0.3, 0.45, 0.5):
            page.get_by_role("slider").fill(str(value))
        shows(page, predict(score_thr=0.5))
        page.get_by_role("spinbutton").clear()
        page.get_by_role("spinbutton").press_sequentially("0.95")
        expect(page.get_by_role("slider")).to_have_value("0.95")
        expect(page.locator("#rows tr")).to_have_count(len(predict(score_thr=0.95)))
        expect(page.locator(".error")).to_have_count(0)
        assert not run.called
    page.get_by_role("button", name="Use the model's").click()
    shows(page, predict())


def test_a_class_with_a_low_threshold_is_not_crowded_out(tuned):
    detector = Detector(tuned, engine="torch", precision="fp32", score_thr={"cat": 0.99, "dog": 0.99, "red bus": 0.02})
    backend = detector.predictor.backend
    backend.info.class_thresholds = detector.predictor.thresholds.by_name
    result = search.Searcher(backend).search(Photo(IMAGE), Query(backend.info.identity, "", None, {}), View(40, 30, 8))
    np.testing.assert_allclose([each.score for each in result.detections], detector(IMAGE).confidence)


def test_a_sentence_says_why_there_is_no_result(page, predict):
    enter(page, "<b>dog</b>")
    says(page, "Choose a photo first")
    choose(page)
    shows(page, predict("<b>dog</b>"))
    drawn = page.locator("#result img").get_attribute("src")
    page.get_by_label("Prompts").fill("cat")
    says(page, "The prompts have changed. Press Enter")
    expect(page.locator("#found")).to_be_hidden()
    assert page.locator("#result img").get_attribute("src") != drawn
    page.get_by_role("button", name="Detect").click()
    page.get_by_role("slider").fill("1")
    says(page, re.compile(r"Nothing found.*best score is 0\.\d+"))


def test_a_text_file_a_heic_photo_and_one_that_has_expired(page, server, predict):
    choose(page, name="notes.jpg", content=b"Buy milk.")
    expect(page.locator("#status")).to_have_text(re.compile(r"^notes\.jpg is damaged, or is not an image\.[^/\\]*$"))
    heic = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(random_image(160, 120))).save(heic)
    choose(page, name="IMG_0001.HEIC", content=heic.getvalue())
    shows(page, predict(image=heic.getvalue()))
    photos = server.demo.photos
    with mock.patch.object(photos, "seconds", 0.05), photos._lock:
        *_, key = photos._items
        photos.get(key)  # starts the shorter time
        _, timer = photos._items[key]
    timer.join(60)
    assert key not in photos._items
    enter(page, "bird")
    shows(page, predict("bird", image=heic.getvalue()))
    with mock.patch.object(server.backend, "run", side_effect=OSError("/home/me/secret")):
        enter(page, "fish")
        expect(page.locator("#status")).to_have_text(re.compile(r"^Something went wrong[^/]*$"))


def test_chinese_prompts_are_split_and_their_language_is_named(page, server):
    with mock.patch.object(server.backend, "tokenizer", lambda: SimpleNamespace(scripts={"LATIN"})):
        enter(page, "狗，猫")
        choose(page)
        expect(page.locator("#classes bdi")).to_have_text(["狗", "猫"])
        expect(page.get_by_role("alert")).to_contain_text("does not know the language of “狗”, “猫”")


def test_an_example_stays_in_its_tab_and_the_export_is_what_the_page_shows(page, window, server, predict, tmp_path):
    enter(page, "cat")
    choose(page)
    page.get_by_role("button", name="Mark an example").click()
    page.get_by_role("button", name="Find more like it").click()
    says(page, "Drag a box")
    frame = page.locator("#result img").bounding_box()
    for x, y, press in ((0.5, 0.6, page.mouse.down), (0.25, 0.2, page.mouse.up)):
        page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        press()
    page.get_by_label("Name").fill("patch")
    with mock.patch.object(examples, "learn_from_examples", wraps=examples.learn_from_examples) as learn:
        page.get_by_role("button", name="Find more like it").click()
        expect(page.locator("#classes bdi")).to_have_text(["cat", "patch"])
    np.testing.assert_allclose(learn.call_args.args[2][0][1], [[100, 60, 200, 180]], atol=1)
    with window.new_page() as other:
        expect(load(other, server).get_by_label("Prompts")).to_be_empty()
        enter(other, "cat, patch")
        choose(other)
        shows(other, predict("cat, patch"))
    assert page.locator("#rows tr").all_text_contents() != predict("cat, patch")

    page.get_by_role("slider").fill("0.5")
    page.get_by_role("button", name="Export").click()
    link = page.get_by_role("link", name="Download")
    expect(link).to_be_visible()
    with page.expect_download() as download:
        link.click()
    download.value.save_as(tmp_path / "model.onnx")
    exported = Detector(tmp_path / "model.onnx")(IMAGE)
    shown = [page.locator(f"#rows td:nth-child({column})").all_text_contents() for column in (1, 2)]
    assert set(shown[0]) == {"cat", "patch"}
    assert sorted(exported["class_name"]) == sorted(shown[0])
    np.testing.assert_allclose(exported.confidence, np.float32(shown[1]), atol=1e-3)
    for control, changed, original in (("Prompts", "cat", "cat, patch"), ("Score threshold", "0.6", "0.5")):
        page.get_by_label(control).fill(changed)
        expect(link).to_be_hidden()
        expect(page.locator("#offer")).to_contain_text("Export again")
        page.get_by_label(control).fill(original)
        expect(link).to_be_visible()
    server.demo.jobs._drop(link.get_attribute("href").split("/")[-2])
    link.click()
    expect(page.locator("#offer")).to_contain_text("no longer has that file")
    page.get_by_role("button", name="Forget patch").click()
    shows(page, predict("cat, patch", 0.5))


@pytest.mark.parametrize(
    "headers", [{"Host": "other.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://other.example"}]
)
def test_only_the_page_itself_is_answered(window, server, headers):
    assert window.request.get(server.address + "api/model").ok
    assert window.request.get(server.address + "api/model", headers={"Origin": server.address.rstrip("/")}).ok
    assert not window.request.get(server.address + "api/model", headers=headers).ok


def test_the_server_is_on_loopback_and_bounds_uploads(server):
    (listener,) = server.server.servers[0].sockets
    assert listener.getsockname()[0] == "127.0.0.1"
    with closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
        connection.request("POST", "/api/photos", headers={"Content-Length": str(101 << 20)})
        assert connection.getresponse().status == 413


def test_a_busy_port_names_the_option(model_file, refused):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "is in use. Give another with --port" in refused("demo", model_file, "--port", busy.getsockname()[1])


def test_a_model_that_cannot_be_fetched_points_to_the_list(refused):
    with mock.patch("yolo_world.published.hf_hub_download", side_effect=OSError("no network")):
        assert "`openvocab models`" in refused("demo", "yolo-world-v2-s", "--port", 0)
