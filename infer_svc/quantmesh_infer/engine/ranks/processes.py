"""Runs ranks as child processes, for a model that runs without Ray.

`LLM` uses these, so that it cannot disturb a Ray that its caller is using. A child gets the entry, the rendezvous
address and its rank as arguments, and its `ModelOptions` and `StoreOptions` as one message of JSON. It ends when its
parent does.
"""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path

from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.runtime.child_process import ChildProcess, ParentConnection


def start_followers(
    program: str, entry: Entry, options: ModelOptions, store_options: StoreOptions | None, held: contextlib.ExitStack
) -> Communicator:
    """Runs the module `program` for every rank but 0, until `held` closes. Gives rank 0's communicator."""
    address = rendezvous.open_rendezvous(None, held)
    comm = rendezvous.join(address, 0, entry.manifest.spec, options)

    def abort_when_ended(child: ChildProcess) -> None:
        child.wait()
        comm.abort()

    for rank in range(1, options.tensor_parallel_size):
        child = held.enter_context(ChildProcess(program, str(entry.path), address, str(rank)))
        child.send(json.dumps([options.model_dump(), store_options and store_options.model_dump()]).encode())
        threading.Thread(target=abort_when_ended, args=[child], daemon=True).start()
    return comm


def join_parent() -> tuple[Entry, ModelOptions, StoreOptions | None, Communicator]:
    """In a child of `start_followers`, reads what it is to run and joins the other ranks."""
    entry_path, address, rank = sys.argv[1:]
    parent = ParentConnection()
    model_values, store_values = json.loads(parent.receive())
    options = ModelOptions(**model_values)
    store_options = StoreOptions(**store_values) if store_values else None
    parent.on_hang_up(lambda: os._exit(0))
    entry = Entry(Path(entry_path))
    return entry, options, store_options, rendezvous.join(address, int(rank), entry.manifest.spec, options)
