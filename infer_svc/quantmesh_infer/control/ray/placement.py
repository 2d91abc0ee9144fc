"""Reserves a replica's resources in a placement group, and finds out which nodes and cards those are.

Ray cannot move an actor into a group, so workers run beside theirs. That lets a warm spare become any of them.
"""

import asyncio
import functools
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantmesh_infer.control.ray import cluster, ranks
from quantmesh_infer.control.ray.watchdog import START_SECONDS
from quantmesh_infer.worker.process import Seat
from quantmesh_protos.options import ModelOptions

_SHARE_DIGITS = 4  # That Ray keeps of a fraction.
_OVER_HALF = 0.5001
_UNRESERVED_CPUS = 0.001


def gpus_per_worker(options: ModelOptions) -> float:
    """Gives the cards, or the share of one, that a worker reserves."""
    if options.device != "cuda":
        return 0
    if options.tensor_parallel_size > options.workers:  # vLLM's further ranks are this worker's children.
        return options.tensor_parallel_size
    # NCCL needs a card for each rank, and Ray never gives one card to two shares of more than half.
    least = _OVER_HALF if options.workers > 1 else 10**-_SHARE_DIGITS
    return max(least, round(options.gpu_memory_utilization, _SHARE_DIGITS))


class Placement:
    """One replica's placement group. While that is pending, Ray's autoscaler sees its demand."""

    def __init__(self, name: str, options: ModelOptions, reserves_cpus: bool) -> None:
        self._name = name
        self._opens_card = options.device == "cuda" and options.engine == "native"
        cpus = (options.threads or 1) if reserves_cpus else _UNRESERVED_CPUS
        bundle = {"CPU": cpus * (options.tensor_parallel_size // options.workers)}
        if gpus := gpus_per_worker(options):
            bundle["GPU"] = gpus
        self._group = cluster.reserve(name, [bundle] * options.workers)

    @property
    def gpus_per_worker(self) -> float:
        return float(self._group.bundle_specs[0].get("GPU", 0))

    def nodes(self) -> list[str]:
        """Gives the node of each bundle that is placed."""
        placed = self._table()["bundles_to_node_id"]
        return [placed[bundle] for bundle in sorted(placed) if placed[bundle]]

    async def wait(self, seconds: float) -> bool:
        """Waits for up to that long, and tells whether the group has its resources."""
        start = time.monotonic()
        while self._table()["state"] != "CREATED":
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            await asyncio.sleep(min(0.5, 0.003 + waited / 4))
        return True

    @property
    def lacks_room(self) -> bool:
        """Whether Ray has tried to place it and could not. On a busy machine, it may merely not have got to it."""
        return self._table()["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")

    def describe_demand(self) -> str:
        bundles = self._group.bundle_specs
        kind = "GPU" if self.gpus_per_worker else "CPU"
        free = ray.available_resources().get(kind, 0)
        total = ray.cluster_resources().get(kind, 0)
        return (
            f"it wants {len(bundles)} x {bundles[0][kind]:g} {kind}, and {free:g} of the cluster's {total:g} are free"
        )

    async def seats(self) -> list[Seat]:
        """Gives each rank's seat, once the group is placed."""
        nodes = self.nodes()
        if len(nodes) < self._group.bundle_count:
            raise ranks.RankLostError(0, "was lost with its node")
        if not self.gpus_per_worker:
            return [Seat(node) for node in nodes]
        gpus = await ranks.ask_all(START_SECONDS, [self._ask_gpus(rank, node) for rank, node in enumerate(nodes)])
        seats = []
        for node, ids in zip(nodes, gpus, strict=True):
            on_node = [gpu for other, other_ids in zip(nodes, gpus, strict=True) if other == node for gpu in other_ids]
            seats.append(Seat(node, tuple(ids), tuple(on_node), self._opens_card))
        return seats

    def release(self) -> None:
        cluster.release(self._name)

    def _table(self) -> dict[str, Any]:
        table: dict[str, Any] = ray.util.placement_group_table(self._group)
        return table

    async def _ask_gpus(self, rank: int, node_id: str) -> list[str]:
        """Ray names a bundle's cards only to a process in it, which takes time to start. One card needs no name."""
        if any(node["NodeID"] == node_id and node["Resources"].get("GPU") == 1 for node in ray.nodes()):
            return []
        bundle = PlacementGroupSchedulingStrategy(self._group, rank)
        task = _gpu_ids_task().options(num_cpus=0, num_gpus=self.gpus_per_worker, scheduling_strategy=bundle)
        return sorted(map(str, await task.remote()))


@functools.cache
def _gpu_ids_task() -> Any:
    def gpu_ids() -> list[Any]:
        return list(ray.get_gpu_ids())

    return ray.remote(max_calls=0)(gpu_ids)  # It opens no card, so its process can be used again.
