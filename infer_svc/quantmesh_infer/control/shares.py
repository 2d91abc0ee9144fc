"""Keeps each replica to its share of its nodes' cores and memory, and each model's context to what that holds."""

import collections
import logging
from collections.abc import Sequence

from quantmesh_infer.control import node_memory
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.supervisor import ReplicaSupervisor
from quantmesh_infer.engine.cache.layout import longest_sequence
from quantmesh_infer.worker.process import Seat

logger = logging.getLogger(__name__)


class Shares:
    def __init__(self, rooms: dict[str, int]) -> None:
        self.rooms = rooms  # the bytes that each node has for KV caches
        self.overdrawn: dict[str, str] = {}  # by node: a warning that the user's own sizes exceed its room

    def measure(self, replicas: Sequence[ReplicaSupervisor], node_id: str, available: int, starting: bool) -> bool:
        """Takes a node's available memory, and tells whether its room has changed."""
        held = sum(each.touched_pages * each.claims[node_id].page_bytes for each in replicas if node_id in each.claims)
        before = self.rooms.get(node_id)
        self.rooms[node_id] = node_memory.settle_room(before, available + held, starting)
        return self.rooms[node_id] != before

    def divide(self, deployments: Sequence[Deployment]) -> None:
        """Sets the pages of each replica. One that is restarting keeps its claim, so that the others do not swing."""
        replicas = [replica for deployment in deployments for replica in deployment.replicas]
        offers: dict[ReplicaSupervisor, list[int]] = collections.defaultdict(list)
        warned, self.overdrawn = self.overdrawn, {}
        for node_id, room in self.rooms.items():
            claims = {replica: replica.claims[node_id] for replica in replicas if node_id in replica.claims}
            for replica, pages in zip(claims, node_memory.divide(room, list(claims.values())), strict=True):
                offers[replica].append(pages)
            if (least := sum(claim.least * claim.page_bytes for claim in claims.values())) > room:
                self.overdrawn[node_id] = (
                    f"Warning: the KV caches on a node may fill {least:,} bytes, and it has room for {room:,}; "
                    "lower --kv-cache-memory-bytes, --max-model-len or --replicas"
                )
                if node_id not in warned:
                    logger.warning("%s", self.overdrawn[node_id])
        for replica, pages_by_node in offers.items():
            replica.pages = min(pages_by_node)
        for deployment in deployments:
            _fit_context(deployment)


def cpu_ranks(deployments: Sequence[Deployment], node_id: str) -> int:
    """How many ranks compute on a node's cores."""
    replicas = [replica for each in deployments if each.options.device == "cpu" for replica in each.replicas]
    return max(1, sum(place.node_id == node_id for replica in replicas for place in replica.places))


def spares_wanted(deployments: Sequence[Deployment], own_node: str) -> dict[Seat, int]:
    """Counts each seat's spares: enough to restart any one replica there, or to wake two models, or on a card one.

    Only the controller's node keeps any for sleeping models, since an actor stops an autoscaler from removing a node.
    """
    on_cpu = [each for each in deployments if each.options.device == "cpu"]
    sleepers = [each.options.workers for each in on_cpu if each.options.may_sleep and own_node in each.entries]
    counts = collections.Counter({Seat(own_node): sum(sorted(sleepers)[-2:])})
    for deployment in deployments:
        for replica in deployment.replicas:
            counts |= collections.Counter(replica.spare_seats())
        if deployment.options.may_sleep:
            counts |= collections.Counter(seat for seat in deployment.last_gpu_seats if seat.node_id == own_node)
    return counts


def cut_notice(deployment: Deployment) -> str:
    """Words the notice that a context is shorter than the workers can hold, or gives ""."""
    whole = max((each.started.max_model_len for each in deployment.replicas if each.started), default=0)
    if deployment.max_model_len >= whole:
        return ""
    return (
        f"The context of {deployment.options.name!r} is cut to {deployment.max_model_len:,} of {whole:,} tokens, "
        "to fit its share of the free memory. It grows when there is more; --kv-cache-memory-bytes fixes its share."
    )


def _fit_context(deployment: Deployment) -> None:
    """Sets a model's context to what its replicas hold.

    Any replica may have to go on with any request, so the least of them counts.
    """
    lengths = []
    for replica in deployment.replicas:
        if replica.started:
            deployment.vocab_size = replica.started.vocab_size
            lengths.append(replica.started.max_model_len)
            if replica.pages:
                most = replica.started.max_model_len
                lengths += (longest_sequence(claim.windows, replica.pages, most) for claim in replica.claims.values())
    before = deployment.max_model_len
    deployment.max_model_len = min(lengths, default=before)
    if before and deployment.max_model_len != before:
        change = "is cut, for lack of memory," if deployment.max_model_len < before else "has grown"
        name, after = deployment.options.name, deployment.max_model_len
        logger.warning("The context of %r %s from %s to %s tokens", name, change, f"{before:,}", f"{after:,}")
