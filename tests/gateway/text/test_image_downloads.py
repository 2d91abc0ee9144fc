"""Images are fetched only from the allowed hosts, and within limits. Every server here is the test's, on loopback."""

import contextlib
import http.server
import threading
import urllib.parse

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_protos import limits
from tests.support import loading, vision

FILE = vision.file_of(vision.picture(60, 40))
ALLOWED = "127.0.0.1"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        location = {"/to": urllib.parse.unquote(target), "/loop": "/loop"}.get(path)
        self.send_response(302 if location else 404 if path == "/missing" else 200)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        with contextlib.suppress(OSError):
            while path == "/endless":
                self.wfile.write(bytes(1 << 20))
            while path == "/slow" and not self.server.closing.wait(0.05):
                self.wfile.write(b"x")
            self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(host):
    with http.server.ThreadingHTTPServer((host, 0), Handler) as server:
        server.paths = []
        server.closing = threading.Event()
        server.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def allowed():
    with serving(ALLOWED) as server:
        yield server


@pytest.fixture
def forbidden():
    with serving("127.0.0.2") as server:
        yield server
    assert not server.paths


@pytest.fixture
def fetch(seeing):
    def run(url, domains=ALLOWED):
        text = loading.served_text(seeing("mistral3"), allowed_media_domains=domains)
        chat = Conversation([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        return PromptEncoder(text, vision.SANDBOX).prompt(chat).images[0].file

    return run


def test_nothing_is_fetched_by_default(fetch, forbidden):
    with pytest.raises(QuantmeshError, match="see --allowed-media-domains"):
        fetch(forbidden.url, domains=None)


def test_an_allowed_host_is_asked_across_redirects(fetch, allowed):
    assert fetch(f"{allowed.url}/to?/picture") == FILE
    assert allowed.paths == ["/to?/picture", "/picture"]


def test_no_other_host_is_asked(fetch, allowed, forbidden):
    disguised = forbidden.url.replace("//", f"//{ALLOWED}@")
    for url in (forbidden.url, disguised, f"{allowed.url}/to?{forbidden.url}"):
        with pytest.raises(QuantmeshError, match=r"not fetched from '127\.0\.0\.2'"):
            fetch(url)


def test_no_local_file_is_read(fetch, allowed, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(FILE)
    for url in (str(path), path.as_uri(), f"file://{ALLOWED}{path}", f"{allowed.url}/to?file://{ALLOWED}{path}"):
        with pytest.raises(QuantmeshError, match="must begin with data:"):
            fetch(url)


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "answered 404"), ("loop", "redirected more than"), ("endless", "bytes at most"), ("slow", "within")],
)
def test_a_download_has_limits(fetch, allowed, monkeypatch, path, message):
    if path == "slow":
        monkeypatch.setattr(limits, "FETCH_SECONDS", 0.5)
    with pytest.raises(QuantmeshError, match=message):
        fetch(f"{allowed.url}/{path}")
