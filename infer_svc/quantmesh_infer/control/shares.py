"""Works out each replica's share of its nodes' cores and memory, and how long a context that share holds.

A KV cache on a CPU is address space for the most that its node could give it. This module sets how much of that each
replica may use, by the rule in `node_memory.py`, and gateways admit only what fits. So a context can shrink and grow
without a restart.
"""

import collections
import logging
from collections.abc import Collection

from quantmesh_infer.control import node_memory
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.engine.cache.layout import longest_sequence
from quantmesh_infer.worker.process import WorkerSlot

logger = logging.getLogger(__name__)

# The controller's node keeps enough spares for this many sleeping CPU models to wake at once.
_SIMULTANEOUS_WAKES = 2


class CacheShares:
    def __init__(self, room_by_node: dict[str, int]) -> None:
        # A node's room is the bytes that it has for KV caches.
        self.room_by_node = room_by_node
        # There is a warning here for each node whose room is less than the sizes that the user has asked for.
        self.warnings: dict[str, str] = {}

    def measure(self, deployments: Collection[Deployment], node_id: str, available: int, is_starting: bool) -> bool:
        """Takes a node's available memory, and tells whether its room has changed."""
        replicas = _replicas_claiming(deployments, node_id)
        used_by_caches = sum(replica.touched_pages * replica.claims[node_id].page_bytes for replica in replicas)
        old_room = self.room_by_node.get(node_id)
        self.room_by_node[node_id] = node_memory.settle_room(old_room, available + used_by_caches, is_starting)
        return self.room_by_node[node_id] != old_room

    def divide(self, deployments: Collection[Deployment]) -> None:
        """Sets each replica's pages, and each model's context.

        A replica that is restarting keeps its claim, so that the shares of the others do not swing.
        """
        pages_on_nodes: dict[Replica, list[int]] = collections.defaultdict(list)
        for node_id, room in self.room_by_node.items():
            replicas = _replicas_claiming(deployments, node_id)
            claims = [replica.claims[node_id] for replica in replicas]
            for replica, pages in zip(replicas, node_memory.divide(room, claims), strict=True):
                pages_on_nodes[replica].append(pages)
            self._check_room(node_id, room, required=sum(claim.least * claim.page_bytes for claim in claims))
        for replica, page_counts in pages_on_nodes.items():
            replica.pages = min(page_counts)
        for deployment in deployments:
            _fit_context(deployment)

    def _check_room(self, node_id: str, room: int, required: int) -> None:
        was_warned = self.warnings.pop(node_id, None) is not None
        if required > room:
            self.warnings[node_id] = (
                f"Warning: the KV caches on a node may fill {required:,} bytes, and it has room for {room:,}; "
                "lower --kv-cache-memory-bytes, --max-model-len or --replicas"
            )
            if not was_warned:
                logger.warning("%s", self.warnings[node_id])


def count_cpu_ranks(deployments: Collection[Deployment], node_id: str) -> int:
    """Counts the ranks of these deployments that compute on a node's cores. The result is at least 1."""
    count = 0
    for deployment in deployments:
        if deployment.options.device == "cpu":
            for replica in deployment.replicas:
                count += sum(process.node_id == node_id for process in replica.processes)
    return max(1, count)


def count_spares(deployments: Collection[Deployment], controller_node: str) -> dict[WorkerSlot, int]:
    """Counts the spares for each slot: enough to restart any one replica there, or to wake sleeping models.

    Only the controller's node keeps any for sleeping models, since an actor stops an autoscaler from removing a node.
    """
    workers_to_wake = sorted(
        deployment.options.workers
        for deployment in deployments
        if deployment.options.device == "cpu"
        and deployment.options.may_sleep
        and deployment.stored_keys(controller_node)
    )
    counts = collections.Counter({WorkerSlot(controller_node): sum(workers_to_wake[-_SIMULTANEOUS_WAKES:])})
    # The union of two counters keeps the larger count of each slot.
    for deployment in deployments:
        for replica in deployment.replicas:
            counts |= collections.Counter(replica.spare_slots())
        if deployment.options.may_sleep:
            counts |= collections.Counter(slot for slot in deployment.last_gpu_slots if slot.node_id == controller_node)
    return counts


def describe_cut_context(deployment: Deployment) -> str:
    """Returns a notice if the model's context is shorter than its workers could hold, and otherwise ""."""
    uncut = max((replica.started.max_model_len for replica in deployment.replicas if replica.started), default=0)
    if deployment.max_model_len >= uncut:
        return ""
    return (
        f"The context of {deployment.options.name!r} is cut to {deployment.max_model_len:,} of {uncut:,} tokens, "
        "to fit its share of the free memory. It grows when there is more; --kv-cache-memory-bytes fixes its share."
    )


def _replicas_claiming(deployments: Collection[Deployment], node_id: str) -> list[Replica]:
    return [replica for deployment in deployments for replica in deployment.replicas if node_id in replica.claims]


def _fit_context(deployment: Deployment) -> None:
    """Sets a model's context to the shortest that its replicas hold, since any may have to resume any request."""
    lengths = []
    for replica in deployment.replicas:
        if not replica.started:
            continue
        deployment.vocab_size = replica.started.vocab_size
        uncut = replica.started.max_model_len
        lengths.append(uncut)
        if replica.pages:
            lengths += [longest_sequence(claim.windows, replica.pages, uncut) for claim in replica.claims.values()]
    old_length = deployment.max_model_len
    new_length = min(lengths, default=old_length)
    deployment.max_model_len = new_length
    if old_length and new_length != old_length:
        change = "is cut, for lack of memory," if new_length < old_length else "has grown"
        name = deployment.options.name
        logger.warning("The context of %r %s from %s to %s tokens", name, change, f"{old_length:,}", f"{new_length:,}")
