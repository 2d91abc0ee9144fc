"""A model that is larger than one machine: stages on two nodes, and shards on a disk. It needs root and cgroups v1.

The nodes are network namespaces with one core and a memory limit each, and their link is held to 1 Gbit/s.
"""

import contextlib
import ctypes
import math
import os
import random
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import families, page, peer, random_llama, servers, turns
from benchmarks.servers import Server
from benchmarks.serving import Plan
from tests.support.cluster import ADDRESSES, HEAD, two_nodes
from tests.support.control_groups import forget_cached, limited_memory
from tests.support.server import wait_until

_NODE_BYTES = 4500_000_000
# To compare two stages with one node, the nodes hold both deployments and their caches.
_COMPARING_NODE_BYTES = 9000_000_000
_PROMPT_TOKENS = 4096
_CHUNK_TOKENS = 128
_RPC_PORT = 50052
_GATEWAY_PORT = 8000
# The estimates for more nodes add this delay to each hop.
_NETWORK_SECONDS = 0.5e-3
_LINK_BYTES_PER_SECOND = 125e6
_RESIDUAL_BYTES = 4 * 2048
_EXPERTS = families.Shape(
    "qwen3moe",
    49152,
    {
        "block_count": 24,
        "embedding_length": 2048,
        "feed_forward_length": 6144,
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 768,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
    },
    {"": "Q4_K"},
)


def _on_core(node: int) -> list[str]:
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[node])]


@contextlib.contextmanager
def _cluster(node_bytes: int) -> Iterator[tuple[Any, list[Path]]]:
    """Gives the cluster and its nodes' stores. Meanwhile this thread, and what it starts, is in the head's network."""
    with contextlib.ExitStack() as held:
        limits = [held.enter_context(limited_memory(node_bytes)) for _ in ADDRESSES]
        stores = [Path(held.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))) for _ in ADDRESSES]
        cluster = held.enter_context(two_nodes())
        cluster.limit_link("1gbit")
        for node, (limit, store) in enumerate(zip(limits, stores, strict=True)):
            cluster.start(node, 2 - node, wrapper=[*limit, *_on_core(node)], QUANTMESH_STORE=str(store))
        outside = held.enter_context(open("/proc/thread-self/ns/net", "rb"))
        _enter_network(held.enter_context(open(cluster.network(0), "rb")).fileno())
        held.callback(_enter_network, outside.fileno())
        yield cluster, stores


def _enter_network(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        raise OSError(ctypes.get_errno(), "a network namespace cannot be entered")


def _deploy(cluster: Any, model: Path, name: str, stages: int) -> Server:
    options = ["--served-model-name", name, "--threads", 1, "--pipeline-parallel-size", stages]
    done = cluster.run(
        "quantmesh", "deploy", model, "--ray-address", HEAD, *options, "--speculative-config", "method=none"
    )
    assert done.returncode == 0, done.stderr
    return Server(name, _GATEWAY_PORT, models=(name,))


@contextlib.contextmanager
def _rpc_server(cluster: Any, node: int, port: int) -> Iterator[str]:
    command = [*_on_core(node), *peer.tool("ggml-rpc-server"), "-t", "1", "-H", ADDRESSES[node], "-p", str(port)]
    with subprocess.Popen(
        cluster.inside(node, *command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: f":{port}" in cluster.run("ss", "-ltn", node=node).stdout)
            yield f"{ADDRESSES[node]}:{port}"
        finally:
            process.terminate()


@contextlib.contextmanager
def _llama_rpc(cluster: Any, model: Path) -> Iterator[list[Server]]:
    """Runs llama-server in two ways. It keeps half of the layers, or leaves all to two RPC servers, which overlap."""
    options = f"--offline -t 1 -tb 1 -np {turns.CLIENTS} -kvu -c 6144 --cache-ram 0 -fit off"
    command = [*_on_core(0), *peer.tool("llama-server"), "-m", str(model), *options.split()]
    with (
        _rpc_server(cluster, 1, _RPC_PORT) as remote,
        _rpc_server(cluster, 0, _RPC_PORT + 1) as first,
        _rpc_server(cluster, 1, _RPC_PORT + 2) as second,
        servers.running("llama.cpp, half", [*command, "--rpc", remote, "-ngl", "13"]) as half,
        servers.running(
            "llama.cpp, all", [*command, "--rpc", f"{first},{second}", "-ngl", "99", "-ub", "128"]
        ) as whole,
    ):
        yield [half, whole]


def _rates(case: turns.Case, rivals: Sequence[Server], rounds: int) -> list[list[float]]:
    """Gives each server's rate in each round. They take turns."""
    rates: dict[Server, list[float]] = {server: [] for server in rivals}
    for turn in range(rounds):
        seed = random.random()
        for server in rivals[:: -1 if turn % 2 else 1]:
            rates[server].append(case(server, random.Random(seed), 1))
        print(" ", {server.name: round(values[-1], 1) for server, values in rates.items()}, flush=True)
    return list(rates.values())


def pipeline(plan: Plan) -> str:
    model = peer.model_file("1.7B", "Q4_K_M")
    cases = {
        "One client": turns.decode(64),
        f"{turns.CLIENTS} clients": turns.clients(48),
        f"A prompt of {_PROMPT_TOKENS:,} tokens": turns.prefill(_PROMPT_TOKENS),
    }
    rows = []
    medians = []
    with _cluster(_COMPARING_NODE_BYTES) as (cluster, _), _llama_rpc(cluster, model) as peers:
        two = _deploy(cluster, model, "two", stages=2)
        one = _deploy(cluster, model, "one", stages=1)
        for name, case in cases.items():
            # Short trials warm each server up, and choose the peer's better setting.
            trials = {server: case(server, random.Random(), 4) for server in (two, one, *peers)}
            print(name, {server.name: round(rate, 1) for server, rate in trials.items()}, flush=True)
            rival = max(peers, key=trials.__getitem__)
            by_two, by_one, by_rival = _rates(case, [two, one, rival], plan.rounds)
            rows.append((name, turns.outcome_of(by_two, by_one), turns.outcome_of(by_two, by_rival)))
            medians.append((statistics.median(by_one), statistics.median(by_two)))
    measured = page.table(("1.7B Q4_K_M", "Two stages over one node", "Over llama.cpp's RPC"), rows)
    return f"{measured}\n\n{_estimates(*medians)}"


def _estimates(decode: tuple[float, float], clients: tuple[float, float], prompt: tuple[float, float]) -> str:
    """Each argument has the rate of one node, and that of two stages. The docs state the formulas."""
    software_seconds = max(0, 1 / decode[1] - 1 / decode[0]) / 2
    seconds_per_row = (turns.CLIENTS / clients[0] - 1 / decode[0]) / (turns.CLIENTS - 1)

    def stage_seconds(rows: float) -> float:
        return (1 / decode[0] + (rows - 1) * seconds_per_row) / 2

    def hop_seconds(rows: float) -> float:
        return software_seconds + _NETWORK_SECONDS + rows * _RESIDUAL_BYTES / _LINK_BYTES_PER_SECOND

    def with_clients(count: int, nodes: int) -> float:
        rows = math.ceil(count / nodes)
        return stage_seconds(count) / (stage_seconds(rows) + hop_seconds(rows))

    def with_prompt(nodes: int) -> float:
        chunks = _PROMPT_TOKENS / _CHUNK_TOKENS
        seconds = _CHUNK_TOKENS / prompt[0] / 2
        return chunks * nodes * seconds / ((chunks + nodes - 1) * (seconds + hop_seconds(_CHUNK_TOKENS)))

    rows = []
    for nodes in (2, 4, 16, 64):
        gains = [*(with_clients(count, nodes) for count in (1, turns.CLIENTS, 8 * nodes)), with_prompt(nodes)]
        rows.append((nodes, *(f"{gain:.2f}" if gain < 10 else f"{gain:.0f}" for gain in gains)))
    return page.table(("Nodes, estimated", "One client", "16 clients", "8 clients a node", "That prompt"), rows)


def capacity(_: Plan) -> str:
    with tempfile.TemporaryDirectory(dir=peer.CACHE) as folder, _cluster(_NODE_BYTES) as (cluster, stores):
        model = random_llama.write(Path(folder, "8b.gguf"), random_llama.LLAMA_8B)
        size = model.stat().st_size
        forget_cached(model)
        server = _deploy(cluster, model, "m", stages=2)
        rate = turns.decode(16)(server, random.Random(), 1)
        stored = [sum(file.stat().st_size for file in store.glob("*/rank-*")) for store in stores]
    shares = " and ".join(f"{part / sum(stored):.0%}" for part in stored)
    row = (f"{size / 1e9:.1f} GB", f"{_NODE_BYTES / 1e9:.1f} GB", shares, f"{rate:.1f} tokens/s")
    return page.table(("Llama 3 8B's shapes in Q4_K_M", "Each node's memory", "The nodes store", "One client"), [row])


def paged(plan: Plan) -> str:
    def decode(server: Server, chance: random.Random, divisor: int) -> float:
        # Sampled tokens keep the choice of experts changing, where greedy ones would fall into a loop.
        sampling = {"temperature": 1, "top_k": 1000, "top_p": 1, "min_p": 0}
        times = server.complete(turns.prompt(chance, 4), 65, more=sampling)
        return 64 / (times[-1] - times[0])

    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir=peer.CACHE)))
        model = families.write(_EXPERTS, folder / "experts.gguf")
        size = model.stat().st_size
        threads = str(plan.threads)
        ours = ["env", f"XDG_CACHE_HOME={folder}", *servers.QUANTMESH, "serve", str(model), "--grpc-port", "0"]
        ours += ["--served-model-name", "m", "--threads", threads]
        theirs = [*peer.tool("llama-server"), "-m", str(model), "--offline", "-t", threads, "-c", "640", "--no-repack"]
        rivals = []
        for name, command in (("quantmesh", ours), ("llama.cpp", theirs)):
            forget_cached(model)
            limit = held.enter_context(limited_memory(size * 2 // 3))
            rivals.append(held.enter_context(servers.running(name, [*limit, *command])))
        _rates(decode, rivals, rounds=1)
        outcome = turns.outcome_of(*_rates(decode, rivals, plan.rounds))
    row = (f"{size / 1e9:.1f} GB", f"{size * 2 / 3e9:.1f} GB", outcome)
    return page.table(("Half of Qwen3-30B-A3B's layers, Q4_K", "Memory limit", "Decode over llama-server"), [row])
