"""What the split between loading and serving buys: start time, recovery time, the cost of replicas and of ranks."""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks import peer, servers
from tests.support import adapters
from tests.support.server import command, launch, wait_until
from tests.support.traffic import stream, text, traffic

_SETTLE_SECONDS = 6  # The spare workers start within this time.
_FREEZE_SECONDS = 40  # The last frozen process is replaced within this time.
_FAULTS_IN_A_ROW = 4
# With their weights.
_FAULTS = {
    "kill worker": 8,
    "kill loader": 3,
    "kill controller": 3,
    "freeze worker": 2,
    "freeze loader": 1,
    "freeze controller": 1,
    "delete entry": 1,
    "change adapter": 3,
    "wake sleeper": 3,
}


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


def _fault(server: Any, store: str, kind: str, chance: random.Random) -> bool:
    """False if there was nothing of that kind to hit."""
    action, _, target = kind.partition(" ")
    try:
        status = server.status()
    except grpc.RpcError as error:
        # This means that a frozen controller was never replaced.
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
        return False
    workers = [rank for model in status["models"] for replica in model["replicas"] for rank in replica["ranks"]]
    victims = {"loader": status["loaders"], "controller": [status["controller"]]}.get(target, workers)
    entries = [entry for entry in Path(store).iterdir() if not entry.suffix]
    if not victims or (action == "delete" and not entries):
        return False
    victim = psutil.Process(chance.choice(victims)["pid"])
    if victim.status() == psutil.STATUS_STOPPED:
        return False
    # A worker is killed too, so that the deleted entry is needed.
    if action == "delete":
        shutil.rmtree(chance.choice(entries), ignore_errors=True)
    victim.send_signal(signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
    return True


class _Sleeper:
    """A second name for the model, which sleeps whenever it is idle, and has an adapter now and then."""

    def __init__(self, server: Any, model: Path, adapter: Path) -> None:
        self._server = server
        self._adapter = adapter
        options = ["--min-replicas", 0, "--idle-timeout", 1, "--threads", 1, f"--lora-modules=tuned={adapter}"]
        server.admin("deploy", model, "--served-model-name", "sleeper", *options)
        self._expected = {name: text(server.url, 16, name) for name in ("sleeper", "tuned")}
        self._name = "tuned"

    def disturb(self, kind: str) -> bool:
        """False if the mesh refused the change, as it may while its controller is away."""
        if kind == "wake sleeper":
            if text(self._server.url, 16, self._name) != self._expected[self._name]:
                sys.exit(f"{self._name} woke with another text")
            return True
        name = self._name
        self._name = "sleeper"
        with contextlib.suppress(subprocess.CalledProcessError):
            if name == "tuned":
                self._server.admin("unload-adapter", name)
            else:
                self._server.admin("load-adapter", "sleeper", "tuned", self._adapter)
                self._name = "tuned"
            return True
        return False


def chaos(model: Path, faults: int) -> str:
    """Faults come up to two seconds apart. After a few with no answer between them, the next waits for one."""
    chance = random.Random(0)
    counts = collections.Counter[str]()
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as store,
        tempfile.TemporaryDirectory() as adapter,
        started(model, store, "--replicas", 2, "--threads", 1) as (server, _),
    ):
        expected = [text(server.url, 16, seed=seed) for seed in range(3)]
        sleeper = _Sleeper(server, model, adapters.save(peer.smol_folder("1.7B"), Path(adapter)))
        time.sleep(_SETTLE_SECONDS)
        actors = _actors(server)
        start = time.perf_counter()
        with traffic(server.url, len(expected), 16) as texts:
            answered = [0]  # The count of answered requests at each fault.
            while counts.total() < faults:
                time.sleep(chance.uniform(0, 2))
                if len(answered) > _FAULTS_IN_A_ROW:
                    wait_until(lambda: sum(map(len, texts)) > answered[-_FAULTS_IN_A_ROW])
                [kind] = chance.choices(list(_FAULTS), list(_FAULTS.values()))
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (
                        sleeper.disturb(kind)
                        if kind.endswith(("sleeper", "adapter"))
                        else _fault(server, store, kind, chance)
                    ):
                        counts[kind] += 1
                        answered.append(sum(map(len, texts)))
        seconds = time.perf_counter() - start
        time.sleep(_FREEZE_SECONDS)
        wait_until(lambda: [replica["state"] for replica in server.replicas()] == ["ready"] * 2)
        time.sleep(2 * _SETTLE_SECONDS)
        changed = sum(text != wanted for replies, wanted in zip(texts, expected, strict=True) for text in replies)
        frozen = sum(process.status() == psutil.STATUS_STOPPED for process in server.descendants())
        report = (
            f"{faults} faults in {seconds:.0f} s: {dict(sorted(counts.items()))}; {sum(map(len, texts))} requests "
            f"answered, none failed, {changed} changed; {_actors(server) - actors} more actors, {frozen} still frozen, "
            f"{len(os.listdir(store))} in the store"
        )
        if changed or frozen:
            sys.exit(report)
        return report


def _actors(server: Any) -> int:
    return sum(
        "Actor" in " ".join(process.cmdline())
        for process in server.descendants()
        if process.status() != psutil.STATUS_ZOMBIE
    )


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
        with started(model, store, "--threads", 2) as (server, _):
            print(f"Recovery, seconds to the next token: {_spread([recovery(server) for _ in rounds])}", flush=True)

            one_replica = memory(server)
            server.admin("scale", "m", "--replicas", 2)
            print(f"A second replica and its spare add {(memory(server) - one_replica) / 1e6:.0f} MB", flush=True)
            server.admin("scale", "m", "--replicas", 1)

            server.admin("deploy", model, "--served-model-name", "split", "--tensor-parallel-size", 2, "--threads", 1)
            time.sleep(_SETTLE_SECONDS)
            ratios = [decode_rate(server, "split") / decode_rate(server, "m") for _ in range(3 * len(rounds))]
            print(f"Two ranks of one thread against one rank of two: {_spread(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    arguments = parser.parse_args()
    model = peer.model_file("1.7B", "Q4_K_M")
    if arguments.rounds:
        compare(model, range(arguments.rounds))
    if arguments.faults:
        print(chaos(model, arguments.faults))


if __name__ == "__main__":
    main()
