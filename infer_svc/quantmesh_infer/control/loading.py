"""Has a deployment's entries made on a node: once for a model that calibrates, and with room made in a full store."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_protos.errors import QuantmeshError, StoreFullError
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.loader_pb2 import Loaded, Progress
from quantmesh_protos.v1.model_pb2 import Manifest

Report = Callable[[DeployEvent], None]


class UnusableGpuError(QuantmeshError):
    """A replica's card has failed its check, or none has room. With `--device auto`, the CPU is tried next."""


@dataclass(frozen=True)
class Loading:
    loaders: Loaders
    free_an_entry: Callable[[str, Deployment], Awaitable[bool]]  # in a node's store, for that model

    async def load(
        self,
        deployment: Deployment,
        adapters: Sequence[Adapter],
        node: str,
        report: Report,
        held: contextlib.AsyncExitStack,
        on_planned: Callable[[Manifest], None] = lambda _: None,
    ) -> None:
        """Loads the model and those adapters. Their entries cannot be evicted until `held` closes.

        If the model has to be converted for a GPU, `on_planned` is first told what it will be converted to.
        """

        def pass_on(progress: Progress) -> None:
            if progress.HasField("planned"):
                on_planned(progress.planned)
            else:
                done, total = progress.done_bytes, progress.total_bytes
                report(DeployEvent(stage=progress.stage, done_bytes=done, total_bytes=total))

        calibrates = deployment.options.is_auto or deployment.options.calibration
        async with deployment.first_load if calibrates else contextlib.nullcontext():
            if deployment.statistics:
                await self.loaders.bring_statistics(node, deployment.statistics)
            loaded = await self._with_room(deployment, adapters, node, pass_on, held)
            if node not in deployment.entries:  # another replica may have been quicker
                stored = f"{'Reusing' if loaded.reused else 'Stored'} the shards in {loaded.path}"
                for notice in (*loaded.notices, stored):
                    report(DeployEvent(notice=notice))
            deployment.accept(node, loaded, adapters)

    async def _with_room(
        self,
        deployment: Deployment,
        adapters: Sequence[Adapter],
        node: str,
        pass_on: Callable[[Progress], None],
        held: contextlib.AsyncExitStack,
    ) -> Loaded:
        while True:
            try:
                return await self.loaders.load(node, deployment.load_request(adapters), pass_on, held)
            except StoreFullError as error:
                if not await self.free_an_entry(node, deployment):
                    raise QuantmeshError(str(error)) from None
