"""The state of one replica: a placement group, and a worker for each rank. Its supervisor keeps this up to date."""

import asyncio
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from quantmesh_infer.control.parts import NodePart, parts_by_rank
from quantmesh_infer.control.ray.placement import Placement
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.worker.messages import RankInfo
from quantmesh_infer.worker.process import ProcessInfo, WorkerSlot


@dataclass(eq=False)
class Replica:
    name: str
    uses_gpu: bool
    state: Literal["starting", "ready", "restarting", "draining"] = "starting"
    # A caller that has asked for the replica waits for this. Once it is done, no failure is final.
    first_start: asyncio.Future[None] = field(default_factory=asyncio.Future)

    placement: Placement | None = None
    # These are the names of its actors, and their processes, in rank order.
    workers: list[str] = field(default_factory=list)
    processes: list[ProcessInfo] = field(default_factory=list)
    # Rank 0 reported this when the workers started. It is None while they cannot take requests.
    started: RankInfo | None = None
    # If it uses GPUs, it last started in these slots.
    gpu_slots: list[WorkerSlot] = field(default_factory=list)
    # In a pipeline, its layers are divided among the stages in proportion to these.
    stage_shares: list[int] = field(default_factory=list)

    # Its KV cache asks this of each node's memory. A cache on a GPU makes no claims.
    claims: dict[str, Claim] = field(default_factory=dict)
    # With claims, the cache may use `pages` pages, and has `touched_pages` of them in memory.
    pages: int = 0
    touched_pages: int = 0
    # The controller sets this when the replica's share of the cores or the memory may have changed.
    shares_changed: asyncio.Event = field(default_factory=asyncio.Event)

    restarts: int = 0
    last_restart_cause: str = ""
    # This says why it is not ready. If `needs_user` is true, trying again will not help.
    problem: str = ""
    needs_user: bool = False
    load_progress: str = ""
    # This is true while a start takes long. One that made no progress would have been ended.
    starts_slowly: bool = False

    @classmethod
    def create(cls, deployment_id: str, uses_gpu: bool, has_caller: bool) -> Self:
        """Makes a new replica. One that no caller waits for keeps trying to start for as long as it is wanted."""
        replica = cls(f"{deployment_id}/{uuid.uuid4().hex[:8]}", uses_gpu)
        if not has_caller:
            replica.first_start.set_result(None)
        return replica

    @classmethod
    def restore(cls, record: dict[str, Any], uses_gpu: bool) -> Self:
        """Takes over a replica of an earlier controller, with its running workers."""
        started = RankInfo(**record["started"]) if record["started"] else None
        replica = cls(
            record["name"],
            uses_gpu,
            state="ready" if started else "restarting",
            workers=record["workers"],
            processes=[ProcessInfo(**process) for process in record["places"]],
            started=started,
            stage_shares=record["stage_shares"],
            claims={node_id: Claim(**claim) for node_id, claim in record["claims"].items()},
            restarts=record["restarts"],
            last_restart_cause=record["last_restart_cause"],
        )
        replica.first_start.set_result(None)
        return replica

    def record(self) -> dict[str, Any]:
        """Describes it for Ray's store, from which `restore` takes it over."""
        return {
            "name": self.name,
            "workers": self.workers,
            "places": [asdict(process) for process in self.processes],
            "started": asdict(self.started) if self.started else None,
            "stage_shares": self.stage_shares,
            "claims": {node_id: asdict(claim) for node_id, claim in self.claims.items()},
            "restarts": self.restarts,
            "last_restart_cause": self.last_restart_cause,
        }

    @property
    def has_caller(self) -> bool:
        """Whether a `deploy` or a `scale` is waiting for its first start."""
        return not self.first_start.done()

    def rank_nodes(self) -> list[str]:
        """Returns the node of each rank, as far as the ranks are placed."""
        if self.processes or self.placement is None:
            return [process.node_id for process in self.processes]
        return self.placement.nodes()

    def parts(self) -> list[NodePart]:
        """Returns the part that holds each rank."""
        return parts_by_rank(self.rank_nodes(), self.stage_shares)

    def nodes(self) -> set[str]:
        return set(self.rank_nodes())

    def spare_slots(self) -> list[WorkerSlot]:
        """Returns the slots in which a restart would need spares. A spare opens only a GPU that a worker has run on."""
        if self.uses_gpu:
            return self.gpu_slots
        return [WorkerSlot(node_id) for node_id in self.rank_nodes()]
