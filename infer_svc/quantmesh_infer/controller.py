"""Holds which models are wanted, keeps their replicas, and tells gateways where they are.

Every change is written to Ray's own store, from which the next controller takes over the running replicas.
"""

import asyncio
import collections
import hashlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from quantmesh_infer import cluster, devices
from quantmesh_infer.loaders import Loaders
from quantmesh_infer.replica import Deployment, Replica, Report, Site
from quantmesh_protos.errors import NotFoundError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.controller_pb2 import (
    Figures,
    GetFiguresRequest,
    GetTextRequest,
    Route,
    Routes,
    WatchRoutesRequest,
)
from quantmesh_protos.v1.model_pb2 import TextSpec

_STATE = "models"


class Controller(controller_pb2_grpc.ControllerServicer):
    def __init__(self, loaders: Loaders, reserves_cpus: bool) -> None:
        self.loaders = loaders
        self.serving: dict[str, Deployment] = {}
        self.pending: dict[str, Deployment] = {}  # they take over their names once all their replicas are ready
        self.leaving: dict[Replica, str] = {}  # with their models' names
        self._site = Site(loaders, reserves_cpus, self._publish, self._ranks_on)
        self._turns: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._removals: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._restore()

    async def deploy(self, options: DeployOptions, model_root: str, report: Report) -> None:
        name = options.name
        gpus, free = cluster.count_gpus()
        options, notices = devices.settle(options, gpus, gpus - free, may_grow=self._site.reserves_cpus)
        for notice in notices:
            report(DeployEvent(notice=notice))
        async with self._turns[name]:
            new = self.pending[name] = Deployment(options, model_root=model_root)
            try:
                self._publish()
                await self._grow(new, options.replicas, report)
                assert new.text
                text = new.text.SerializeToString(deterministic=True)
                cluster.put(f"text/{new.id}", text)
                new.text_id = hashlib.sha256(text).hexdigest()
                old, self.serving[name] = self.serving.get(name), new
            finally:
                del self.pending[name]
                self._publish()
            if old:
                self._retire(old)

    async def scale(self, name: str, count: int, placement_timeout: float | None) -> None:
        async with self._turns[name]:
            deployment = self._find(name)
            if placement_timeout is not None:
                values: dict[str, Any] = deployment.options.model_dump() | {"placement_timeout": placement_timeout}
                deployment.options = DeployOptions(**values)
            await self._grow(deployment, count, lambda _: None)
            deployment.replicas.sort(key=lambda replica: replica.state != "ready")
            surplus, deployment.replicas = deployment.replicas[count:], deployment.replicas[:count]
            removals = self._remove(name, surplus)
        await asyncio.gather(*map(asyncio.shield, removals))

    async def undeploy(self, name: str) -> None:
        async with self._turns[name]:
            removals = self._retire(self.serving.pop(self._find(name).options.name))
        await asyncio.gather(*map(asyncio.shield, removals))

    def _ranks_on(self, node_id: str) -> int:
        on_cpus = [each for each in (*self.serving.values(), *self.pending.values()) if each.options.device == "cpu"]
        places = [place for each in on_cpus for replica in each.replicas for place in replica.places]
        return max(1, sum(place.node_id == node_id for place in places))

    def _find(self, name: str) -> Deployment:
        if name not in self.serving:
            raise NotFoundError(
                f"the model {name!r:.200} is not deployed; these are: {', '.join(self.serving) or 'none'}"
            )
        return self.serving[name]

    async def _grow(self, deployment: Deployment, count: int, report: Report) -> None:
        """All of the missing replicas, or none."""
        added = [Replica(self._site, deployment, report) for _ in range(count - len(deployment.replicas))]
        deployment.replicas += added
        try:
            await asyncio.gather(*(replica.first_start for replica in added))
        except BaseException:
            deployment.replicas = [replica for replica in deployment.replicas if replica not in added]
            self._remove(deployment.options.name, added)
            raise

    def _retire(self, deployment: Deployment) -> list[asyncio.Task[None]]:
        removals = self._remove(deployment.options.name, deployment.replicas)
        cluster.delete(f"text/{deployment.id}")
        return removals

    def _remove(self, name: str, replicas: list[Replica]) -> list[asyncio.Task[None]]:
        async def remove(replica: Replica) -> None:
            await replica.remove()
            del self.leaving[replica]
            self._publish()

        self.leaving |= dict.fromkeys(replicas, name)
        self._publish()
        tasks = [asyncio.create_task(remove(replica)) for replica in replicas]
        self._removals = {task for task in (*self._removals, *tasks) if not task.done()}
        return tasks

    def _publish(self) -> None:
        """A replica that has yet to start for the first time is not recorded: whoever asked for it asks again."""
        state = {
            name: {
                "options": each.options.model_dump(),
                "id": each.id,
                "entries": each.entries,
                "limits": each.limits,
                "model_root": each.model_root,
                "restarts": each.restarts,
                "text_id": each.text_id,
                "replicas": [replica.record() for replica in each.replicas if replica.started or replica.restarts],
            }
            for name, each in self.serving.items()
        }
        cluster.put_json(_STATE, state)
        self._changed.set()
        self._changed = asyncio.Event()

    def _restore(self) -> None:
        for name, saved in cluster.get_json(_STATE).items():
            kept = {key: saved[key] for key in ("id", "entries", "limits", "model_root", "restarts", "text_id")}
            deployment = Deployment(DeployOptions(**saved["options"]), **kept)
            deployment.replicas = [Replica(self._site, deployment, lambda _: None, each) for each in saved["replicas"]]
            self.serving[name] = deployment
        wanted = {replica.name for deployment in self.serving.values() for replica in deployment.replicas}
        for orphan in cluster.reservations() - wanted:  # gateways resume any requests that these had
            cluster.release(orphan)

    def _routes(self) -> list[Route]:
        routes = {name: Route(name=name) for name in self.pending}
        for name, each in self.serving.items():
            addresses = [replica.started.address for replica in each.replicas if replica.started]
            routes[name] = Route(
                name=name, text_id=each.text_id, replicas=addresses, wanted=len(each.replicas), **each.limits
            )
        return list(routes.values())

    async def WatchRoutes(
        self, request: WatchRoutesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[Routes]:
        while True:
            changed = self._changed
            yield Routes(routes=self._routes())
            await changed.wait()

    async def GetFigures(self, request: GetFiguresRequest, context: grpc.aio.ServicerContext[Any, Any]) -> Figures:
        return Figures(
            restarts={name: each.restarts for name, each in self.serving.items()},
            store_bytes={place.host: size for place, size in await self.loaders.survey()},
        )

    async def GetText(self, request: GetTextRequest, context: grpc.aio.ServicerContext[Any, Any]) -> TextSpec:
        for deployment in self.serving.values():
            if deployment.text_id == request.text_id:
                return TextSpec.FromString(cluster.get(f"text/{deployment.id}") or b"")
        await context.abort(grpc.StatusCode.NOT_FOUND, f"no model has the text {request.text_id}")
