"""Serves a model for as long as it is measured, so that it is measured as any other server is."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from quantmesh.mesh.guard_checks import MESH_VARIABLES
from quantmesh.mesh.model_paths import with_whole_paths
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions, MeshOptions

_ADDRESS = re.compile(r"\s*OpenAI API:\s+(\S+)")
# These lines are of no use to someone who only measures the server.
_HIDDEN_LINE = re.compile(r"\S+ request=|Try it:|  curl |  Chat page:|  gRPC:")


@contextlib.contextmanager
def serving(model: DeployOptions, store: str | None) -> Iterator[str]:
    """Runs `quantmesh serve` on free loopback ports, and gives its URL. Its messages go to standard error."""
    # The variables of the user's other meshes must not configure this one, but the store keeps its bound.
    unwanted = MESH_VARIABLES - {"QUANTMESH_STORE_MAX_BYTES"}
    variables = {name: value for name, value in os.environ.items() if name not in unwanted}
    # Exiting unwinds the stack, which ends the server too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The mesh file lies in an empty folder, so that no Hub id is taken for a path beside it.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mesh.json")
        file.write_text(_mesh_file(model, store))
        command = [sys.executable, "-P", "-m", "quantmesh", "serve", "--config", str(file)]
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as server:
            assert server.stdout
            later_messages = threading.Thread(target=_relay, args=[server.stdout])
            try:
                url = _relay(server.stdout)
                later_messages.start()
                if url is None:
                    raise QuantmeshError(f"{model.model} could not be served")
                yield url
            finally:
                server.send_signal(signal.SIGINT)
                server.wait()
                if later_messages.is_alive():
                    later_messages.join()


def _mesh_file(model: DeployOptions, store: str | None) -> str:
    mesh = {
        "port": 0,
        "grpc_port": 0,
        "store": MeshOptions(store=store).store_path,
        # Its random prompts would only evict the user's.
        "prefix_cache_max_bytes": 0,
        "models": [with_whole_paths(model).model_dump(exclude_defaults=True)],
    }
    return json.dumps(mesh)


def _relay(output: IO[str]) -> str | None:
    """Passes the server's messages on, until it names its address or ends."""
    for line in output:
        if match := _ADDRESS.match(line):
            return match[1]
        if not _HIDDEN_LINE.match(line):
            print(line, end="", file=sys.stderr, flush=True)
    return None
