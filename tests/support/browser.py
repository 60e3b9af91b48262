"""A real Chromium, driven by Playwright."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.support.servers import report_missing_executable


# The scope is not the session, because no other event loop can run in Playwright's thread.
@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        report_missing_executable("chromium", "Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """Yield a page that fails the test on a dialog, a script error or an external request."""
    violations = []

    def is_external_url(url):
        return urlsplit(url).hostname not in (None, "127.0.0.1", "localhost")

    def block_request(route):
        violations.append(f"a request to {route.request.url}")
        route.abort()

    def dismiss_dialog(dialog):
        violations.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.route(is_external_url, block_request)
        context.on("dialog", dismiss_dialog)
        context.on("weberror", lambda error: violations.append(f"an error: {error.error}"))
        yield context.new_page()
    assert not violations
