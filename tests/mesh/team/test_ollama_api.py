"""Ollama's routes, through its official client."""

import json

import numpy as np
import ollama
import pytest

from tests.support import weather
from tests.support.team import SYSTEM, bearing, post


@pytest.fixture
def client(mesh):
    return ollama.Client(mesh.url, headers=bearing("ann"), verify=False)


def test_the_models_are_listed_and_shown(client, mesh):
    listed = {model.model: model for model in client.list().models}
    assert listed.keys() >= {"m", "default", "tuned", "scripted", "embed"}
    assert listed["m"].digest == listed["default"].digest != listed["scripted"].digest
    assert listed["embed"].details.parameter_size.startswith("22.")
    assert {"m", "embed"} <= {model.model for model in client.ps().models}

    shown = client.show("scripted:latest")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
    assert context == mesh.get("/v1/models/scripted", headers=bearing("ann")).json()["max_model_len"]
    assert client.show("embed").capabilities == ["embedding"]
    assert "num_predict 7" in client.show("tuned").parameters
    version = mesh.get("/api/version", headers=bearing("ann")).json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


@pytest.mark.parametrize("names", [{"model": "embed", "name": ""}, {"model": "", "name": "embed"}])
def test_show_takes_the_empty_fields_that_ollamas_command_sends(mesh, names):
    body = names | {"system": "", "template": "", "verbose": False, "options": None}
    assert mesh.post("/api/show", json=body, headers=bearing("ann")).json()["capabilities"] == ["embedding"]


def test_a_chat_thinks_and_answers_whole_and_streamed(client):
    whole = client.chat("scripted", weather.HELLO, options={"num_ctx": 4096}, keep_alive="5m")
    assert (whole.message.thinking, whole.message.content) == (weather.THOUGHT, weather.ANSWER)
    assert (whole.done, whole.done_reason) == (True, "stop")
    assert 0 < whole.eval_duration < whole.total_duration
    pieces = list(client.chat("scripted", weather.HELLO, stream=True))
    assert "".join(piece.message.content for piece in pieces) == weather.ANSWER
    assert "".join(piece.message.thinking or "" for piece in pieces) == weather.THOUGHT
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert (pieces[-1].prompt_eval_count, pieces[-1].eval_count) == (whole.prompt_eval_count, whole.eval_count)
    assert not client.chat("scripted", weather.HELLO, think=False).message.thinking
    structured = client.chat("scripted", weather.HELLO, format=weather.Sky.model_json_schema())
    assert weather.Sky.model_validate_json(structured.message.content).sunny


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_comes_whole_and_its_result_reaches_the_model(client, mesh, stream):
    def messages(**options):
        reply = client.chat("scripted", weather.WEATHER, tools=weather.CHAT_TOOLS, stream=stream, **options)
        return [piece.message for piece in (reply if stream else [reply]) if piece.message.tool_calls]

    [message] = messages()
    [call] = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", weather.ARGUMENTS)
    assert not messages(options={"num_predict": 3})

    result = {"role": "tool", "content": "Sunny"}
    answer = client.chat("scripted", [*weather.WEATHER, message, result | {"tool_name": "weather"}])
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": weather.ARGUMENTS}}]}
    expected = post(mesh, "/tokenize", model="scripted", messages=[*weather.WEATHER, called, result])
    assert answer.prompt_eval_count == expected["count"]


def test_generate_gives_the_text_of_the_openai_routes(client, mesh):
    options = {"seed": 1, "num_predict": 30}
    same = {"model": "m", "seed": 1, "max_tokens": 30, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
    raw = client.generate("m", "The", raw=True, options=options)
    assert raw.response == post(mesh, "/v1/completions", prompt="The", **same)["choices"][0]["text"]
    messages = [{"role": "system", "content": SYSTEM}, *weather.HELLO]
    expected = post(mesh, "/v1/chat/completions", messages=messages, **same)["choices"][0]["message"]["content"]
    pieces = client.generate("m", "Hello", system=SYSTEM, options=options, stream=True)
    assert "".join(piece.response for piece in pieces) == expected
    assert client.generate("scripted", "def add(a, b): return ", suffix="\n").response == "a + b"
    assert client.generate("tuned").done_reason == "load"


def test_a_curl_line_without_a_content_type_streams_but_a_web_form_does_not(mesh):
    form = {"content-type": "application/x-www-form-urlencoded", **bearing("ann")}
    body = json.dumps({"model": "scripted", "prompt": "Hello"})
    response = mesh.post("/api/generate", content=body, headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["response"] for line in response.text.splitlines()) == weather.ANSWER
    assert mesh.post("/api/generate", content=body, headers=form | {"origin": "https://a.example"}).status_code == 400


def test_vectors(client, mesh):
    texts = ["a cat", "word " * 2000]
    expected = post(mesh, "/v1/embeddings", model="embed", input=texts, truncate_prompt_tokens=-1)
    assert client.embed("embed", texts).embeddings == [item["embedding"] for item in expected["data"]]
    plain = np.array(client.embeddings("embed", texts[0]).embedding)
    assert np.linalg.norm(plain) > 2
    assert plain / np.linalg.norm(plain) == pytest.approx(expected["data"][0]["embedding"], abs=1e-6)
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("embed", texts, truncate=False)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ({"model": "absent"}, 404, "does not exist"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat"),
        ({"context": [1, 2]}, 400, "context"),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"raw": True, "system": "a"}, 400, "system"),
        ({"images": [b"a picture"]}, 400, "takes no images"),
        ({"prompt": "", "keep_alive": 0}, 400, "cannot unload"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, arguments, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as refusal:
        client.generate(**{"model": "m", "prompt": "Hello", **arguments})
    assert refusal.value.status_code == status
