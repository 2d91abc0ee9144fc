"""Has a node's loader write a deployment's entries, and makes room if the node's store is full."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.parts import NodePart
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_infer.control.replica import Replica
from quantmesh_protos.errors import QuantmeshError, StoreFullError
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.loader_pb2 import Loaded, Progress
from quantmesh_protos.v1.model_pb2 import Manifest

# This passes progress and notices on to whoever has asked for a deploy.
Report = Callable[[DeployEvent], None]


def ignore(event: object) -> None:
    """Takes the events of work that nobody is watching."""


@dataclass(frozen=True)
class EntryLoader:
    loaders: Loaders
    # This frees the memory that the workers on a node keep for finished requests.
    release_idle_pages: Callable[[str], Awaitable[None]]
    # This makes an entry evictable in a node's store, for that deployment. It returns False if there is none.
    free_an_entry: Callable[[str, Deployment], Awaitable[bool]]

    async def load(
        self,
        deployment: Deployment,
        adapters: Sequence[Adapter],
        part: NodePart,
        report: Report,
        leases: contextlib.AsyncExitStack,
        on_planned: Callable[[Manifest], None] = ignore,
    ) -> None:
        """Loads the model and those adapters. Their entries cannot be evicted until `leases` closes.

        If the model has to be converted for a GPU, `on_planned` is first told what it will be converted to.
        """

        def on_progress(progress: Progress) -> None:
            if progress.HasField("planned"):
                on_planned(progress.planned)
            else:
                report(
                    DeployEvent(stage=progress.stage, done_bytes=progress.done_bytes, total_bytes=progress.total_bytes)
                )

        # Only the first node calibrates. The others copy its statistics, so that all get the same weights.
        calibrates = deployment.options.is_auto or deployment.options.calibration
        async with deployment.calibration_lock if calibrates else contextlib.nullcontext():
            if deployment.statistics_digest:
                await self.loaders.copy_statistics(part.node_id, deployment.statistics_digest)
            loaded = await self._load_making_room(deployment, adapters, part, on_progress, leases)
            # Another replica may have loaded the model there first, and given these notices.
            if part.key not in deployment.entries:
                stored = f"{'Reusing' if loaded.reused else 'Stored'} the shards in {loaded.path}"
                for notice in (*loaded.notices, stored):
                    report(DeployEvent(notice=notice))
            deployment.accept_load(part, loaded, adapters)

    async def load_for_replica(
        self,
        deployment: Deployment,
        replica: Replica,
        part: NodePart,
        report: Report,
        leases: contextlib.AsyncExitStack,
        on_planned: Callable[[Manifest], None] = ignore,
    ) -> None:
        """Loads the model and all of its adapters, and meanwhile shows the progress in the replica's status."""

        def show_and_report(event: DeployEvent) -> None:
            if event.stage:
                replica.load_progress = f"{event.stage} {event.done_bytes / max(1, event.total_bytes):.0%}"
            report(event)

        await self.load(deployment, deployment.usable_adapters, part, show_and_report, leases, on_planned)
        replica.load_progress = ""

    async def _load_making_room(
        self,
        deployment: Deployment,
        adapters: Sequence[Adapter],
        part: NodePart,
        on_progress: Callable[[Progress], None],
        leases: contextlib.AsyncExitStack,
    ) -> Loaded:
        """A full store first gets room from caches and idle models. Only then may the entry go to a disk."""
        has_released = False
        can_make_room = True
        while True:
            request = deployment.load_request(part, adapters)
            request.can_make_room = can_make_room
            try:
                return await self.loaders.load(part.node_id, request, on_progress, leases)
            except StoreFullError as error:
                if not can_make_room:
                    raise QuantmeshError(str(error)) from None
                if has_released:
                    can_make_room = await self.free_an_entry(part.node_id, deployment)
                else:
                    await self.release_idle_pages(part.node_id)
                    has_released = True
