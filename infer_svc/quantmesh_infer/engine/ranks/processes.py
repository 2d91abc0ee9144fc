"""Runs ranks as child processes, for a model that runs without Ray.

`LLM` uses these, so that it cannot disturb a Ray that its caller is using. A child gets the entry, its stage's
rendezvous and its rank as arguments, and its `ModelOptions` and `StoreOptions` as one message of JSON. It ends when its
parent does.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, ParentConnection

if TYPE_CHECKING:
    from quantmesh_infer.engine.ranks.ring import Ring


def start_followers(
    program: str, entry: Entry, options: ModelOptions, store_options: StoreOptions | None, held: contextlib.ExitStack
) -> RankGroup:
    """Runs the module `program` for every rank but 0, until `held` closes. Gives rank 0's connection to them."""
    stage_size = options.tensor_parallel_size
    stages = options.pipeline_parallel_size
    addresses = [rendezvous.open_rendezvous(None, held) if stage_size > 1 else "" for _ in range(stages)]
    children = []
    for rank in range(1, options.world_size):
        child = held.enter_context(ChildProcess(program, str(entry.path), addresses[rank // stage_size], str(rank)))
        child.send(json.dumps([options.model_dump(), store_options and store_options.model_dump()]).encode())
        children.append(child)
    ring = _form_ring(children[stage_size - 1 :: stage_size], held) if stages > 1 else None
    ranks = rendezvous.join_replica(addresses[0], ring, 0, entry.manifest.spec, options)

    def abort_when_ended(child: ChildProcess) -> None:
        child.wait()
        ranks.abort()

    for child in children:
        threading.Thread(target=abort_when_ended, args=[child], daemon=True).start()
    return ranks


def _form_ring(first_ranks: Sequence[ChildProcess], held: contextlib.ExitStack) -> "Ring":
    """Has each later stage's first rank say where it listens, and tells it where the next one does."""
    ring = rendezvous.open_ring(None, held)
    try:
        addresses = [child.receive().decode() for child in first_ranks]
    except ChildDiedError as death:
        raise InternalError(f"the process of one of the model's stages {death}") from None
    ring.connect(addresses[0])
    for child, next_address in zip(first_ranks, [*addresses[1:], ring.address], strict=True):
        child.send(next_address.encode())
    return ring


def join_parent(held: contextlib.ExitStack) -> tuple[Entry, ModelOptions, StoreOptions | None, RankGroup]:
    """In a child of `start_followers`, reads what it is to run and joins the other ranks."""
    entry_path, address, rank = sys.argv[1:]
    parent = ParentConnection()
    model_values, store_values = json.loads(parent.receive())
    options = ModelOptions(**model_values)
    store_options = StoreOptions(**store_values) if store_values else None
    ring = None
    if int(rank) % options.tensor_parallel_size == 0:
        ring = rendezvous.open_ring(None, held)
        parent.send(ring.address.encode())
        ring.connect(parent.receive().decode())
    parent.on_hang_up(lambda: os._exit(0))
    entry = Entry(Path(entry_path))
    ranks = rendezvous.join_replica(address, ring, int(rank), entry.manifest.spec, options)
    return entry, options, store_options, ranks
