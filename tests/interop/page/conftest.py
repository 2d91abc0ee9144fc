"""A real Chromium, with no host but loopback, in front of real servers."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.interop.page.driving import ANSWER, DESKTOP, KEY, Tab
from tests.support import embedders, scripted
from tests.support.server import launch

QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # `lan.test` stands for another machine, whose page is no secure context.
    "--host-resolver-rules=MAP lan.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_FLAGS)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"), ANSWER)


@pytest.fixture(scope="session")
def serve(folder):
    """Starts a server whose model `m` gives `ANSWER`, or writes without end when it is told to "Go on"."""

    @contextlib.contextmanager
    def start(*options):
        with launch(folder, "--served-model-name", "m", "--api-key", KEY, "--threads", 1, *options) as launched:
            yield launched.wait()

    return start


@pytest.fixture(scope="session")
def server(serve, folder, tmp_path_factory):
    """It also has `short`, with a small context, and `embedder`, which cannot chat."""
    embedder = embedders.save_bert(tmp_path_factory.mktemp("embedder"))
    embedders.add_modules(embedder, "mean_tokens")
    with serve() as started:
        started.admin("deploy", embedder, "--served-model-name", "embedder", "--threads", 1)
        started.admin("deploy", folder, "--served-model-name", "short", "--max-model-len", 512, "--threads", 1)
        yield started


@pytest.fixture
def visit(browser):
    """Opens the page in a new browser profile. No test may end with a script's error or a breach of the policy."""
    tabs = []

    def open_tab(url, device=DESKTOP, key=KEY):
        tabs.append(Tab(browser.new_context(**device).new_page(), url, key))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.page.context.close()
    for tab in tabs:
        assert not tab.faults
        assert all(request.url.startswith(tab.url) for request in tab.requests)


@pytest.fixture
def tab(visit, server):
    return visit(server.url)
