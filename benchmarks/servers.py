"""Starts the servers under test on loopback, and times requests to them through the OpenAI API."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peer

_START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    name: str
    port: int

    def complete(self, prompt: Sequence[int], tokens: int) -> float:
        """The seconds that one streamed, greedy completion takes."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": False,
        }
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            start = time.perf_counter()
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            reply = connection.getresponse().read()
            seconds = time.perf_counter() - start
        events = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
        usage = (events[-1].get("usage") if events else None) or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached) != (len(prompt), tokens, 0):
            raise IncompleteError(f"{self.name} did other work than was asked: {reply[-400:]!r}")
        return seconds

    def is_healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False


class IncompleteError(Exception):
    pass


def quantmesh(model: Path, threads: int, store: str) -> contextlib.AbstractContextManager[Server]:
    options = ["--threads", str(threads), "--kv-cache-dtype", "float16", "--grpc-port", "0", "--store", store]
    return _running("quantmesh", [sys.executable, "-m", "quantmesh", "serve", str(model), *options])


def llama_server(model: Path, threads: int, slots: int, repack: bool) -> contextlib.AbstractContextManager[Server]:
    options = (
        f"--offline -t {threads} -tb {threads} -np {slots} -c {slots * 640} -ctk f16 -ctv f16 --cache-ram 0".split()
    )
    command = [*peer.tool("llama-server"), "-m", str(model), *options, "--repack" if repack else "--no-repack"]
    return _running("llama.cpp" if repack else "llama.cpp --no-repack", command)


@contextlib.contextmanager
def _running(name: str, command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(name, free.getsockname()[1])
    command += ["--host", "127.0.0.1", "--port", str(server.port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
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
