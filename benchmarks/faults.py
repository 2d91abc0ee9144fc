"""Runs every feature at once while the mesh's processes are killed and frozen.

It fails if a request fails, if a reply differs from that of a plain server, or if memory or open files grow.
"""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from benchmarks import mixed_traffic, peer
from benchmarks.mixed_traffic import Traffic
from tests.support import adapters
from tests.support.server import is_alive, launch, wait_until
from tests.support.traffic import text

_SETTLE_SECONDS = 12  # The spare workers start within this time.
_FREEZE_SECONDS = 60  # The last frozen process is replaced within this time.
_FAULTS_IN_A_ROW = 4
_STRETCHES = 5
# After the first stretch, memory and open files may grow by this factor.
_TOLERANCE = 1.05
_PREFIX_CACHE_BYTES = 32 << 20
# These are the faults, with their weights.
_FAULTS = {
    "kill worker": 8,
    "kill loader": 5,
    "kill controller": 2,
    "freeze worker": 0.5,
    "freeze loader": 1,
    "freeze controller": 0.15,
    "delete entry": 0.2,
}
_CHANGE_CHANCE = 0.02
# A soak in which one of these metrics never rose has left a feature out.
_FEATURE_METRICS = ("spec_decode_num_draft_tokens_total", "prefix_cache_restored_total", "preemptions_total")


class Usage(NamedTuple):
    """What all of the mesh's processes hold together. What they share counts once."""

    megabytes: float
    open_files: int
    processes: int

    def __str__(self) -> str:
        return f"{self.megabytes:.0f} MB and {self.open_files} open files in {self.processes} processes"


def _hit(server: Any, store: Path, kind: str, chance: random.Random) -> bool:
    """Makes one fault. Gives False if there was nothing of that kind to hit."""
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
    entries = [manifest.parent for manifest in store.glob("*/manifest*") if not manifest.parent.suffix]
    if not victims or (action == "delete" and not entries):
        return False
    try:
        victim = psutil.Process(chance.choice(victims)["pid"])
        if victim.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            return False
        # A worker is killed too, so that the deleted entry is needed.
        if action == "delete":
            shutil.rmtree(chance.choice(entries), ignore_errors=True)
        victim.send_signal(signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
    except psutil.NoSuchProcess:
        return False
    return True


class _Sleeper:
    """A second model, which sleeps whenever it is idle, and has an adapter now and then."""

    def __init__(self, server: Any, adapter: Path) -> None:
        self._server = server
        self._adapter = adapters.save(peer.smol_folder("135M"), adapter)
        options = ["--min-replicas", 0, "--idle-timeout", 1, "--threads", 1, f"--lora-modules=woken={adapter}"]
        server.admin("deploy", peer.model_file("135M", "Q8_0"), "--served-model-name", "sleeper", *options)
        self._expected = {name: text(server.url, 16, name) for name in ("sleeper", "woken")}
        self._name = "woken"

    def wake(self) -> None:
        if text(self._server.url, 16, self._name) != self._expected[self._name]:
            sys.exit(f"{self._name} woke with another text")

    def change_adapter(self) -> None:
        """The mesh may refuse the change while its controller is away."""
        is_loaded = self._name == "woken"
        self._name = "sleeper"
        with contextlib.suppress(subprocess.CalledProcessError):
            if is_loaded:
                self._server.admin("unload-adapter", "woken", stderr=subprocess.DEVNULL)
            else:
                self._server.admin("load-adapter", "sleeper", "woken", self._adapter, stderr=subprocess.DEVNULL)
                self._name = "woken"


class _Soak:
    def __init__(self, server: Any, store: Path, sleeper: _Sleeper, traffic: Traffic) -> None:
        self.faults = collections.Counter[str]()
        self.features_seen: set[str] = set()
        self._server = server
        self._store = store
        self._sleeper = sleeper
        self._traffic = traffic
        self._chance = random.Random(0)

    def disturb(self, faults: int, seconds: float) -> None:
        """Spreads the faults over the time. After a few with no answer between them, the next waits for one."""
        start = time.monotonic()
        answered = collections.deque([-1], maxlen=_FAULTS_IN_A_ROW)
        with self._traffic.running():
            for index in range(faults):
                due = start + seconds * (index + self._chance.random()) / faults
                time.sleep(max(0, due - time.monotonic()))
                wait_until(lambda: self._traffic.outcomes.total() > answered[0], seconds=300)
                self._make_fault()
                answered.append(self._traffic.outcomes.total())
                metrics = self._server.metrics()
                self.features_seen |= {name for name in _FEATURE_METRICS if metrics.get(name)}
                if self._chance.random() < _CHANGE_CHANCE:
                    self._chance.choice([self._sleeper.wake, self._sleeper.change_adapter])()

    def _make_fault(self) -> None:
        while True:
            [kind] = self._chance.choices(list(_FAULTS), list(_FAULTS.values()))
            if _hit(self._server, self._store, kind, self._chance):
                self.faults[kind] += 1
                return
            time.sleep(0.1)

    def usage_at_rest(self) -> Usage:
        """Waits until the mesh is whole, and has every worker touch its buffers, so that two readings compare."""
        server = self._server

        def is_thawed() -> bool:
            with contextlib.suppress(psutil.NoSuchProcess):
                return all(process.status() != psutil.STATUS_STOPPED for process in server.descendants())
            return False

        def is_whole() -> bool:
            with contextlib.suppress(grpc.RpcError):
                return [replica["state"] for replica in server.replicas()] == ["ready"] * 2
            return False

        wait_until(is_thawed, seconds=_FREEZE_SECONDS, pause=0.5)
        wait_until(is_whole, pause=0.5)
        with self._traffic.running():
            time.sleep(_SETTLE_SECONDS)
        processes = [psutil.Process(server.process.pid), *filter(is_alive, server.descendants())]
        megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
        return Usage(megabytes, sum(process.num_fds() for process in processes), len(processes))


def _run(folder: Path, store: Path, faults: int, seconds: float, log: Path | None) -> list[str]:
    """Gives what went wrong."""
    model = mixed_traffic.save_model(folder)
    common = [*model, "--store", store, "--threads", 1]
    with launch(*common, "--speculative-config", "method=none", "--no-enable-prefix-caching") as plain:
        expected = mixed_traffic.ask_all(plain.wait().url)

    features = [
        *("--pipeline-parallel-size", 2, "--replicas", 2, "--max-num-seqs", 2),
        *("--speculative-config", "method=ngram", "--prefix-cache-max-bytes", _PREFIX_CACHE_BYTES),
    ]
    with launch(*common, *features) as server, contextlib.ExitStack() as stack:
        if log:
            stack.callback(lambda: log.write_text(server.output))
        traffic = Traffic(server.wait().url, expected)
        soak = _Soak(server, store, _Sleeper(server, folder / "sleeper"), traffic)
        start = time.monotonic()
        usages = []
        for first, last in itertools.pairwise(faults * stretch // _STRETCHES for stretch in range(_STRETCHES + 1)):
            soak.disturb(last - first, seconds / _STRETCHES)
            usages.append(soak.usage_at_rest())
            minutes = (time.monotonic() - start) / 60
            print(f"{last} faults in {minutes:.1f} min: {dict(traffic.outcomes)}; {usages[-1]}", flush=True)
    print(dict(sorted(soak.faults.items())))

    problems = [f"{count} requests: {outcome}" for outcome, count in traffic.outcomes.items() if outcome != "right"]
    problems += [f"{name} never rose" for name in _FEATURE_METRICS if name not in soak.features_seen]
    if any(last > first * _TOLERANCE for first, last in zip(usages[0], usages[-1], strict=True)):
        problems.append(f"the mesh grew from {usages[0]} to {usages[-1]}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=30, help="spread the faults over at least this time")
    parser.add_argument("--log", type=Path, help="keep the server's log in this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        problems = _run(Path(folder), Path(store), arguments.faults, 60 * arguments.minutes, arguments.log)
    if problems:
        sys.exit("The soak failed:\n" + "\n".join(problems))


if __name__ == "__main__":
    main()
