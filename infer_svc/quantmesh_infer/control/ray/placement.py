"""Reserves a replica's resources in a placement group, and finds out which nodes and GPUs those are.

A model's share of a GPU is one of those resources. Ray cannot move a running actor into a group, so workers run
beside their group and not in it. That lets a warm spare become a worker of any model.

A pipeline on CPUs is there to use the memory of several nodes, so each of its stages is one bundle, and those are
spread. Otherwise each worker has a bundle, and they are packed.
"""

import contextlib
import functools
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantmesh_infer.control.ray.ranks import RankLostError, await_ranks
from quantmesh_infer.control.ray.records import NAMESPACE
from quantmesh_infer.control.ray.watchdog import START_SECONDS
from quantmesh_infer.worker.process import WorkerSlot
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import retry

_GROUP_PREFIX = f"{NAMESPACE}/"

# Ray keeps this many decimal digits of a fractional resource.
_SHARE_DIGITS = 4

# NCCL needs a GPU for each rank, and Ray never gives one GPU to two shares of more than half.
_EXCLUSIVE_GPU_SHARE = 0.5001

# An embedded Ray does not ration CPUs, but a bundle may not be empty.
_NOMINAL_CPUS = 0.001

# A group that fits is placed within milliseconds, so the polling starts fast and then slows down.
_POLL_DELAY = retry.Backoff(first=0.003, longest=0.5)


def gpus_per_worker(options: ModelOptions) -> float:
    """Returns the GPUs, or the share of one, that a worker reserves."""
    if options.device != "cuda":
        return 0
    if options.world_size > options.workers:
        # vLLM's further ranks are this worker's children.
        return options.world_size
    least = _EXCLUSIVE_GPU_SHARE if options.workers > 1 else 10**-_SHARE_DIGITS
    return max(least, round(options.gpu_memory_utilization, _SHARE_DIGITS))


def reserved_replicas() -> set[str]:
    """Returns the names of the replicas that have a placement group."""
    groups = ray.util.placement_group_table().values()
    names = [group["name"] for group in groups if group["state"] != "REMOVED"]
    return {name.removeprefix(_GROUP_PREFIX) for name in names if name.startswith(_GROUP_PREFIX)}


def release(replica_name: str) -> None:
    """Removes a replica's placement group, if it has one."""
    with contextlib.suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(_GROUP_PREFIX + replica_name))


class Placement:
    """One replica's placement group, which is found or made. While it is pending, Ray's autoscaler sees its demand."""

    def __init__(self, replica_name: str, options: ModelOptions, reserves_cpus: bool) -> None:
        self._opens_card = options.device == "cuda" and options.engine == "native"
        cpus_per_rank = (options.threads or 1) if reserves_cpus else _NOMINAL_CPUS
        spreads = options.pipeline_parallel_size > 1 and options.device != "cuda"
        bundles = options.pipeline_parallel_size if spreads else options.workers
        self._workers_per_bundle = options.workers // bundles
        bundle = {"CPU": cpus_per_rank * (options.world_size // bundles)}
        if gpus := gpus_per_worker(options):
            bundle["GPU"] = gpus
        self._group = _ensure_group(_GROUP_PREFIX + replica_name, [bundle] * bundles, "SPREAD" if spreads else "PACK")

    @property
    def gpus_per_worker(self) -> float:
        return float(self._group.bundle_specs[0].get("GPU", 0))

    @property
    def lacks_room(self) -> bool:
        """Whether Ray has tried to place the group and could not. On a busy machine, Ray may not have tried yet."""
        return self._describe()["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")

    def nodes(self) -> list[str]:
        """Returns the node of each worker that is placed."""
        return [node_id for _, node_id in self._worker_bundles()]

    async def wait(self, timeout: float) -> bool:
        """Waits for up to `timeout` seconds, and tells whether the group has its resources."""
        return await retry.wait_until(
            lambda: self._describe()["state"] == "CREATED", delay=_POLL_DELAY, timeout=timeout
        )

    def describe_demand(self) -> str:
        bundles = self._group.bundle_specs
        resource = "GPU" if self.gpus_per_worker else "CPU"
        wanted = f"{len(bundles)} x {bundles[0][resource]:g} {resource}"
        free = ray.available_resources().get(resource, 0)
        total = ray.cluster_resources().get(resource, 0)
        return f"it wants {wanted}, and {free:g} of the cluster's {total:g} are free"

    async def slots(self) -> list[WorkerSlot]:
        """Returns each rank's slot. Call it once the group is placed."""
        bundles = self._worker_bundles()
        nodes = [node_id for _, node_id in bundles]
        if len(nodes) < self._group.bundle_count * self._workers_per_bundle:
            raise RankLostError(0, "was lost with its node")
        if not self.gpus_per_worker:
            return [WorkerSlot(node_id) for node_id in nodes]

        calls = [self._find_gpus(bundle, node_id) for bundle, node_id in bundles]
        gpus_by_rank = await await_ranks(START_SECONDS, calls)
        gpus_by_node: dict[str, list[str]] = {node_id: [] for node_id in nodes}
        for node_id, gpus in zip(nodes, gpus_by_rank, strict=True):
            gpus_by_node[node_id] += gpus
        return [
            WorkerSlot(node_id, tuple(gpus), tuple(gpus_by_node[node_id]), self._opens_card)
            for node_id, gpus in zip(nodes, gpus_by_rank, strict=True)
        ]

    def _worker_bundles(self) -> list[tuple[int, str]]:
        """Gives each placed worker's bundle and node. A node's ranks are neighbours, so that they can form stages."""
        placed = [pair for pair in sorted(self._describe()["bundles_to_node_id"].items()) if pair[1]]
        nodes = [node_id for _, node_id in placed]
        placed.sort(key=lambda pair: nodes.index(pair[1]))
        return [pair for pair in placed for _ in range(self._workers_per_bundle)]

    def _describe(self) -> dict[str, Any]:
        table: dict[str, Any] = ray.util.placement_group_table(self._group)
        return table

    async def _find_gpus(self, bundle: int, node_id: str) -> list[str]:
        """Returns the ids of a bundle's GPUs, or none if its node has only one.

        Ray tells the ids only to a process inside the bundle, and that process takes time to start.
        """
        if any(node["NodeID"] == node_id and node["Resources"].get("GPU") == 1 for node in ray.nodes()):
            return []
        in_bundle = PlacementGroupSchedulingStrategy(self._group, bundle)
        task = _gpu_ids_task().options(num_cpus=0, num_gpus=self.gpus_per_worker, scheduling_strategy=in_bundle)
        return sorted(map(str, await task.remote()))


def _ensure_group(name: str, bundles: list[dict[str, float]], strategy: str) -> Any:
    try:
        return ray.util.get_placement_group(name)
    except ValueError:
        return ray.util.placement_group(bundles, strategy=strategy, name=name, lifetime="detached")


@functools.cache
def _gpu_ids_task() -> Any:
    def gpu_ids() -> list[Any]:
        return list(ray.get_gpu_ids())

    # The task opens no GPU, so Ray may use its process again.
    return ray.remote(max_calls=0)(gpu_ids)
