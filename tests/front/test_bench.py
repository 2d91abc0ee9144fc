"""`quantmesh bench`, on a model and on other servers. Those are stand-ins, whose replies take known times."""

import contextlib
import http.server
import json
import subprocess
import threading
import time

import psutil
import pytest

from quantmesh.bench import rates
from quantmesh.bench.endpoint import Endpoint, Timing
from quantmesh_protos.errors import QuantmeshError
from tests.support import command_line
from tests.support.server import command, is_alive, wait_until

SMALL = ("--input-len", 20, "--output-len", 8, "--max-concurrency", 3, "--rounds", 2)


@contextlib.contextmanager
def other_server(models=("m",), has_usage=True):
    """Runs a server that has only the chat route, wants a key, and refuses ignore_eos. Yields its URL and requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def begin(self, status, content_type="application/json"):
            self.send_response(status if self.headers["authorization"] == "Bearer key" else 401)
            self.send_header("content-type", content_type)
            self.end_headers()

        def do_GET(self):
            self.begin(200)
            self.wfile.write(json.dumps({"data": [{"id": name} for name in models]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path != "/v1/chat/completions" or "ignore_eos" in body:
                return self.begin(400)
            self.begin(200, "text/event-stream")
            requests.append(body)
            usage = {"prompt_tokens": 30, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 10}}
            deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"}]
            for event in [{"choices": [{"delta": delta}]} for delta in deltas] + has_usage * [{"usage": usage}]:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                time.sleep(0.02)
            self.wfile.write(b"data: [DONE]\n\n")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_a_model_is_served_measured_and_stopped(llama, monkeypatch):
    monkeypatch.setenv("QUANTMESH_API_KEY", "of-another-mesh")
    arguments = command("bench", llama, *SMALL, "--quantization", "int8", "-a", "tiny", "--json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("Serving tiny" in line for line in process.stderr)
        started = psutil.Process(process.pid).children(recursive=True)
        found = json.load(process.stdout)
    assert (process.returncode, found["model"], found["rounds"]) == (0, "tiny", 2)
    assert all(0 < found[name]["low"] <= found[name]["median"] <= found[name]["high"] for name in rates.CASES)
    wait_until(lambda: not any(map(is_alive, started)))


def test_a_model_that_does_not_load_says_why(tmp_path):
    done = subprocess.run(command("bench", tmp_path / "absent.gguf"), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no such file" in done.stderr


def test_a_url_gets_fresh_prompts_in_the_form_that_it_takes():
    with other_server() as (url, requests):
        done = command_line.run("bench", url, *SMALL, "--api-key", "key")
    titles = [line[:24].strip() for line in done.stdout.splitlines()[1:]]
    assert titles == ["Decode, 8 tokens", "Prefill, 20 tokens", "3 clients at once"]
    assert "refuses ignore_eos" in done.stderr
    prompts = [body["messages"][0]["content"] for body in requests[1:]]
    assert len(set(prompts)) == 2 * (1 + 1 + 3)
    assert [len(prompt.split()) for prompt in prompts[2:4]] == [20, 20]


def test_the_first_token_is_not_the_role_and_cached_tokens_do_not_count():
    with other_server() as (url, _):
        timing = Endpoint.find(f"{url}/v1/", "key", None).complete("a", 3)
    assert (timing.prompt_tokens, timing.output_tokens) == (20, 3)
    assert 0.02 <= timing.first_seconds <= timing.last_seconds


def test_rates_follow_from_the_servers_counts():
    class Replay:
        timings = iter([Timing(9, 11, 1, 3), Timing(9, 1, 1, 1), Timing(9, 21, 1, 2), *[Timing(500, 1, 4, 5)] * 3])

        def complete(self, *_):
            return next(self.timings)

    load = rates.Load(512, 64, 1, 3)
    assert rates.measure(Replay(), load, "decode") == rates.Rate(12.5, 5, 20)
    assert rates.measure(Replay(), load, "prefill") == rates.Rate(125, 125, 125)


@pytest.mark.parametrize(
    ("server", "key", "message"),
    [
        ({}, None, "answered 401"),
        ({"models": ("a", "b")}, "key", "'a', 'b'.*--served-model-name"),
        ({"has_usage": False}, "key", "streams no usage"),
    ],
)
def test_a_server_that_cannot_be_measured_says_why(server, key, message):
    with other_server(**server) as (url, _), pytest.raises(QuantmeshError, match=message):
        Endpoint.find(url, key, None)
    with pytest.raises(QuantmeshError, match="does not answer"):
        Endpoint.find(url, key, None)


def test_a_running_server_takes_no_model_options():
    with other_server() as (url, requests):
        done = command_line.run("bench", url, "-t", 2)
    assert (done.returncode, requests) == (1, [])
    assert "threads is for a model that bench starts" in done.stderr
