"""Brings the ranks of one replica together, and gives each its communicator.

On one machine they share memory that has no name, so a crash leaves nothing behind. Across machines, the same exchanges
go through `torch.distributed`.
"""

import datetime
import mmap
import os
import socket
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from quantmesh_infer.engine.sizing import MAX_PAGES, step_tokens
from quantmesh_kernels.communicator import Communicator, Transfer, communicator_bytes
from quantmesh_kernels.weight import Array
from quantmesh_protos.channels import join_address
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec

_JOIN_TIME = datetime.timedelta(minutes=2)
_FOREVER = datetime.timedelta(days=3650)  # an idle rank waits in an exchange; the controller ends a stuck one


def open_rendezvous(host: str | None) -> tuple[int, str]:
    """Gives rank 0 a descriptor to keep, and the address at which the others join. Without a host, all are local."""
    if host is None:
        descriptor = os.memfd_create("quantmesh-ranks")
        return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address = join_address(host, listener.getsockname()[1])
    return listener.detach(), address


def join(
    address: str, rank: int, spec: ModelSpec, options: ModelOptions, host: str = "", descriptor: int = -1
) -> Communicator:
    """Joins as one rank. `host` is its own address, and `descriptor` is what rank 0 got from `open_rendezvous`."""
    ranks, tokens = options.tensor_parallel_size, step_tokens(options)
    widest = max(_exchanged_widths(spec))
    page_tables = MAX_PAGES * (1 + min(options.max_num_seqs, 64))  # they are nearly all of a large batch
    size = communicator_bytes(ranks, tokens * widest + page_tables)
    if not address.startswith("/"):
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000))
        comm = Communicator(rank, ranks, memory, _connect(address, rank, ranks, host, descriptor))
        machines = comm.all_gather(np.array(zlib.crc32(host.encode()), np.uint32))
        comm.neighbours, comm.host = int((machines == machines[rank]).sum()), host
        return comm
    with open(address, "r+b") as file:
        file.truncate(size)
        return Communicator(rank, ranks, mmap.mmap(file.fileno(), size))


def _exchanged_widths(spec: ModelSpec) -> Iterator[int]:
    yield from (spec.hidden_size, spec.vocab_size, len(spec.layers) * spec.layer_inputs.size)
    for layer in spec.layers:
        yield layer.attention.heads * layer.attention.head_size
        yield layer.latent_attention.heads * layer.latent_attention.value_size
        yield layer.delta_net.value_heads * layer.delta_net.value_size
        yield layer.mamba.heads * layer.mamba.head_size
        yield layer.experts.latent_size


def join_devices(comm: Communicator, nccl: bool) -> Any:
    """Makes a process group for values on GPUs. Triton's interpreter has them in main memory, and takes Gloo."""
    host = comm.host or "127.0.0.1"
    if not comm.host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    descriptor, own = open_rendezvous(host) if comm.rank == 0 else (-1, "")
    address = comm.all_gather(np.frombuffer(own.encode().ljust(256), np.int32))[0].tobytes().decode().strip()
    return _process_group(address, comm.rank, comm.ranks, host, descriptor, nccl)


def _process_group(address: str, rank: int, ranks: int, host: str, descriptor: int, nccl: bool = False) -> Any:
    import torch

    distributed: Any = torch.distributed
    leader, _, port = address.rpartition(":")
    # Given a socket, the store does not listen on every interface.
    listening = {"master_listen_fd": descriptor} if rank == 0 else {}
    store = distributed.TCPStore(
        leader.strip("[]"), int(port), ranks, rank == 0, _JOIN_TIME, use_libuv=False, **listening
    )
    if nccl:
        return distributed.ProcessGroupNCCL(store, rank, ranks, distributed.ProcessGroupNCCL.Options())
    settings = distributed.ProcessGroupGloo._Options()
    settings._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
    settings._timeout = _FOREVER
    return distributed.ProcessGroupGloo(store, rank, ranks, settings)


def _connect(address: str, rank: int, ranks: int, host: str, descriptor: int) -> Transfer:
    import torch

    group = _process_group(address, rank, ranks, host, descriptor)

    def transfer(slots: Array) -> None:
        rows = [torch.from_numpy(row) for row in slots]
        group.allgather([rows], [rows[rank].clone()]).wait()

    return transfer
