"""Many clients for minutes on end, some of which hang up early. It fails if a request is lost or anything leaks."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from typing import Any

import openai
import psutil

from tests.support import tiny
from tests.support.server import launch, wait_until

_LEAVING = 0.2
_GAUGES = ("queue_length", "num_requests_running", "num_requests_waiting", "kv_cache_usage_ratio")
_TOLERANCE = 1.05  # Memory may grow by this factor after the warm-up.


async def _ask(client: openai.AsyncOpenAI, chance: random.Random) -> str:
    start = chance.randrange(len(tiny.PROSE) - 200)
    tokens = chance.randint(4, 48)
    request: dict[str, Any] = {
        "model": "smol",
        "messages": [{"role": "user", "content": tiny.PROSE[start : start + chance.randint(10, 200)]}],
        "max_tokens": tokens,
        "logprobs": chance.random() < 0.2,
        "extra_body": {"ignore_eos": True},
    }
    streamed = chance.random() < 0.7
    leaves = chance.random() < _LEAVING
    try:
        # One that leaves does so while it is queued, or after its first chunk.
        async with asyncio.timeout(chance.random() * 2 if leaves and (not streamed or chance.random() < 0.5) else None):
            if not streamed:
                usage = (await client.chat.completions.create(**request)).usage
            else:
                options: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
                async with await client.chat.completions.create(**request | options) as chunks:
                    async for chunk in chunks:
                        if leaves:
                            return "hung up"
                        usage = chunk.usage
    except TimeoutError:
        return "hung up"
    except openai.RateLimitError as error:
        await asyncio.sleep(float(error.response.headers["retry-after"]))
        return "refused"
    except openai.OpenAIError as error:
        return f"FAILED: {error!r:.100}"
    return "answered" if usage and usage.completion_tokens == tokens else "FAILED: cut short"


async def _load(url: str, clients: int, seconds: float, seed: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    end = time.monotonic() + seconds

    async def keep_asking(chance: random.Random) -> None:
        while time.monotonic() < end:
            outcomes.update([await _ask(client, chance)])

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        await asyncio.gather(*(keep_asking(random.Random(seed + client)) for client in range(clients)))
    return outcomes


def _at_rest(server: Any) -> float:
    """The megabytes of all its processes, once it has no request and no KV cache in use."""
    wait_until(lambda: not any(map(server.metrics().get, _GAUGES)), seconds=30, pause=0.5)
    time.sleep(6)  # A spare worker may still be starting.
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    return float(sum(process.memory_full_info().pss for process in processes) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=300)
    arguments, flags = parser.parse_known_args()
    with launch(tiny.SMOL, "--served-model-name", "smol", "--quantization", "int8", *flags) as server:
        fresh = _at_rest(server.wait())
        # The KV cache and the step's buffers are touched as they are first needed, and then kept.
        outcomes = asyncio.run(_load(server.url, arguments.clients, 30, seed=-arguments.clients))
        warm = _at_rest(server)
        print(f"Warm-up: {dict(outcomes)}", flush=True)
        outcomes += (main_run := asyncio.run(_load(server.url, arguments.clients, arguments.seconds, seed=1)))
        after = _at_rest(server)
        restarts = server.metrics()["replica_restarts_total"]
    print(f"{arguments.clients} clients for {arguments.seconds:g} s: {dict(main_run)}; {restarts:g} restarts")
    print(f"KV use is back at zero. Memory: {fresh:.0f} MB at the start, {warm:.0f} MB warm, {after:.0f} MB at the end")
    if restarts or any(outcome.startswith("FAILED") for outcome in outcomes) or after > warm * _TOLERANCE:
        sys.exit("The soak failed")


if __name__ == "__main__":
    main()
