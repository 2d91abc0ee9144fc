"""What the split between loading and serving buys: start time, recovery time, the cost of replicas and of ranks."""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import peer, servers
from tests.support.server import command, launch
from tests.support.traffic import stream, text

_SETTLE_SECONDS = 6  # The spare workers start within this time.


@contextlib.contextmanager
def started(model: Path, store: str, *options: Any) -> Iterator[tuple[Any, float]]:
    """A mesh, and the seconds from its launch to its first token."""
    start = time.perf_counter()
    with launch(model, "--served-model-name", "m", "--store", store, *options) as server:
        text(server.wait().url, 1)
        yield server, time.perf_counter() - start


def serve_start(model: Path, store: str) -> float:
    with started(model, store) as (_, seconds):
        return seconds


def run_start(model: Path, store: str) -> float:
    """The seconds from launching `quantmesh run` to the first token of its answer to a short chat."""
    start = time.perf_counter()
    line = command("run", model, "Hi", "--max-tokens", 1, "--store", store)
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not process.stdout.read(1):
            sys.exit("quantmesh run gave no answer")
        return time.perf_counter() - start


def llama_start(model: Path, repack: bool) -> float:
    start = time.perf_counter()
    with servers.llama_server(model, 2, 1, repack) as server:
        server.complete([100], 1)
        return time.perf_counter() - start


def recovery(server: Any) -> float:
    """The longest gap in a 64-token stream whose worker is killed halfway."""
    time.sleep(_SETTLE_SECONDS)
    worker = server.worker
    times = []
    for index, _ in enumerate(stream(server.url, 64)):
        times.append(time.perf_counter())
        if index == 32:
            worker.kill()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def memory(server: Any) -> int:
    """Proportional set sizes, so that what processes share counts once."""
    time.sleep(_SETTLE_SECONDS)
    return sum(process.memory_full_info().pss for process in server.descendants())


def decode_rate(server: Any, model: str) -> float:
    start = time.perf_counter()
    text(server.url, 32, model)
    return 32 / (time.perf_counter() - start)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(model: Path, rounds: range) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        with started(model, store) as (_, seconds):
            print(f"First token from the GGUF file: {seconds:.1f} s", flush=True)
        starts: dict[str, Callable[[], float]] = {
            "serve, with the store warm": lambda: serve_start(model, store),
            "run, with the store warm": lambda: run_start(model, store),
            "llama-server --no-repack": lambda: llama_start(model, False),
            "llama-server": lambda: llama_start(model, True),
        }
        times = [[start() for start in starts.values()] for _ in rounds]
        for name, values in zip(starts, zip(*times, strict=True), strict=True):
            print(f"{name}, seconds to the first token: {_spread(list(values))}", flush=True)

        # With fewer threads asked for, the second model would take one of them.
        # Speculation would learn the one text that is asked for again and again.
        plain = ["--speculative-config", "method=none"]
        with started(model, store, "--threads", 2, *plain) as (server, _):
            print(f"Recovery, seconds to the next token: {_spread([recovery(server) for _ in rounds])}", flush=True)

            one_replica = memory(server)
            server.admin("scale", "m", "--replicas", 2)
            print(f"A second replica and its spare add {(memory(server) - one_replica) / 1e6:.0f} MB", flush=True)
            server.admin("scale", "m", "--replicas", 1)

            two_ranks = ["--tensor-parallel-size", 2, "--threads", 1]
            server.admin("deploy", model, "--served-model-name", "split", *two_ranks, *plain)
            time.sleep(_SETTLE_SECONDS)
            ratios = [decode_rate(server, "split") / decode_rate(server, "m") for _ in range(3 * len(rounds))]
            print(f"Two ranks of one thread against one rank of two: {_spread(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    compare(peer.model_file("1.7B", "Q4_K_M"), range(parser.parse_args().rounds))


if __name__ == "__main__":
    main()
