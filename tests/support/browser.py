"""Chromium restricted to loopback. Import the `browser` and `tab` fixtures into a conftest."""

import shutil
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Page, sync_playwright

from tests.conftest import require_dependency

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Tab:
    page: Page
    errors: list[str] = field(default_factory=list)
    """Console errors and uncaught exceptions, in this page and in those that it opens."""
    external_urls: list[str] = field(default_factory=list)
    """URLs that a page requested from hosts other than 127.0.0.1."""


@pytest.fixture(scope="module")
def browser():
    # Playwright keeps an event loop running in this thread, so it must not outlive the module.
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    require_dependency(path, "needs Chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def tab(browser):
    """Yield a page in a new browser context. The test fails if the page requests an external URL."""
    context = browser.new_context(viewport={"width": 1200, "height": 900})
    tab = Tab(context.new_page())

    def record_external_request(request):
        parsed_url = urlsplit(request.url)
        if parsed_url.scheme in ("http", "https", "ws", "wss") and parsed_url.hostname != "127.0.0.1":
            tab.external_urls.append(request.url)

    context.on("request", record_external_request)
    context.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
    context.on("weberror", lambda event: tab.errors.append(str(event.error)))
    yield tab
    context.close()
    assert not tab.external_urls
