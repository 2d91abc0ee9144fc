"""What the engine's design promises: a useful prefix cache, no frozen streams, and proportion."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import page, peer, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan
from benchmarks.turns import prompt, spread

_TOKENS = 128


def _second_turn(server: Server, chance: random.Random) -> float:
    history = prompt(chance, 2000)
    first = server.complete(history, 1)[-1]
    return first / server.complete([*history, *prompt(chance, 32)], 1, len(history))[-1]


def _longest_pause(server: Server, chance: random.Random) -> float:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.complete, prompt(chance, 4), 2 * _TOKENS)
        time.sleep(0.2)
        server.complete(prompt(chance, 2000), 1)
        return max(later - earlier for earlier, later in itertools.pairwise(stream.result()))


def _megabytes(server: Server) -> float:
    """Of the worker's own memory, which leaves the weights out."""
    workers = [child for child in psutil.Process(server.pid).children(True) if "WorkerActor" in child.cmdline()[0]]
    return float(max(memory.rss - memory.shared for memory in (worker.memory_info() for worker in workers)) / 1e6)


def _growth(plan: Plan, what: str, small: int) -> str:
    with servers.quantmesh(peer.model_file("135M", "Q8_0"), plan.threads, "--no-enable-prefix-caching") as server:
        chance = random.Random()
        parts = []
        server.complete(prompt(chance, 4), 4)
        fresh = _megabytes(server)
        for size in (small, 10 * small):
            start = time.perf_counter()
            (turns.prefill(size) if what == "tokens" else turns.clients(64, size))(server, chance, 1)
            parts.append(f"{size:,} {what}: {time.perf_counter() - start:.1f} s, {_megabytes(server) - fresh:.0f} MB")
    return "; ".join(parts)


def behaviour(plan: Plan) -> str:
    model = peer.model_file("135M", "Q8_0")
    chance = random.Random()
    rounds = range(plan.rounds)
    with servers.quantmesh(model, plan.threads) as server:
        rows = [
            (
                "How much sooner a second turn starts, after 2,000 tokens",
                str(spread([_second_turn(server, chance) for _ in rounds])),
            ),
            (
                "Seconds that a stream pauses as 2,000 tokens arrive",
                str(spread([_longest_pause(server, chance) for _ in rounds])),
            ),
        ]
    rows += [
        ("Ten times the prompt", _growth(plan, "tokens", 400)),
        ("Ten times the clients", _growth(plan, "clients", 6)),
    ]
    return page.table(("135M Q8_0", "Measured"), rows)
