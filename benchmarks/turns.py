"""Measures rivals in turns. A machine's speed drifts, so a ratio is the median of the rounds' own ratios."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.servers import Server

CLIENTS = 16
_WORDS = range(300, 8000)  # These are ordinary tokens in any vocabulary.

# A rate in tokens per second, from prompts that the generator makes. It does a part of its work, given a divisor.
Case = Callable[[Server, random.Random, int], float]


def prompt(chance: random.Random, length: int) -> list[int]:
    return chance.choices(_WORDS, k=length)


def decode(tokens: int, history: Sequence[int] = ()) -> Case:
    """From the first token of a stream to its last."""

    def run(server: Server, chance: random.Random, divisor: int) -> float:
        times = server.complete([*history, *prompt(chance, 4)], tokens // divisor + 1, len(history))
        return tokens // divisor / (times[-1] - times[0])

    return run


def prefill(tokens: int, history: Sequence[int] = ()) -> Case:
    def run(server: Server, chance: random.Random, divisor: int) -> float:
        return tokens // divisor / server.complete([*history, *prompt(chance, tokens // divisor)], 1, len(history))[-1]

    return run


def clients(tokens: int, count: int = CLIENTS) -> Case:
    """Each sends half as many tokens as it receives. Output tokens over the whole time."""

    def run(server: Server, chance: random.Random, divisor: int) -> float:
        prompts = [prompt(chance, tokens // 2 // divisor) for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            list(pool.map(lambda token_ids: server.complete(token_ids, tokens // divisor), prompts))
            return count * (tokens // divisor) / (time.perf_counter() - start)

    return run


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def spread(values: Sequence[float]) -> Spread:
    return Spread(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Outcome:
    product_rate: float
    peer_rate: float
    ratio: Spread

    def __str__(self) -> str:
        digits = 1 if self.peer_rate < 100 else 0
        return f"{self.ratio}: {self.product_rate:.{digits}f} / {self.peer_rate:.{digits}f}"


def outcome_of(product_rates: Sequence[float], peer_rates: Sequence[float]) -> Outcome:
    """Sums up rates that were measured in pairs."""
    ratios = spread([a / b for a, b in zip(product_rates, peer_rates, strict=True)])
    return Outcome(statistics.median(product_rates), statistics.median(peer_rates), ratios)


def compare(case: Case, product: Server, peers: Sequence[Server], rounds: int) -> Outcome:
    """Short trials warm each server up, and choose the peer's better setting."""
    trials = dict.fromkeys((product, *peers), 0.0)
    for order in (list(trials), peers[::-1]):
        for server in order:
            trials[server] = max(trials[server], case(server, random.Random(), 8))
    peer = max(peers, key=trials.__getitem__)
    rates: dict[Server, list[float]] = {product: [], peer: []}
    for turn in range(rounds):
        seed = random.random()
        for server in (product, peer)[:: 1 if turn % 2 else -1]:
            rates[server].append(case(server, random.Random(seed), 1))
    outcome = outcome_of(rates[product], rates[peer])
    print(f"  {outcome}, against {peer.name}", flush=True)
    return outcome
