"""Each feature through `LLM`, gRPC, REST and the command line, at a usual size and at ten times that.

The models are small, so that a cost of the interface is not hidden behind the arithmetic.
"""

import contextlib
import functools
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import images, page, peer, servers, texts
from benchmarks.servers import Server
from benchmarks.serving import Plan
from quantmesh import LLM, Client, SamplingParams
from tests.support import embedders, vision

_WORDS = [word for word in texts.HELD_OUT["prose"].split() if word.isalpha()]


@dataclass(frozen=True)
class _Request:
    """One request, as a method of `LLM` and `Client` takes it."""

    method: str
    inputs: Any
    sampling: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def call(self, caller: LLM | Client) -> None:
        if self.method == "embed":
            caller.embed(self.inputs)
        elif self.method == "score":
            caller.score(*self.inputs)
        else:
            getattr(caller, self.method)(self.inputs, SamplingParams(**self.sampling), **self.options)

    def as_rest(self) -> tuple[str, dict[str, Any]]:
        if self.method == "embed":
            return "/v1/embeddings", {"model": "m", "input": self.inputs, "encoding_format": "base64"}
        if self.method == "score":
            return "/v1/rerank", {"model": "m", "query": self.inputs[0], "documents": self.inputs[1]}
        path, key = ("/v1/chat/completions", "messages") if self.method == "chat" else ("/v1/completions", "prompt")
        return path, {"model": "m", key: self.inputs, **self.sampling, **self.options}


class _Case(NamedTuple):
    model: str
    # This names what the size counts.
    name: str
    usual_size: int
    make: Callable[[int], _Request]


def _words(count: int) -> str:
    """They are drawn afresh, so that no cache has them."""
    return " ".join(random.choices(_WORDS, k=count))


def _said(words: int, role: str = "user") -> dict[str, str]:
    return {"role": role, "content": _words(words)}


def _tokens(count: int, **more: Any) -> dict[str, Any]:
    return {"max_tokens": count, "ignore_eos": True, **more}


def _schema(properties: int) -> dict[str, Any]:
    names = [f"field{random.randrange(10**6)}" for _ in range(properties)]
    return {"type": "object", "properties": {name: {"type": "boolean"} for name in names}, "required": names}


def _with_tools(count: int) -> _Request:
    functions = [{"name": f"tool{index}", "parameters": _schema(1)} for index in range(count)]
    tools = [{"type": "function", "function": function} for function in functions]
    return _Request("chat", [_said(8)], {"max_tokens": 8}, {"tools": tools, "tool_choice": "required"})


def _with_schema(properties: int) -> _Request:
    return _Request("chat", [_said(8)], {"max_tokens": 64, "structured_outputs": {"json": _schema(properties)}})


def _with_turns(count: int) -> _Request:
    messages = [_said(4, "assistant" if index % 2 else "user") for index in range(count + 1)]
    return _Request("chat", messages, _tokens(1))


def _with_images(count: int) -> _Request:
    photos = [vision.file_of(vision.picture(1024, 768, random.randrange(10**6)), "JPEG") for _ in range(count)]
    return _Request("chat", [vision.said(*photos, "Describe this.")], _tokens(1))


_CASES = (
    _Case("text", "Words of a prompt", 300, lambda size: _Request("chat", [_said(size)], _tokens(1))),
    _Case("text", "Turns of a chat", 30, _with_turns),
    _Case("text", "Tokens of a reply", 60, lambda size: _Request("chat", [_said(8)], _tokens(size))),
    _Case("text", "With 20 logprobs", 60, lambda size: _Request("generate", _words(8), _tokens(size, logprobs=20))),
    _Case("text", "Scored words", 150, lambda size: _Request("generate", _words(size), _tokens(1, prompt_logprobs=5))),
    _Case("text", "Prompts", 16, lambda size: _Request("generate", [_words(8) for _ in range(size)], _tokens(4))),
    _Case("text", "Outputs of a prompt", 12, lambda size: _Request("chat", [_said(100)], _tokens(8, n=size))),
    _Case("text", "Tools", 5, _with_tools),
    _Case("text", "Properties of a schema", 6, _with_schema),
    _Case("vision", "Images", 1, _with_images),
    _Case("embedder", "Passages to embed", 64, lambda size: _Request("embed", [_words(30) for _ in range(size)])),
    _Case("reranker", "Passages to rank", 64, lambda size: _Request("score", ("a", [_words(30) for _ in range(size)]))),
)


def _through_rest(server: Server, request: _Request) -> None:
    server.timed_events(*request.as_rest())


def _through_run_batch(server: Server, request: _Request) -> None:
    path, body = request.as_rest()
    with tempfile.TemporaryDirectory() as folder:
        lines = Path(folder, "requests.jsonl")
        results = Path(folder, "results.jsonl")
        lines.write_text(json.dumps({"custom_id": "1", "method": "POST", "url": path, "body": body}))
        command = [*servers.QUANTMESH, "run-batch", "--url", f"http://127.0.0.1:{server.port}"]
        subprocess.run([*command, "-i", lines, "-o", results], check=True, capture_output=True)
        if error := json.loads(results.read_text())["error"]:
            raise servers.IncompleteError(error)


def _seconds(send: Callable[[_Request], None], request: _Request) -> float:
    start = time.perf_counter()
    send(request)
    return time.perf_counter() - start


def _rows(model: Path, options: Mapping[str, Any], cases: list[_Case], plan: Plan) -> list[list[str]]:
    flags = [f"--{name}={value}" for name, value in options.items()]
    rows = []
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(servers.quantmesh(model, plan.threads, *flags))
        llm = stack.enter_context(LLM(model, threads=plan.threads, speculative_config="method=none", **options))
        client = stack.enter_context(Client(f"127.0.0.1:{server.grpc_port}"))
        senders: list[Callable[[_Request], None]] = [
            functools.partial(_Request.call, caller=llm),
            functools.partial(_Request.call, caller=client),
            functools.partial(_through_rest, server),
            functools.partial(_through_run_batch, server),
        ]
        for case in cases:
            sizes = (case.usual_size, 10 * case.usual_size)
            row = [f"{case.name}: {sizes[0]:,}, {sizes[1]:,}"]
            for send in senders:
                send(case.make(1))
                row.append(", ".join(f"{_seconds(send, case.make(size)):.2f}" for size in sizes))
            print(*row, sep=" | ", flush=True)
            rows.append(row)
    return rows


def compare(plan: Plan) -> str:
    models: dict[str, tuple[Path, dict[str, Any]]] = {
        "text": (peer.model_file("135M", "Q8_0"), {}),
        "vision": (images.smolvlm_files("Q8_0")[0], {"image_max_tokens": 64}),
        "embedder": (embedders.download(embedders.MINILM), {"quantization": "int8"}),
        "reranker": (embedders.download(embedders.RERANKER), {"quantization": "int8"}),
    }
    rows = []
    for kind, (model, options) in models.items():
        rows += _rows(model, options, [case for case in _CASES if case.model == kind], plan)
    return page.table(("Seconds", "`LLM`", "gRPC", "REST", "`run-batch --url`"), rows)
