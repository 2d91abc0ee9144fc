"""What one step costs: by its number of tokens, and in a model of machines with more cores."""

import contextlib
import heapq
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from unittest import mock

from benchmarks import page, peer, turns
from benchmarks.serving import Plan
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.native_engine import NativeEngine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_kernels import cpu
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import SamplingParams, to_message
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.worker_pb2 import Group, Submit

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)
_CONTEXT = 128
_CORES = (8, 32, 64)
# Assumed for a loop on many cores: waking the threads and hearing from the last, and each one's turn at the counter.
_LOOP_SECONDS = 1e-6
_THREAD_SECONDS = 5e-8
_SAMPLERS = 8
# The clients, each one's prompt, and whether the step comes after that.
_CASES = {"Decode": (1, 16, True), "Decode, 16 clients": (16, 2, True), "Prefill, 256 tokens": (1, 256, False)}

T = TypeVar("T")


@contextlib.contextmanager
def _entry() -> Iterator[tuple[Entry, ModelOptions]]:
    options = ModelOptions(model=str(peer.model_file("1.7B", "Q4_K_M")), speculative_config={"method": "none"})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        yield pipeline.ensure_entry(options, Store(store), lambda *_: None)[0], options


def curve(plan: Plan) -> str:
    """Times steps of one sequence that want every token's logits, as those with a draft do."""
    with _entry() as (entry, options):
        runner = ModelRunner(entry, options.model_copy(update={"threads": plan.threads}))

    def seconds(start: int, count: int) -> float:
        tokens = turns.prompt(random.Random(), count)
        began = time.perf_counter()
        runner.run(make_batch(tokens, [Segment(start, count, [PageTable(range(16))])], range(count)))
        return time.perf_counter() - began

    seconds(0, _CONTEXT)
    rounds = [[seconds(_CONTEXT, count) for count in _COUNTS] for _ in range(5 * plan.rounds)]
    costs = [f"{statistics.median(times[index] / times[0] for times in rounds):.2f}" for index in range(len(_COUNTS))]
    single_token = statistics.median(times[0] for times in rounds)
    return page.table(("Tokens", *map(str, _COUNTS)), [(f"Cost, in steps of {1000 * single_token:.0f} ms", *costs)])


def _loop_seconds(tasks: Sequence[float], cores: int) -> float:
    """Gives each task to the core that is free first."""
    free = [0.0] * cores
    for seconds in tasks:
        heapq.heapreplace(free, free[0] + seconds)
    return max(free) + (_LOOP_SECONDS + cores * _THREAD_SECONDS if len(tasks) > 1 else 0)


def add_requests(engine: NativeEngine, count: int, length: int, params: SamplingParams) -> None:
    for name in range(count):
        group = Group(prompts=[TokenIds(ids=turns.prompt(random.Random(), length))], sampling=to_message(params))
        engine.add(name, RequestGroup(group, engine.vocab_size), Submit(seed=name))


class _Trace(NamedTuple):
    """One step, in seconds."""

    loops: list[list[float]]  # The time of each task in each parallel loop.
    sampling: list[float]  # The time to sample each request.
    rest: float  # Python, and the native code between loops

    @property
    def serial(self) -> float:
        return self.rest + sum(tasks[0] for tasks in (*self.loops, self.sampling) if len(tasks) == 1)

    def speed_up(self, cores: int) -> float:
        modelled = sum(_loop_seconds(tasks, cores) for tasks in self.loops) + _loop_seconds(self.sampling, _SAMPLERS)
        return (self.rest + sum(map(sum, (*self.loops, self.sampling)))) / (self.rest + modelled)


def _trace(engine: NativeEngine, pool: cpu.Pool, clients: int, length: int, decodes: bool) -> _Trace:
    add_requests(engine, clients, length, SamplingParams(top_p=0.95, temperature=0.7, max_tokens=99))
    for _ in range(2 * decodes):
        while len(engine.step()) < clients:
            pass
    sampling: list[float] = []
    with mock.patch.object(engine._sampler, "_sample_chunk", timed(engine._sampler._sample_chunk, sampling)):
        pool.trace = []
        began = time.perf_counter()
        engine.step()
        seconds = time.perf_counter() - began
        loops = pool.trace
    for name in range(clients):
        engine.abort(name)
    return _Trace(loops, sampling, seconds - sum(map(sum, (*loops, sampling))))


def timed(work: Callable[..., T], times: list[float]) -> Callable[..., T]:
    def run(*arguments: object) -> T:
        began = time.perf_counter()
        result = work(*arguments)
        times.append(time.perf_counter() - began)
        return result

    return run


def many_cores(plan: Plan) -> str:
    """One thread runs and times the tasks that a step would have on more cores. The model then deals them out."""
    traces: dict[tuple[str, int], _Trace] = {}
    with _entry() as (entry, options):
        for cores in _CORES:
            pool = cpu.Pool(cores)
            pool.trace = []
            with mock.patch.object(cpu, "Pool", return_value=pool):
                engine = NativeEngine(ModelRunner(entry, options.model_copy(update={"threads": cores})), options)
            engine._sampler._pool = ThreadPoolExecutor(1)
            for name, case in _CASES.items():
                rounds = (_trace(engine, pool, *case) for _ in range(plan.rounds))
                # The best round is the least disturbed one.
                traces[name, cores] = max(rounds, key=lambda trace: trace.speed_up(_CORES[-1]))
    rows = []
    for name in _CASES:
        widest = traces[name, _CORES[-1]]
        shared = [tasks for tasks in widest.loops if len(tasks) > 1]
        smallest = min(map(statistics.median, shared))
        speed_ups = (f"{traces[name, cores].speed_up(cores):.1f}" for cores in _CORES)
        rows.append((name, len(shared), f"{smallest * 1e6:.1f} µs", f"{widest.serial * 1e3:.1f} ms", *speed_ups))
    header = ("1.7B Q4_K_M", "Barriers", "Smallest tasks", "Serial time", *(f"{cores} cores" for cores in _CORES))
    return page.table(header, rows)
