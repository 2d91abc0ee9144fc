"""The other ranks of a model that runs without Ray, as child processes.

    python -m quantmesh_infer.engine.followers ENTRY ADDRESS RANK

A child reads `ModelOptions` as one line of JSON, and ends when its input does.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions


def start_engine(entry: Entry, options: ModelOptions, held: contextlib.ExitStack, draft: Entry | None) -> Engine:
    """Starts every rank, and gives rank 0. Closing `held` ends the others."""
    if options.workers == 1:
        return open_engine(entry, options, draft=draft)
    address = rendezvous.open_rendezvous(None, held)
    comm = rendezvous.join(address, 0, entry.manifest.spec, options)

    def abort_after(child: subprocess.Popen[bytes]) -> None:
        child.wait()
        comm.abort()

    for rank in range(1, options.tensor_parallel_size):
        command = [sys.executable, "-P", "-m", __name__, str(entry.path), address, str(rank)]
        child = held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        held.callback(child.kill)
        assert child.stdin
        child.stdin.write(options.model_dump_json().encode() + b"\n")
        child.stdin.flush()
        threading.Thread(target=abort_after, args=[child], daemon=True).start()
    return open_engine(entry, options, comm, draft=draft)


def _follow(path: str, address: str, rank: str) -> None:
    options, entry = ModelOptions(**json.loads(sys.stdin.readline())), Entry(Path(path))

    def exit_with_parent() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(RuntimeError, QuantmeshError):  # another rank has stopped, and rank 0 says so
        ModelRunner(entry, options, rendezvous.join(address, int(rank), entry.manifest.spec, options)).follow()


if __name__ == "__main__":
    _follow(*sys.argv[1:])
