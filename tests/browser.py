"""Headless Chromium, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def open_browser():
    """Give Chromium. Without it the test is skipped, or fails in CI."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def open_page(**options):
    """Give a new page with Playwright's `options`."""
    with open_browser() as browser:
        yield browser.new_page(**options)
