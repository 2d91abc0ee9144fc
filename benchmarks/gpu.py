"""Races llama-server on a GPU, and times starts and single products. It needs no network."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import page, random_llama, servers, turns
from benchmarks.servers import Server
from tests.support.server import launch, wait_until

_CONTEXT = 16384
_MOST_CLIENTS = 64
_SPARE_SECONDS = 10  # A spare worker starts after its replica, and must not run beside a measurement.


@dataclass(frozen=True)
class Plan:
    model: Path
    folder: Path  # For the files that the benchmark makes.
    store: str
    llama_server: str
    rounds: int


def _requests(clients: int, prompt_tokens: int, new_tokens: int, stream: bool = False) -> turns.Case:
    """New tokens over the whole time, or prompt tokens if only one token is new."""

    def run(server: Server, chance: random.Random, divisor: int) -> float:
        prompts = [turns.prompt(chance, prompt_tokens) for _ in range(clients)]
        count = max(1, new_tokens // divisor)
        with ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            list(pool.map(lambda prompt: server.complete(prompt, count, stream=stream), prompts))
            return clients * (count if new_tokens > 1 else prompt_tokens) / (time.perf_counter() - start)

    return run


_HISTORY = turns.prompt(random.Random(0), 8192)
_ONE_CLIENT = {
    "Decode": _requests(1, 2, 256),
    "Decode after 8,192 tokens, streamed": turns.decode(128, _HISTORY),
    "Prefill, 512": _requests(1, 512, 1),
    "Prefill, 8,192": _requests(1, 8192, 1),
}
_MANY_CLIENTS = {
    "16 clients, 8 in and 128 out": _requests(16, 8, 128),
    "16 clients, the same, streamed": _requests(16, 8, 128, stream=True),
    "64 clients, 8 in and 128 out": _requests(_MOST_CLIENTS, 8, 128),
    "16 clients, 1,024 in and 128 out": _requests(16, 1024, 128),
}


def _quantmesh(plan: Plan) -> contextlib.AbstractContextManager[Server]:
    """Without speculation, which would guess all of the loops that random weights fall into."""
    options = (
        f"--served-model-name m --device cuda --max-model-len {_CONTEXT} --max-num-seqs {_MOST_CLIENTS} "
        f"--gpu-memory-utilization 0.4 --speculative-config method=none --grpc-port 0 --store {plan.store}"
    )
    return servers.running("quantmesh", [*servers.QUANTMESH, "serve", str(plan.model), *options.split()])


def _llama_server(plan: Plan, slots: int) -> contextlib.AbstractContextManager[Server]:
    options = f"--offline -ngl 99 -fa on -ub 2048 --cache-ram 0 -np {slots} -c {max(_CONTEXT, 2048 * slots)}"
    return servers.running("llama-server", [plan.llama_server, "-m", str(plan.model), *options.split()])


def race(plan: Plan) -> str:
    """The peer has one slot for one client, and 64 for many."""
    rows = []
    with _quantmesh(plan) as product_server:
        time.sleep(_SPARE_SECONDS)
        for slots, cases in ((1, _ONE_CLIENT), (_MOST_CLIENTS, _MANY_CLIENTS)):
            with _llama_server(plan, slots) as peer:
                for name, case in cases.items():
                    outcome = turns.compare(case, product_server, [peer], plan.rounds)
                    rows.append((name, f"{outcome.product_rate:,.0f}", f"{outcome.peer_rate:,.0f}", outcome.ratio))
    return page.table(("Tokens a second", "quantmesh", "llama-server", "Ratio"), rows)


def _time_start(starting: contextlib.AbstractContextManager[Server]) -> float:
    start = time.perf_counter()
    with starting as server:
        server.complete([1000], 1)
        return time.perf_counter() - start


def starts(plan: Plan) -> str:
    first = _time_start(_quantmesh(plan))
    product_starts = []
    peer_starts = []
    for _ in range(min(plan.rounds, 3)):
        product_starts.append(_time_start(_quantmesh(plan)))
        peer_starts.append(_time_start(_llama_server(plan, 1)))
    rows = [
        ("First start, which converts, checks and compiles", f"{first:.1f}", ""),
        ("Later starts", f"{statistics.median(product_starts):.1f}", f"{statistics.median(peer_starts):.1f}"),
    ]
    return page.table(("Seconds to the first token", "quantmesh", "llama-server"), rows)


def wakes(plan: Plan) -> str:
    model = random_llama.write(plan.folder / "135M.gguf", random_llama.SMOL_135M)
    options = f"--served-model-name m --device cuda --min-replicas 0 --idle-timeout 2 --store {plan.store}"
    with launch(model, *options.split(), "--speculative-config", "method=none") as mesh:
        server = Server("quantmesh", int(mesh.wait().url.rpartition(":")[2]))
        wait_until(lambda: mesh.status()["models"][0]["asleep"])
        time.sleep(_SPARE_SECONDS)
        waking = server.complete([1000], 1)[-1]

        # The stream goes on until a new spare is ready, so that the model stays awake.
        deadline = time.monotonic() + _SPARE_SECONDS
        while time.monotonic() < deadline:
            server.complete([1000], 64)
        with ThreadPoolExecutor() as pool:
            worker = mesh.worker
            stream = pool.submit(server.complete, [1000], 1000)
            time.sleep(0.1)
            worker.kill()
            pause = max(later - earlier for earlier, later in itertools.pairwise(stream.result()))
    rows = [("To wake it", f"{waking:.1f}"), ("That a stream pauses when its worker is killed", f"{pause:.1f}")]
    return page.table(("Seconds, with a model of 135M's shapes", "quantmesh"), rows)


def products(plan: Plan) -> str:
    """It runs in a child, so that this process never holds the card."""
    return subprocess.check_output([sys.executable, "-m", "benchmarks.gpu_products"], text=True)


_PARTS = {"starts": starts, "race": race, "wakes": wakes, "products": products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a .gguf file; the default has Llama 3 8B's shapes")
    parser.add_argument("--llama-server", default="llama-server", help="the program, built for this GPU")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    needs_peer = bool({"starts", "race"} & set(arguments.parts))
    if needs_peer and not shutil.which(arguments.llama_server):
        parser.error(f"{arguments.llama_server} was not found: name it with --llama-server")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        # With empty caches, the first start is what a new user would see.
        os.environ |= dict.fromkeys(("TRITON_CACHE_DIR", "XDG_CACHE_HOME"), folder)
        model = arguments.model or Path(folder, "8B.gguf")
        if needs_peer and not arguments.model:
            random_llama.write(model, random_llama.LLAMA_8B)
        plan = Plan(model, Path(folder), store, arguments.llama_server, arguments.rounds)
        for name, part in _PARTS.items():
            if name in arguments.parts:
                print(part(plan), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
