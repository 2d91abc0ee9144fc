"""`quantmesh serve --engine vllm`, through the OpenAI client."""

import json

import pytest

from tests.support import server as servers
from tests.support.server import is_alive, wait_until
from tests.support.traffic import connect

ASK = {"model": "m", "messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(scope="module")
def server(python, smol):
    flags = ["--engine", "vllm", "--engine-kwargs", "enforce_eager=true", "--kv-cache-memory-bytes", 1 << 28]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(servers, "PYTHON", python)
        with servers.launch(smol, "--served-model-name", "m", "--quantization", "int8", *flags) as running:
            yield running.wait()


def test_it_answers_with_log_probabilities_stops_and_cached_tokens(server):
    client = connect(server.url)
    [choice] = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, max_tokens=40).choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert all(
        len(each.top_logprobs) == 3 and each.token == each.top_logprobs[0].token for each in choice.logprobs.content
    )
    stopped = client.chat.completions.create(**ASK, stop="Paris").choices[0].message.content
    assert stopped == choice.message.content.partition("Paris")[0]
    usages = [client.completions.create(model="m", prompt=[5] * 300, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, True]
    assert "vLLM 0." in server.replicas()[0]["kernels"]
    wait_until(lambda: not server.metrics()["num_requests_running"])


def test_a_structured_stream_survives_a_killed_replica(server):
    schema = {"type": "array", "items": {"enum": ["Paris", "Lyon"]}, "minItems": 40, "maxItems": 40}
    form = {"type": "json_schema", "json_schema": {"name": "cities", "schema": schema}}
    worker, pieces = server.worker, []
    left = worker.children(recursive=True)
    for chunk in connect(server.url).chat.completions.create(**ASK, response_format=form, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 6:
            worker.kill()
    assert len(json.loads("".join(pieces))) == 40
    assert server.replicas()[0]["restarts"] == 1
    assert not any(map(is_alive, left))
