"""What a team's mesh adds: waking a model, keeping many asleep, adapters in a batch, and embeddings."""

import http.client
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import page, peer, servers, turns
from benchmarks.serving import Plan
from benchmarks.texts import HELD_OUT
from tests.support.server import launch, wait_until
from tests.support.traffic import text

_SETTLE_SECONDS = 7  # Within this time a model falls asleep and the spare workers start.
_SLEEPERS = 20
_IDLE_SECONDS = 10


def _post(server: servers.Server, path: str, body: object) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    reply = connection.getresponse()
    if reply.status != 200:
        sys.exit(f"{server.name}: {reply.read()[:500]!r}")
    return json.loads(reply.read())


def _wake(plan: Plan) -> tuple[str, str]:
    model = peer.model_file("1.7B", "Q4_K_M")
    product_wakes = []
    peer_wakes = []
    chat = {"model": "m", "messages": [{"role": "system", "content": "Hi"}], "max_tokens": 1}

    def first_token(server: servers.Server) -> float:
        time.sleep(_SETTLE_SECONDS)
        start = time.perf_counter()
        _post(server, "/v1/chat/completions", chat)
        return time.perf_counter() - start

    with (
        tempfile.TemporaryDirectory() as folder,
        servers.quantmesh(model, plan.threads, "--min-replicas", "0", "--idle-timeout", "1") as server,
    ):
        Path(folder, "m.gguf").symlink_to(model)
        with servers.llama_router(Path(folder), plan.threads) as router:
            for _ in range(plan.rounds):
                product_wakes.append(first_token(server))
                peer_wakes.append(first_token(router))
                _post(router, "/models/unload", {"model": "m"})
    measured = f"{turns.spread(product_wakes)}; `llama-server`'s router: {turns.spread(peer_wakes)}"
    return "Seconds from a request for the sleeping 1.7B Q4_K_M model to its first token", measured


def _idle_cost(server: Any) -> tuple[float, float]:
    """Gives the MB that all of a mesh's processes hold, and the share of a core that they use."""
    time.sleep(_SETTLE_SECONDS)
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(_IDLE_SECONDS)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    return sum(process.memory_full_info().pss for process in processes) / 1e6, used / _IDLE_SECONDS


def _sleepers() -> tuple[str, str]:
    """Each model has a template of its own, so that they share nothing in the gateway."""
    model = peer.model_file("135M", "Q8_0")
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as store,
        launch(model, "--served-model-name", "m", "--store", store) as server,
    ):
        server.wait().admin("undeploy", "m")
        empty = _idle_cost(server)
        common = {"model": str(model), "min_replicas": 0, "idle_timeout": 1}
        models = [
            common | {"served_model_name": f"m{index}", "chat_template": f"{{{{ {index} }}}}"}
            for index in range(_SLEEPERS)
        ]
        (file := Path(store, "mesh.yaml")).write_text(json.dumps({"models": models}))
        server.admin("apply", file, stderr=subprocess.DEVNULL)
        text(server.url, 1, "m0")
        wait_until(lambda: not any(model["replicas"] for model in server.status()["models"]))
        full = _idle_cost(server)
    measured = f"{full[0] - empty[0]:.0f} MB; {full[1]:.1%} of a core, against {empty[1]:.1%}"
    return f"What {_SLEEPERS} sleeping models and their spares add to an empty mesh", measured


def _adapters(plan: Plan) -> tuple[str, str]:
    from tests.support import adapters, tiny

    with tempfile.TemporaryDirectory() as folder:
        first = adapters.save(peer.smol_folder("1.7B"), Path(folder, "first"), r=16)
        flags = []
        # Each copy has another scale, and so an entry of its own.
        for index in range(4):
            copy = shutil.copytree(first, Path(folder, str(index)))
            tiny.edit_json(copy / "adapter_config.json", lora_alpha=1 + index)
            flags.append(f"--lora-modules=a{index}={copy}")
        with servers.quantmesh(peer.model_file("1.7B", "Q4_K_M"), plan.threads, *flags) as server:
            outcome = turns.compare(
                turns.clients(32), replace(server, models=("a0", "a1", "a2", "a3")), [server], 2 * plan.rounds
            )
    return "16 clients of four adapters of rank 16 on every matrix, against 16 of the base", str(outcome)


def _embeddings(plan: Plan) -> tuple[str, str]:
    from tests.support import embedders

    words = " ".join(HELD_OUT.values()).split()

    def rate(server: servers.Server, chance: random.Random, divisor: int) -> float:
        def passage() -> str:
            start = chance.randrange(len(words) - 64)
            return " ".join(words[start : start + chance.randint(16, 64)])[:400]

        bodies = [
            {"model": "m", "input": [passage() for _ in range(32)], "encoding_format": "base64"}
            for _ in range(8 // divisor)
        ]
        with ThreadPoolExecutor(4) as pool:
            start = time.perf_counter()
            replies = list(pool.map(lambda body: _post(server, "/v1/embeddings", body), bodies))
            return float(sum(reply["usage"]["prompt_tokens"] for reply in replies)) / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        file = embedders.to_gguf(embedders.download(embedders.MINILM), Path(folder, "model.gguf"), "q8_0")
        with (
            servers.quantmesh(file, plan.threads) as product,
            servers.llama_server(file, plan.threads, 1, True, 512, ["--embeddings"]) as one_slot,
            servers.llama_server(file, plan.threads, 4, True, 512, ["--embeddings"]) as four,
        ):
            outcome = turns.compare(rate, product, [one_slot, four], 2 * plan.rounds)
    return "Embeddings of all-MiniLM-L6-v2 as Q8_0, against `llama-server`", str(outcome)


def measure(plan: Plan) -> str:
    rows = []
    for part in (_embeddings, _wake, _adapters, lambda _: _sleepers()):
        rows.append(part(plan))
        print(rows[-1], flush=True)
    return page.table(("", "Measured"), rows)
