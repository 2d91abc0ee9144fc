"""Starts the servers under test on loopback, and times requests to them through the OpenAI API."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import peer
from quantmesh.bench.endpoint import http_client
from quantmesh.bench.event_stream import has_output, json_events
from tests.support.server import QUIET_VLLM

_START_SECONDS = 600
# A spare worker starts after its replica, and must not run beside a measurement.
_SPARE_SECONDS = 5
QUANTMESH = (sys.executable, "-m", "quantmesh")


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    pid: int = 0
    grpc_port: int = 0
    models: tuple[str, ...] = ("m",)  # A prompt's first token picks its model.

    def complete(
        self, prompt: Sequence[int], tokens: int, known: int = 0, stream: bool = True, more: Mapping[str, Any] = {}
    ) -> list[float]:
        """When each event of a greedy stream came, in seconds. It fails if the cache had more than `known` tokens."""
        body = {
            "model": self.models[prompt[0] % len(self.models)],
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "cache_prompt": bool(known),
            **more,
        }
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        events = self.timed_events("/v1/completions", body)
        usage = (events[-1][1].get("usage") if events else None) or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens) or cached > known:
            raise IncompleteError(f"{self.name} did other work than was asked: {events[-1:]}")
        return [at for at, event in events if not event.get("choices") or has_output(event["choices"][0])]

    def timed_events(self, path: str, body: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
        """Posts a request, and gives each event with the seconds until it came. A plain reply is one event."""
        client = http_client()
        start = time.perf_counter()
        with client.stream("POST", f"http://127.0.0.1:{self.port}{path}", json=body) as response:
            if response.is_error:
                raise IncompleteError(f"{self.name} refused a request: {response.read()!r}")
            events = json_events(response) if body.get("stream") else [json.loads(response.read())]
            return [(time.perf_counter() - start, event) for event in events]

    def chat(self, message: str, tokens: int, temperature: float = 0, seed: int = 0) -> tuple[str, int, float]:
        """Gives a reply, its number of tokens, and the seconds from its first token to its last."""
        body = {
            "model": "m",
            "messages": [{"role": "user", "content": message}],
            "max_tokens": tokens,
            "temperature": temperature,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events = self.timed_events("/v1/chat/completions", body)
        pieces = [
            (at, text)
            for at, event in events
            for choice in event["choices"]
            if (text := choice["delta"].get("content"))
        ]
        return (
            "".join(text for _, text in pieces),
            events[-1][1]["usage"]["completion_tokens"],
            events[-1][0] - pieces[0][0],
        )

    def replace_model(self, model: Path, threads: int) -> None:
        self._admin("deploy", str(model), *_model_options(threads))
        time.sleep(_SPARE_SECONDS)

    def sleep_and_wake(self) -> None:
        """Ends the model's workers, as a sleep does, and starts new ones."""
        for replicas in ("0", "1"):
            self._admin("scale", self.models[0], "--replicas", replicas)
        time.sleep(_SPARE_SECONDS)

    def _admin(self, *arguments: str) -> None:
        command = [*QUANTMESH, *arguments, "--address", f"127.0.0.1:{self.grpc_port}"]
        subprocess.run(command, check=True, capture_output=True)

    def is_healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False


class IncompleteError(Exception):
    pass


def _model_options(threads: int) -> list[str]:
    """Without speculation, which would guess all of the loops that random prompts fall into."""
    return f"--served-model-name m --threads {threads} --speculative-config method=none".split()


@contextlib.contextmanager
def quantmesh(model: Path, threads: int, *more: str, store: str = "") -> Iterator[Server]:
    """Serves with a store of its own, unless it is given one that should outlive it."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_store:
        grpc_port = free_port()
        store_options = ["--store", store] if store else ["--store", own_store, "--store-max-bytes", str(3 << 30)]
        options = ["--grpc-port", str(grpc_port), *store_options, *more]
        with running("quantmesh", [*QUANTMESH, "serve", str(model), *_model_options(threads), *options]) as server:
            time.sleep(_SPARE_SECONDS)
            yield replace(server, grpc_port=grpc_port)


def llama_server(
    model: Path, threads: int, slots: int, repack: bool, context: int = 640, more: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Server]:
    options = f"--offline -t {threads} -tb {threads} -np {slots} -c {slots * context} -ctk f16 -ctv f16 --cache-ram 0"
    command = [*peer.tool("llama-server"), "-m", str(model), *options.split(), "--repack" if repack else "--no-repack"]
    return running("llama.cpp" if repack else "llama.cpp --no-repack", [*command, *more])


def llama_router(folder: Path, threads: int) -> contextlib.AbstractContextManager[Server]:
    """Loads a model of the folder when it is asked for, with the settings that start soonest."""
    options = f"--offline -t {threads} -tb {threads} -c 640 --no-repack --no-warmup --cache-ram 0"
    return running("llama.cpp's router", [*peer.tool("llama-server"), "--models-dir", str(folder), *options.split()])


def vllm(model: Path, threads: int) -> contextlib.AbstractContextManager[Server]:
    """From the environment of `make test-vllm`."""
    subprocess.run(["make", "-C", peer.CACHE.parent, ".cache/vllm/built"], check=True)
    variables = QUIET_VLLM | {"VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}", "VLLM_PLUGINS": ""}
    options = f"--served-model-name m --enforce-eager --max-model-len 640 --kv-cache-memory-bytes {2 << 30}"
    command = [str(peer.CACHE / "vllm/bin/vllm"), "serve", str(model), *options.split()]
    return running("vLLM", ["env", *(f"{name}={value}" for name, value in variables.items()), *command])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextlib.contextmanager
def running(name: str, command: list[str]) -> Iterator[Server]:
    port = free_port()
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        server = Server(name, port, process.pid)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{name} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()
