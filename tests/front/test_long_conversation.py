"""An agent's long conversation with a real model, through the official clients and a real nginx with its defaults."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import anthropic
import httpx
import openai
import pytest

from quantmesh.bench.event_stream import json_events
from tests.support.server import NO_CERTIFICATES, launch, wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NGINX, reason="nginx is not installed")]

KEY = "secret"
TURNS = 50
QUEUED_TURN = 25
NGINX_TIMEOUT_SECONDS = 60
QUEUED_SECONDS = 70
# A client gives up after this silence. So the test also fails if nginx holds the events back in its buffer.
CLIENT_TIMEOUT_SECONDS = 30
CITIES = ["Paris", "Rome", "Oslo"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA, "strict": True}
QUESTION = {"role": "user", "content": "Watch the weather in Paris, Rome and Oslo."}

# Only paths and ports are set. Timeouts, buffering and the HTTP version are nginx's own.
CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; }}
    }}
}}
"""


@dataclass(frozen=True)
class Turn:
    first_token_at: float
    name: str
    arguments: dict
    prompt_tokens: int


@pytest.fixture(scope="module")
def server(smol):
    """It runs one request at a time, so that a test can keep another waiting."""
    options = ("--served-model-name", "m", "--api-key", KEY, "--max-num-seqs", 1, "--threads", 1)
    with launch(smol, *options) as launched:
        yield launched.wait()


@pytest.fixture
def proxy(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "nginx.conf").write_text(CONFIGURATION.format(port=port, upstream=server.url))
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
        try:
            wait_until(lambda: (tmp_path / "nginx.pid").exists() or nginx.poll() is not None)
            assert nginx.poll() is None, (tmp_path / "error.log").read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            nginx.terminate()


def result(turn):
    return f"It is {turn} degrees."


def first_time(events, is_token):
    """Reads a whole stream, and tells when its first token came."""
    return min(time.monotonic() for event in events if is_token(event))


def connect_openai(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=CLIENT_TIMEOUT_SECONDS)


def chat_turns(url) -> Iterator[Turn]:
    asked = {"model": "m", "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
    asked |= {"tool_choice": "required", "parallel_tool_calls": False, "stream_options": {"include_usage": True}}
    messages = [QUESTION]
    with connect_openai(url) as client:
        for turn in range(TURNS):
            with client.chat.completions.stream(messages=messages, **asked) as stream:
                began = first_time(stream, lambda event: event.type == "tool_calls.function.arguments.delta")
                reply = stream.get_final_completion()
            message = reply.choices[0].message
            [call] = message.tool_calls
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result(turn)}]
            yield Turn(began, call.function.name, json.loads(call.function.arguments), reply.usage.prompt_tokens)


def responses_turns(url) -> Iterator[Turn]:
    asked = {"model": "m", "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
    asked |= {"tool_choice": "required", "parallel_tool_calls": False, "input": [QUESTION]}
    with connect_openai(url) as client:
        for turn in range(TURNS):
            with client.responses.stream(**asked) as stream:
                began = first_time(stream, lambda event: event.type == "response.output_item.added")
                response = stream.get_final_response()
            [call] = response.output
            asked["previous_response_id"] = response.id
            asked["input"] = [{"type": "function_call_output", "call_id": call.call_id, "output": result(turn)}]
            yield Turn(began, call.name, json.loads(call.arguments), response.usage.input_tokens)


def messages_turns(url) -> Iterator[Turn]:
    asked = {"model": "m", "tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 200}
    asked |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "extra_body": {"temperature": 0}}
    messages = [QUESTION]
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=CLIENT_TIMEOUT_SECONDS) as client:
        for turn in range(TURNS):
            with client.messages.stream(messages=messages, **asked) as stream:
                began = first_time(stream, lambda event: event.type == "content_block_start")
                reply = stream.get_final_message()
            [call] = reply.content
            answer = {"type": "tool_result", "tool_use_id": call.id, "content": result(turn)}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [answer]}]
            yield Turn(began, call.name, call.input, reply.usage.input_tokens + reply.usage.cache_read_input_tokens)


@contextlib.contextmanager
def occupied(server):
    """Another client takes the model, with more work than it can finish, and leaves after `QUEUED_SECONDS`."""
    body = {"prompt": "The", "n": 64, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    options = {"headers": {"authorization": f"Bearer {KEY}"}, "verify": NO_CERTIFICATES, "timeout": None}
    is_running = threading.Event()

    def occupy():
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, **options) as response:
            texts = (event["choices"][0]["text"] for event in json_events(response))
            next(filter(None, texts))
            is_running.set()
            deadline = time.monotonic() + QUEUED_SECONDS
            next(text for text in texts if time.monotonic() > deadline)

    other = threading.Thread(target=occupy)
    other.start()
    try:
        assert is_running.wait(120)
        yield
    finally:
        other.join()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("converse", [chat_turns, responses_turns, messages_turns])
def test_no_turn_is_lost_when_one_waits_longer_than_nginx_would(server, proxy, tmp_path, converse):
    conversation = converse(proxy)
    turns = [next(conversation) for _ in range(QUEUED_TURN)]
    with occupied(server):
        asked_at = time.monotonic()
        turns.append(next(conversation))
    assert turns[-1].first_token_at - asked_at > NGINX_TIMEOUT_SECONDS
    turns += conversation

    assert len(turns) == TURNS
    assert all(turn.name == "weather" and turn.arguments in [{"city": city} for city in CITIES] for turn in turns)
    # Each prompt has all the turns before it: a call and its result take more than 20 tokens.
    assert all(later.prompt_tokens > earlier.prompt_tokens + 20 for earlier, later in itertools.pairwise(turns))
    log = tmp_path / "access.log"
    wait_until(lambda: len(log.read_text().splitlines()) >= TURNS)
    assert [line.split('"')[2].split()[0] for line in log.read_text().splitlines()] == ["200"] * TURNS
    assert "timed out" not in (tmp_path / "error.log").read_text()
