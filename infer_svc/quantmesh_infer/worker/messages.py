"""What the controller and a worker's actor send each other through Ray."""

from dataclasses import dataclass, field

from quantmesh_infer.worker.process import ProcessInfo
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.runtime.memory import Memory


@dataclass(frozen=True)
class RankConfig:
    """Turns a spare worker into one rank of a replica."""

    rank: int
    options: ModelOptions
    store_options: StoreOptions
    entry_path: str
    # This is empty without a draft model.
    draft_entry_path: str
    # The ranks of its stage meet at this address. It is empty if there is only one.
    rendezvous_address: str
    # The first rank of a pipeline's stage sends to this address. For any other it is empty.
    next_stage_address: str = field(repr=False)
    # This many ranks, of all models, share the node's cores.
    cpu_ranks: int
    secret: str = field(repr=False)


@dataclass(frozen=True)
class RankInfo:
    """What a rank reports once it has started."""

    # Rank 0 serves `Worker` at this address. The other ranks have none.
    address: str
    vocab_size: int
    max_model_len: int
    kernels: str
    notices: list[str]
    # This is the share of its GPU that the rank needs, if more memory would be of no use to it. Otherwise it is 0.
    gpu_share: float = 0.0


@dataclass(frozen=True)
class Heartbeat:
    """A rank's answer to a health check."""

    process: ProcessInfo
    # What the prefix cache holds counts as available, since it gives way.
    node_memory: Memory
    # This is true if any kernel task, step or command has finished, or a disk was read, since the last heartbeat.
    progressed: bool
    # Only rank 0 knows the last two.
    busy: bool = False
    touched_pages: int = 0
