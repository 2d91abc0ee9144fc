"""quantmesh beside llama-server: the same file, the same threads, through HTTP, taking turns.

A machine's speed drifts, so each round gives every server the same fresh prompts, and the ratio that is reported is
the median of the rounds' own ratios.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import peer, servers
from benchmarks.servers import Server
from quantmesh import load_tokenizer
from quantmesh_kernels.cpu import instruction_sets

CLIENTS, CLIENT_PROMPT, OUTPUT, LONG_PROMPT = 16, 32, 64, 512

Prompts = Callable[[int], list[int]]


def decode(server: Server, prompt: Prompts) -> float:
    """Two requests that differ only in their output's length, so that the prompt's time cancels."""
    return OUTPUT / (server.complete(prompt(4), OUTPUT + 1) - server.complete(prompt(4), 1))


def prefill(server: Server, prompt: Prompts) -> float:
    return LONG_PROMPT / server.complete(prompt(LONG_PROMPT), 1)


def many_clients(server: Server, prompt: Prompts) -> float:
    """Output tokens over the whole time, prompts included."""
    prompts = [prompt(CLIENT_PROMPT) for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        start = time.perf_counter()
        list(clients.map(lambda each: server.complete(each, OUTPUT), prompts))
        return CLIENTS * OUTPUT / (time.perf_counter() - start)


CASES = {"Decode": decode, f"Prefill, {LONG_PROMPT} tokens": prefill, f"{CLIENTS} clients": many_clients}


def measure(contenders: list[Server], words: list[int], rounds: int) -> dict[str, dict[Server, list[float]]]:
    def prompts(seed: float) -> Prompts:
        chance = random.Random(seed)
        return lambda length: chance.choices(words, k=length)

    for server in contenders:  # touches the weights, and the memory of every slot
        many_clients(server, prompts(-1))
    rates: dict[str, dict[Server, list[float]]] = {case: {server: [] for server in contenders} for case in CASES}
    for turn in range(rounds):
        order = contenders[turn % len(contenders) :] + contenders[: turn % len(contenders)]
        for case, run in CASES.items():
            seed = random.random()
            for server in order:
                rates[case][server].append(run(server, prompts(seed)))
            print(
                f"Round {turn + 1}, {case}:",
                ", ".join(f"{s.name} {r[-1]:.1f}" for s, r in rates[case].items()),
                flush=True,
            )
    return rates


def report(rates: dict[str, dict[Server, list[float]]], contenders: list[Server], file_bytes: int) -> Table:
    ours, *peers = contenders
    table = Table("Tokens/s", *(server.name for server in contenders), "Ratio to the better (range)")
    for case, by_server in rates.items():
        medians = {server: statistics.median(values) for server, values in by_server.items()}
        best = max(peers, key=medians.__getitem__)
        ratios = [a / b for a, b in zip(by_server[ours], by_server[best], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        table.add_row(case, *(f"{rate:.1f}" for rate in medians.values()), spread)
        if CASES[case] is decode:
            table.add_row("  as GB/s of the file", *(f"{rate * file_bytes / 1e9:.1f}" for rate in medians.values()))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a .gguf file; by default, SmolLM2-1.7B as Q4_K_M")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = arguments.model or peer.model_file("1.7B", "Q4_K_M")
    tokenizer = load_tokenizer(model)
    words = sorted(set(range(tokenizer.get_vocab_size())) - tokenizer.get_added_tokens_decoder().keys())

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        contenders = [stack.enter_context(servers.quantmesh(model, arguments.threads, store))]
        for repack in (True, False):
            contenders.append(stack.enter_context(servers.llama_server(model, arguments.threads, CLIENTS, repack)))
        shard_bytes = sum(file.stat().st_size for file in Path(store).glob("*/*"))
        rates = measure(contenders, words, arguments.rounds)

    file_bytes = model.stat().st_size
    print(f"{model.name}, {arguments.threads} threads, {instruction_sets()[0]}; llama.cpp from {peer.RELEASE}")
    Console(width=120).print(report(rates, contenders, file_bytes))
    print(f"The store entry takes {shard_bytes:,} bytes, {shard_bytes / file_bytes:.3f} times the file")


if __name__ == "__main__":
    main()
