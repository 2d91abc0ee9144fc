"""Brings the ranks of one stage together, and gives each its communicator.

On one machine they share memory that has no name, so a crash leaves nothing behind. Across machines, the same exchanges
go through `torch.distributed`. That checks nobody, so rank 0 draws a token, which only its replica's ranks are told.
"""

import contextlib
import datetime
import hmac
import mmap
import os
import secrets
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from quantmesh_infer.engine.cache.sizing import MAX_PAGES, span_tokens, step_tokens
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_infer.model.residuals import residual_kind
from quantmesh_kernels.communicator import Communicator, Transfer, communicator_bytes
from quantmesh_kernels.weight import Array
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_infer.engine.ranks.ring import Ring

_PROOF_TIME = datetime.timedelta(minutes=2)
# An idle rank waits in an exchange, and the controller ends one that is stuck.
_FOREVER = datetime.timedelta(days=3650)
# An address is padded to this size when it is sent to the other ranks.
_ADDRESS_BYTES = 512
# Python names this flag of Linux only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
# This holds the store of each process group, since torch does not keep one alive that is written in Python.
_STORES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def open_rendezvous(host: str | None, held: contextlib.ExitStack) -> str:
    """On rank 0, gives the address at which the ranks join until `held` closes. Without a host, all are local.

    The address is a secret. It is a path that only this user can open, or else TOKEN@HOST:PORT.
    """
    if host is None:
        descriptor = os.memfd_create("quantmesh-ranks")
        held.callback(os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"
    # This import is slow, since it brings in torch.
    from quantmesh_infer.engine.ranks import rank_store

    token = secrets.token_hex(32)
    return f"{token}@{rank_store.serve(host, token, held)}"


def open_ring(host: str | None, held: contextlib.ExitStack) -> "Ring":
    """On a stage's first rank, listens for the stage before it until `held` closes. Without a host, that is local."""
    # Only a pipeline pays for importing gRPC.
    from quantmesh_infer.engine.ranks.ring import Ring

    return held.enter_context(contextlib.closing(Ring(host or "127.0.0.1")))


def join_replica(
    address: str, ring: "Ring | None", rank: int, spec: ModelSpec, options: ModelOptions, host: str = ""
) -> RankGroup:
    """Joins as one of a replica's ranks. `address` is its stage's rendezvous, and is empty if it is alone there."""
    stage, rank_in_stage = divmod(rank, options.tensor_parallel_size)
    comm = join(address, rank_in_stage, spec, options, host) if address else None
    return RankGroup(comm, ring, stage, options.pipeline_parallel_size)


def join(address: str, rank: int, spec: ModelSpec, options: ModelOptions, host: str = "") -> Communicator:
    """Joins as one rank of a stage, whose machine has the address `host`."""
    ranks = options.tensor_parallel_size
    size = communicator_bytes(ranks, _exchange_capacity(spec, options))
    is_local = address.startswith("/")
    if is_local:
        with open(address, "r+b") as file:
            file.truncate(size)
            return Communicator(rank, ranks, mmap.mmap(file.fileno(), size))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    comm = Communicator(rank, ranks, memory, _network_transfer(address, rank, ranks, host))
    host_digests = comm.all_gather(np.array(zlib.crc32(host.encode()), np.uint32))
    comm.neighbours = int((host_digests == host_digests[rank]).sum())
    comm.host = host
    return comm


def _exchange_capacity(spec: ModelSpec, options: ModelOptions) -> int:
    """Counts the values that one rank may send in one exchange, which is of activations or of a batch."""
    activations = (step_tokens(options) + span_tokens(spec)) * max(_exchanged_widths(spec))
    # Page tables are nearly all of a large batch.
    page_tables = MAX_PAGES * (1 + min(options.max_num_seqs, 64))
    return activations + page_tables


def _exchanged_widths(spec: ModelSpec) -> Iterator[int]:
    """Yields the number of values for each token in every kind of exchange that the model may make."""
    yield spec.vocab_size
    # A batch may have each projector's result, the residual and the per-layer inputs, and then less than one residual.
    residual = residual_kind(spec).packed_width(spec, len(spec.layers))
    yield (len(spec.vision.projectors) + 1) * spec.hidden_size + residual + len(spec.layers) * spec.layer_inputs.size
    for layer in spec.layers:
        yield layer.attention.heads * layer.attention.head_size
        yield layer.latent_attention.heads * layer.latent_attention.value_size
        yield layer.delta_net.value_heads * layer.delta_net.value_size
        yield layer.mamba.heads * layer.mamba.head_size
        yield layer.experts.latent_size
        yield layer.pooled_attention.output_groups * layer.pooled_attention.output_rank
        yield layer.relative_attention.heads * layer.relative_attention.head_size
        yield len(layer.ngrams.table_sizes) * layer.ngrams.head_size


def join_devices(comm: Communicator, nccl: bool) -> Any:
    """Makes a process group for values on GPUs. Triton's interpreter has them in main memory, and takes Gloo."""
    if not comm.host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    held = contextlib.ExitStack()
    address = open_rendezvous(comm.host or None, held) if comm.rank == 0 else ""
    padded = np.frombuffer(address.encode().ljust(_ADDRESS_BYTES), np.int32)
    address = comm.all_gather(padded)[0].tobytes().decode().strip()
    group = _process_group(address, comm.rank, comm.ranks, comm.host or "127.0.0.1", nccl)
    # NCCL reads the store as late as its first exchange. A local store's descriptor is never closed, because every rank
    # writes to its path when it ends, and by then the number could be another file's.
    if comm.host:
        weakref.finalize(group, held.close)
    return group


def _process_group(address: str, rank: int, ranks: int, host: str, nccl: bool = False) -> Any:
    import torch

    from quantmesh_infer.engine.ranks.rank_store import RankStore

    distributed: Any = torch.distributed
    token, _, store_address = address.rpartition("@")
    store = RankStore(store_address, token) if token else distributed.FileStore(address, -1)
    if nccl:
        # NCCL's sockets admit only those who have read its random id from the store, so its peers need no check.
        group = distributed.ProcessGroupNCCL(store, rank, ranks, distributed.ProcessGroupNCCL.Options())
    else:
        settings = distributed.ProcessGroupGloo._Options()
        settings._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
        settings._timeout = _FOREVER
        group = distributed.ProcessGroupGloo(store, rank, ranks, settings)
        check_peers(group, token or address)
    _STORES[group] = store
    return group


def check_peers(group: Any, token: str) -> None:
    """Has each pair of ranks prove to each other that they know the token, before any value passes between them.

    Gloo gives a peer's place to whoever connects first. A proof holds for one direction of one pair, so it cannot
    be passed on.
    """
    import torch

    def proofs(pairs: Sequence[tuple[int, int]]) -> bytes:
        return b"".join(
            hmac.digest(token.encode(), f"{source} to {target}".encode(), "sha256") for source, target in pairs
        )

    peers = range(group.size())
    sent = torch.frombuffer(bytearray(proofs([(group.rank(), peer) for peer in peers])), dtype=torch.uint8)
    received = torch.zeros_like(sent)
    group.alltoall_base(received, sent, [], []).wait(_PROOF_TIME)
    expected = proofs([(peer, group.rank()) for peer in peers])
    if not hmac.compare_digest(received.numpy().tobytes(), expected):
        raise PermissionError("a process that is no rank of this replica has connected to its ranks")


def _network_transfer(address: str, rank: int, ranks: int, host: str) -> Transfer:
    """Gives the function that fills the other ranks' slots of a communicator, through an all-gather."""
    import torch

    group = _process_group(address, rank, ranks, host)

    def transfer(slots: Array) -> None:
        rows = [torch.from_numpy(row) for row in slots]
        group.allgather([rows], [rows[rank].clone()]).wait()

    return transfer
