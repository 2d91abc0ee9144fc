"""What a replica's supervisor needs of the controller."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import EntryLoader
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_infer.control.ray.spares import SparePool
from quantmesh_protos.options import StoreOptions
from quantmesh_protos.runtime.memory import Memory


@dataclass(frozen=True)
class ControllerContext:
    loaders: Loaders
    entry_loader: EntryLoader
    spares: SparePool
    store_options: StoreOptions
    # On a cluster, a replica reserves the CPUs that it uses. On an embedded Ray, all replicas share them.
    reserves_cpus: bool
    # This saves the state, and tells the gateways.
    publish: Callable[[], None]
    # This counts the ranks that compute on a node's cores while that deployment does.
    count_cpu_ranks: Callable[[str, Deployment], int]
    # This takes a node's id, its memory, and whether a worker has just started there.
    report_memory: Callable[[str, Memory, bool], None]
    # This frees a GPU for that deployment if it can, and tells whether waiting for one makes sense.
    make_gpu_room: Callable[[Deployment], Awaitable[bool]]
