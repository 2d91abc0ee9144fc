"""A stream opens before its first token, and is never silent. The engine is stopped, so no event can come from it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from quantmesh import Client, SamplingParams
from quantmesh.bench.endpoint import Endpoint
from quantmesh.bench.event_stream import json_events
from quantmesh_gateway.api import keep_alive
from quantmesh_gateway.api.anthropic import replies as anthropic_replies
from quantmesh_gateway.routing import dispatch
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.v1.inference_pb2 import GenerateRequest
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import scripted
from tests.support.server import NO_CERTIFICATES

HELLO = [{"role": "user", "content": "Hello"}]
THOUGHT = "".join(scripted.THOUGHT)
ANSWER = "".join(scripted.ANSWER)
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "\n\n"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 100},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(keep_alive, "SILENT_SECONDS", 0.02)


def post(mesh, path, **changes):
    body = BODIES[path] | {"stream": True} | changes
    headers = dict(keys.bearing("first"))
    return httpx2.stream(
        "POST", mesh.gateways[0].url + path, json=body, headers=headers, verify=NO_CERTIFICATES, timeout=30
    )


def take(stream, count):
    return list(itertools.islice(stream, count))


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_opens_before_the_engine_has_run(mesh, monkeypatch, path):
    monkeypatch.setattr(keep_alive, "SILENT_SECONDS", 3600)
    with mesh.stalled(), post(mesh, path) as response:
        assert response.headers["x-accel-buffering"] == "no"
        opening = next(json_events(response))
    match path:
        case "/v1/chat/completions":
            assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
        case "/v1/completions":
            assert opening["choices"][0]["text"] == ""
        case "/v1/responses":
            assert opening["type"] == "response.created"
        case "/v1/messages":
            assert opening["message"]["usage"]["input_tokens"] > 0
        case "/infill":
            assert opening == {"index": 0, "content": "", "stop": False}


@pytest.mark.parametrize("path", BODIES)
def test_a_waiting_stream_goes_on_sending_events(mesh, impatient, path):
    with mesh.stalled(), post(mesh, path) as response:
        assert len(take(json_events(response), 5)) == 5


def test_the_official_clients_gather_the_same_reply_around_the_silences(mesh, gpt, claude, impatient):
    with mesh.stalled(), gpt.chat.completions.stream(model="m", messages=HELLO, n=2, reasoning_effort="none") as stream:
        take(stream, 10)
        mesh.allow(None)
        choices = stream.get_final_completion().choices
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", ANSWER)] * 2

    with mesh.stalled():
        chunks = gpt.completions.create(model="m", prompt="\n\n", logprobs=0, stream=True)
        waited = take(chunks, 3)
    assert [token for chunk in (*waited, *chunks) for token in chunk.choices[0].logprobs.tokens][:-1] == scripted.ANSWER

    with mesh.stalled(), claude.messages.stream(model="m", messages=HELLO, max_tokens=100) as stream:
        assert next(stream).type == "message_start"
        with post(mesh, "/v1/messages") as other:  # By its third ping, the first stream has had one too.
            assert [event["type"] for event in take(json_events(other), 4)] == ["message_start", "ping", "ping", "ping"]
        mesh.allow(None)
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == (THOUGHT, ANSWER)


@pytest.mark.parametrize(("thinking", "expected"), [("disabled", [ANSWER]), ("adaptive", ["", THOUGHT, ANSWER])])
def test_a_long_wait_has_events_that_anthropics_client_does_not_drop(
    mesh, claude, impatient, monkeypatch, thinking, expected
):
    monkeypatch.setattr(anthropic_replies, "PINGS_ONLY_SECONDS", 0)
    asked = {"model": "m", "messages": HELLO, "max_tokens": 100, "thinking": {"type": thinking}}
    with mesh.stalled(), claude.messages.stream(**asked) as stream:
        for event in stream:
            if event.type == "content_block_delta" and "" in event.delta.to_dict().values():
                mesh.allow(3)  # The engine goes on only after the client has seen a filler.
        content = stream.get_final_message().content
    assert [block.text if block.type == "text" else block.thinking for block in content] == expected

    def count(blocks):
        messages = [*HELLO, {"role": "assistant", "content": blocks}, *HELLO]
        return claude.messages.count_tokens(model="m", messages=messages).input_tokens

    assert count(content) == count(content[-2:])


def test_a_response_in_progress_has_the_text_that_was_streamed_so_far(mesh, gpt, impatient):
    with (
        mesh.stalled(after_steps=3),
        gpt.responses.stream(model="m", input="Hello", reasoning={"effort": "none"}) as stream,
    ):
        events = []
        for event in stream:
            events.append(event)
            if event.type == "response.in_progress" and any(item.content[0].text for item in event.response.output):
                mesh.allow(None)
        assert stream.get_final_response().output_text == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = ""
    partial = []
    for event in events:
        if event.type.endswith(".delta"):
            streamed += event.delta
        elif event.type == "response.in_progress":
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
            assert "".join(item.content[0].text for item in event.response.output) == streamed
            partial.append(streamed)
    assert any(partial)


def test_grpc_is_kept_alive_and_the_python_client_hides_that(mesh, impatient):
    address = mesh.gateways[0].grpc_address
    params = SamplingParams(max_tokens=None)
    with (
        Client(address, api_key="first") as client,
        channels.open_channel(address) as channel,
        ThreadPoolExecutor() as pool,
    ):
        with mesh.stalled():
            deltas = pool.submit(list, client.generate_stream("\n\n", params))
            call = InferenceStub(channel).Generate(
                GenerateRequest(text="\n\n"), metadata=keys.bearing("first"), timeout=30
            )
            assert [piece.ByteSize() for piece in take(call, 10)] == [0] * 10
        assert "".join(piece.text for piece in call) == ANSWER
        assert [delta.text for delta in deltas.result()] == [*scripted.ANSWER, ""]


def test_nothing_follows_an_outputs_last_chunk(mesh, gpt, impatient):
    chunks = []
    with mesh.stalled(after_steps=3):
        for chunk in gpt.completions.create(model="m", prompt=[scripted.ANSWER[-1], "\n"], stream=True):
            [choice] = chunk.choices
            chunks.append(choice)
            if not choice.text and not choice.finish_reason and any(earlier.finish_reason for earlier in chunks):
                mesh.allow(None)
    after_first = list(itertools.dropwhile(lambda choice: not choice.finish_reason, chunks))[1:]
    assert {choice.index for choice in after_first} == {1}
    assert any(not choice.text and not choice.finish_reason for choice in after_first)


def test_a_request_that_is_slow_to_check_opens_and_is_then_refused_in_the_stream(gpt, impatient, monkeypatch):
    may_go_on = threading.Event()
    plan = dispatch.plan
    monkeypatch.setattr(dispatch, "plan", lambda *given: may_go_on.wait(30) and plan(*given))
    chunks = gpt.chat.completions.create(model="m", messages=HELLO, temperature=-1, stream=True)
    assert [chunk.choices[0].delta.role for chunk in take(chunks, 2)] == ["assistant", None]
    may_go_on.set()
    with pytest.raises(openai.APIError, match="temperature"):
        list(chunks)


def test_a_long_prompt_fails_a_streamed_response_and_is_a_400_elsewhere(mesh, gpt):
    long = "word " * 3000
    events = list(gpt.responses.create(model="m", input=long, stream=True))
    assert [event.type for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert (events[-1].response.status, events[-1].response.error.code) == ("failed", "context_length_exceeded")
    for path, changes in [
        ("/v1/responses", {"input": long, "stream": False}),
        ("/v1/responses", {"temperature": -1}),
        ("/v1/completions", {"prompt": long}),
        ("/v1/messages", {"messages": [{"role": "user", "content": long}]}),
    ]:
        with post(mesh, path, **changes) as response:
            assert response.status_code == 400


@pytest.mark.parametrize("is_chat", [False, True])
def test_bench_takes_no_empty_chunk_for_a_token(mesh, impatient, is_chat):
    timing = Endpoint(f"{mesh.gateways[0].url}/v1", "first", "m", is_chat).complete("\n\n", 1)
    assert timing.first_seconds == timing.last_seconds
