"""`quantmesh serve --engine vllm` and `vllm serve`, through the OpenAI client."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from quantmesh import LLM, SamplingParams
from tests.support import server as servers
from tests.support.gguf_export import Type, export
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
        len(position.top_logprobs) == 3 and position.token == position.top_logprobs[0].token
        for position in choice.logprobs.content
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
    worker = server.worker
    pieces = []
    left = worker.children(recursive=True)
    for chunk in connect(server.url).chat.completions.create(**ASK, response_format=form, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 6:
            worker.kill()
    assert len(json.loads("".join(pieces))) == 40
    assert server.replicas()[0]["restarts"] == 1
    assert not any(map(is_alive, left))


def test_vllm_serve_takes_a_gguf_file(python, llama, tmp_path):
    file = export(llama, tmp_path / "model.gguf", Type.Q4_1)
    with LLM(file) as llm:
        [result] = llm.generate("The", SamplingParams(temperature=0, max_tokens=1))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--load-format quantmesh --host 127.0.0.1 --port {port} --enforce-eager --kv-cache-memory-bytes {1 << 26}"
    with subprocess.Popen([Path(python).with_name("vllm"), "serve", file, *flags.split()]) as process:
        try:
            wait_until(lambda: process.poll() is not None or answers(port), seconds=300, pause=0.5)
            client = connect(f"http://127.0.0.1:{port}")
            reply = client.completions.create(model=str(file), prompt="The", temperature=0, max_tokens=1)
            assert reply.choices[0].text == result.outputs[0].text
            assert client.chat.completions.create(**ASK | {"model": str(file)}, max_tokens=2).usage.completion_tokens
        finally:
            process.terminate()


def answers(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
