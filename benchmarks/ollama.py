"""quantmesh beside the `ollama` that is on the PATH, on one GGUF file, with the workload of `quantmesh bench`."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import page, peer, servers, turns
from benchmarks.serving import COLUMNS, Plan
from quantmesh.bench import rates
from quantmesh.bench.endpoint import Endpoint
from tests.support.server import wait_until

_LOAD = rates.Load(input_len=512, output_len=32, max_concurrency=turns.CLIENTS, rounds=1)


def _endpoint(port: int) -> Endpoint:
    """Ollama cannot go past an end token, and applies the chat template on every route. So both get such requests."""
    return Endpoint(f"http://127.0.0.1:{port}/v1", model="m", is_chat=True, ignores_eos=False)


@contextlib.contextmanager
def _ollama(model: Path, threads: int) -> Iterator[tuple[Endpoint, str]]:
    """Serves the file from a home folder of its own, with a slot for each client. Gives its version too."""
    port = servers.free_port()
    with tempfile.TemporaryDirectory() as home:
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(turns.CLIENTS),
            "OLLAMA_CONTEXT_LENGTH": "640",
            "OLLAMA_KEEP_ALIVE": "-1",
        }

        def run(*arguments: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(["ollama", *arguments], env=variables, cwd=home, capture_output=True, text=True)

        Path(home, "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread {threads}\n")
        quiet = subprocess.DEVNULL
        with subprocess.Popen(["ollama", "serve"], env=variables, stdout=quiet, stderr=quiet) as process:
            try:
                wait_until(lambda: run("list").returncode == 0, pause=0.2)
                run("create", "m").check_returncode()
                yield _endpoint(port), run("--version").stdout.split()[-1]
            finally:
                process.terminate()


def compare(plan: Plan) -> str:
    model = peer.model_file("1.7B", "Q4_K_M")
    outcomes = []
    with servers.quantmesh(model, plan.threads) as server, _ollama(model, plan.threads) as (rival, version):
        endpoints = [_endpoint(server.port), rival]
        for endpoint in endpoints:
            endpoint.complete("Hello", 4)
        for case in rates.CASES.values():
            rounds = [[case(endpoint, _LOAD) for endpoint in endpoints] for _ in range(plan.rounds)]
            outcomes.append(turns.outcome_of(*zip(*filter(all, rounds), strict=True)))
    return page.table((f"Beside Ollama {version}", *COLUMNS), [("1.7B Q4_K_M", *outcomes)])
