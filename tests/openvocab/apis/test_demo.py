import os
import shutil
import socket
import subprocess
import sys
import time

import cv2
import pytest
from playwright.sync_api import expect, sync_playwright

from openvocab import Detector
from tests.builders import random_image
from tests.shared import ROOT


def test_the_page_in_a_browser(tmp_path, model_file):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = "import sys, tests.builders, openvocab.cli; openvocab.cli.main(sys.argv[1:])"
    server = subprocess.Popen([sys.executable, "-c", script, "demo", model_file, "--port", str(port)], cwd=ROOT)
    cv2.imwrite(str(tmp_path / "a.png"), random_image(400, 300))
    address, foreign = f"http://127.0.0.1:{port}", []

    def only_our_server(route):
        if route.request.url.startswith((address, "blob:", "data:")):
            return route.continue_()
        foreign.append(route.request.url)
        return route.abort()

    try:
        while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.3)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            page.route("**/*", only_our_server)
            page.set_default_timeout(90_000)
            page.goto(address)
            page.locator("input[type=file]").first.set_input_files(tmp_path / "a.png")
            expect(page.locator("#result img")).to_be_visible(timeout=90_000)
            page.get_by_label("Prompts").fill("<b>dog</b>, cat")
            page.get_by_label("Prompts").press("Enter")
            expect(page.get_by_text("<b>dog</b>", exact=True).last).to_be_attached(timeout=90_000)
            page.screenshot(path=tmp_path / "page.png", full_page=True)
            page.get_by_role("slider").fill("1")
            expect(page.get_by_text("<b>dog</b>", exact=True)).to_have_count(0, timeout=90_000)
            page.get_by_role("button", name="Export").click()
            with page.expect_download() as download:
                page.locator("a[download='model.onnx']").click()
            download.value.save_as(tmp_path / "model.onnx")
    finally:
        server.kill()
    assert Detector(tmp_path / "model.onnx").names == ["<b>dog</b>", "cat"]
    assert not foreign
