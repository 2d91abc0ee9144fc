"""Measures decode, prefill and many clients at once, in tokens per second."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from quantmesh.bench.endpoint import Endpoint
from quantmesh_protos.errors import QuantmeshError

# Each of these words is one token in the usual vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work government number night point home water room
mother area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city name team minute idea body back face level office door health
person art war history party result change morning reason research girl moment air teacher force music table""".split()
_SHORT_PROMPT_WORDS = 16


@dataclass(frozen=True)
class Load:
    """The workload, in the terms of the command's flags."""

    input_len: int
    output_len: int
    max_concurrency: int
    rounds: int


@dataclass(frozen=True)
class Rate:
    median: float
    low: float
    high: float


def measure(endpoint: Endpoint, load: Load, name: str) -> Rate:
    """Runs one of `CASES` for each round. A round in which the model stops at once says nothing, and is left out."""
    rounds = [CASES[name](endpoint, load) for _ in range(load.rounds)]
    rates = [rate for rate in rounds if rate]
    if not rates:
        raise QuantmeshError(f"{name}: every reply ended before it could be timed; raise --output-len or --rounds")
    return Rate(statistics.median(rates), min(rates), max(rates))


def _prompt(words: int) -> str:
    """Gives a new prompt each time, so that no cache has it."""
    return " ".join(random.choices(_WORDS, k=words))


def _decode(endpoint: Endpoint, load: Load) -> float:
    timing = endpoint.complete(_prompt(_SHORT_PROMPT_WORDS), load.output_len)
    seconds = timing.last_seconds - timing.first_seconds
    return (timing.output_tokens - 1) / seconds if seconds else 0


def _prefill(endpoint: Endpoint, load: Load) -> float:
    timing = endpoint.complete(_prompt(load.input_len), 1)
    return timing.prompt_tokens / timing.first_seconds


def _concurrent(endpoint: Endpoint, load: Load) -> float:
    """Counts output tokens over the whole time, prompts included."""
    prompts = [_prompt(_SHORT_PROMPT_WORDS) for _ in range(load.max_concurrency)]
    with ThreadPoolExecutor(load.max_concurrency) as pool:
        start = time.perf_counter()
        timings = list(pool.map(lambda prompt: endpoint.complete(prompt, load.output_len), prompts))
        return sum(timing.output_tokens for timing in timings) / (time.perf_counter() - start)


CASES: dict[str, Callable[[Endpoint, Load], float]] = {
    "decode": _decode,
    "prefill": _prefill,
    "concurrent": _concurrent,
}
