"""`run-batch` beside 16 clients of llama-server, on a labelling job whose prompts share an instruction."""

import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import page, peer, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan

_LINES = 128
_INSTRUCTION_TOKENS = 512
_ITEM_TOKENS = 24
_LABEL_TOKENS = 8


def compare(plan: Plan) -> str:
    model = peer.model_file("1.7B", "Q4_K_M")
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(plan.rounds):
        chance = random.Random()
        instruction = turns.prompt(chance, _INSTRUCTION_TOKENS)
        fields = {"model": "m", "max_tokens": _LABEL_TOKENS, "temperature": 0, "ignore_eos": True}
        bodies = [{"prompt": instruction + turns.prompt(chance, _ITEM_TOKENS), **fields} for _ in range(_LINES)]
        with servers.quantmesh(model, plan.threads) as server:
            ours.append(_LINES / _run_batch(server, bodies))
        with servers.llama_server(model, plan.threads, turns.CLIENTS, repack=True) as server:
            theirs.append(_LINES / _run_clients(server, bodies))
        print(f"  {ours[-1]:.2f} and {theirs[-1]:.2f} lines a second", flush=True)
    outcome = turns.outcome_of([60 * rate for rate in ours], [60 * rate for rate in theirs])
    return page.table(("SmolLM2", "Lines a minute, over llama-server"), [("1.7B Q4_K_M", outcome)])


def _run_batch(server: Server, bodies: list[dict[str, Any]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            {"custom_id": str(number), "url": "/v1/completions", "body": body} for number, body in enumerate(bodies)
        ]
        Path(folder, "in").write_text("\n".join(map(json.dumps, lines)))
        command = [*servers.QUANTMESH, "run-batch", "-i", "in", "-o", "out", "--url", f"http://127.0.0.1:{server.port}"]
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        _check([json.loads(line)["response"]["body"] for line in Path(folder, "out").read_text().splitlines()])
    return seconds


def _run_clients(server: Server, bodies: list[dict[str, Any]]) -> float:
    with ThreadPoolExecutor(turns.CLIENTS) as pool:
        began = time.perf_counter()
        replies = list(pool.map(lambda body: server.timed_events("/v1/completions", body)[0][1], bodies))
        seconds = time.perf_counter() - began
    _check(replies)
    return seconds


def _check(replies: list[dict[str, Any]]) -> None:
    if [reply["usage"]["completion_tokens"] for reply in replies] != [_LABEL_TOKENS] * _LINES:
        raise servers.IncompleteError("a server did other work than was asked")
