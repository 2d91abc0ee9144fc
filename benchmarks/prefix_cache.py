"""The prefix cache in the store: what a restore saves, what writing costs, and agents' conversations over a restart."""

import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import page, peer, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan

# With its one token of output, this fills the model's context.
_LONG_PROMPT = 8191
_COST_ROUNDS = 15

_CONVERSATIONS = 8
_TURNS = 20
# Each conversation begins with these tokens of instructions that all share, and with these of its own.
_SHARED_TOKENS = 1000
_TASK_TOKENS = 1000
# Each turn adds a reply, and a tool's result.
_REPLY_TOKENS = 16
_RESULT_TOKENS = 100
_CONTEXT = 4608

_Start = Callable[[], contextlib.AbstractContextManager[Server]]


def restore(plan: Plan) -> str:
    model = peer.model_file("1.7B", "Q4_K_M")
    rows = []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        prompt = turns.prompt(random.Random(), _LONG_PROMPT)
        with servers.quantmesh(model, plan.threads, store=store) as server:
            cold = server.complete(prompt, 1)[0]
            after_sleep = []
            for _ in range(plan.rounds):
                server.sleep_and_wake()
                after_sleep.append(server.complete(prompt, 1, len(prompt))[0])
        after_restart = []
        for _ in range(plan.rounds):
            with servers.quantmesh(model, plan.threads, store=store) as server:
                after_restart.append(server.complete(prompt, 1, len(prompt))[0])
    for name, seconds in (("After a sleep", after_sleep), ("After a restart", after_restart)):
        sooner = turns.spread([cold / value for value in seconds])
        rows.append((name, f"{cold:.1f} s", f"{statistics.median(seconds):.2f} s", sooner))
    return page.table((f"1.7B Q4_K_M, {_LONG_PROMPT:,} tokens", "Cold", "From the store", "Times sooner"), rows)


def cost(plan: Plan) -> str:
    rows = []
    for size, kind, tokens in (("1.7B", "Q4_K_M", 512), ("135M", "Q8_0", 2048)):
        model = peer.model_file(size, kind)
        with (
            servers.quantmesh(model, plan.threads) as writing,
            servers.quantmesh(model, plan.threads, "--prefix-cache-max-bytes", "0") as plain,
        ):
            cases = (turns.prefill(tokens), turns.decode(tokens // 8))
            rows.append((f"{size} {kind}", *(turns.compare(case, writing, [plain], _COST_ROUNDS) for case in cases)))
    return page.table(("With the store over without it", "Prefill", "Decode"), rows)


class _Replay:
    """One server's run through the conversations. Its replies are not fed back, so all servers get the same prompts."""

    def __init__(self, start: _Start, saves_slots: bool = False) -> None:
        self.start = start
        self.saves_slots = saves_slots
        self.seconds = 0.0

    def run(self, prompts_by_turn: Sequence[Sequence[list[int]]], is_first_half: bool) -> None:
        with self.start() as server:
            if self.saves_slots and not is_first_half:
                # A client has to wait for this before its first token.
                start_time = time.perf_counter()
                _for_each_slot(server, "restore")
                self.seconds += time.perf_counter() - start_time
            for prompts in prompts_by_turn:
                for slot, prompt in enumerate(prompts):
                    more = {"id_slot": slot} if self.saves_slots else {}
                    self.seconds += server.complete(prompt, _REPLY_TOKENS, len(prompt), more=more)[0]
            if self.saves_slots and is_first_half:
                _for_each_slot(server, "save")


def _for_each_slot(server: Server, action: str) -> None:
    for slot in range(_CONVERSATIONS):
        server.timed_events(f"/slots/{slot}?action={action}", {"filename": f"slot-{slot}"})


def _prompts_by_turn() -> Iterator[list[list[int]]]:
    chance = random.Random()
    shared = turns.prompt(chance, _SHARED_TOKENS)
    prompts = [[*shared, *turns.prompt(chance, _TASK_TOKENS)] for _ in range(_CONVERSATIONS)]
    for _ in range(_TURNS):
        yield prompts
        prompts = [[*prompt, *turns.prompt(chance, _REPLY_TOKENS + _RESULT_TOKENS)] for prompt in prompts]


def agents(plan: Plan) -> str:
    model = peer.model_file("135M", "Q8_0")
    prompts_by_turn = list(_prompts_by_turn())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store, tempfile.TemporaryDirectory(dir="/dev/shm") as slots:
        by_hand = ["-np", str(_CONVERSATIONS), "-c", str(_CONVERSATIONS * _CONTEXT), "--slot-save-path", slots]
        replays = {
            "quantmesh": _Replay(lambda: servers.quantmesh(model, plan.threads, store=store)),
            "llama-server, default settings": _Replay(lambda: _llama_server(model, plan)),
            "llama-server, slots saved by hand": _Replay(lambda: _llama_server(model, plan, *by_hand), True),
        }
        middle = _TURNS // 2
        for half, is_first_half in ((prompts_by_turn[:middle], True), (prompts_by_turn[middle:], False)):
            for name, replay in replays.items():
                replay.run(half, is_first_half)
                print(f"  {name}: {replay.seconds:.1f} s so far", flush=True)
    ours = replays["quantmesh"].seconds
    rows = [(name, f"{replay.seconds:.1f} s", f"{replay.seconds / ours:.2f}") for name, replay in replays.items()]
    return page.table(("135M Q8_0", "All first tokens", "Over quantmesh"), rows)


def _llama_server(model: Path, plan: Plan, *more: str) -> contextlib.AbstractContextManager[Server]:
    threads = str(plan.threads)
    command = [*peer.tool("llama-server"), "-m", str(model), "--offline", "-t", threads, "-tb", threads, *more]
    return servers.running("llama.cpp", command)
