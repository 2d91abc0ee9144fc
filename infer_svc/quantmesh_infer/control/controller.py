"""Holds which models are wanted, and keeps their replicas.

Every change is written to Ray's own store, from which the next controller takes over the running replicas.
"""

import asyncio
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from quantmesh_infer.control import adapters, cluster, shares, spares
from quantmesh_infer.control.autoscaler import Autoscaler
from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.loaders import Loaders
from quantmesh_infer.control.loading import Loading, Report, UnusableGpuError
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.control.supervisor import ReplicaSupervisor, Site
from quantmesh_infer.engine import devices
from quantmesh_infer.worker import process
from quantmesh_protos import tasks
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError
from quantmesh_protos.memory import Memory
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import DeployEvent

_STATE, _ROOMS = "models", "rooms"
_SHORT_OF_MEMORY = 0.1  # the available share, below which models that may sleep give theirs up


class Controller:
    def __init__(self, loaders: Loaders, reserves_cpus: bool) -> None:
        self.loaders = loaders
        self.serving: dict[str, Deployment] = {}
        self.pending: dict[str, Deployment] = {}  # they take over their names once all their replicas are ready
        self.leaving: dict[ReplicaSupervisor, str] = {}  # with their models' names
        self._autoscaler = Autoscaler(self.serving, self._resize, loaders)
        self._site = Site(
            loaders,
            reserves_cpus,
            self._publish,
            self._ranks_on,
            self._measured,
            Loading(loaders, self._autoscaler.free_an_entry),
            spares.Pool(),
            self._make_gpu_room,
        )
        self._shares = shares.Shares(cluster.get_json(_ROOMS))
        self._own_node = process.here().node_id
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._removals: set[asyncio.Task[None]] = set()
        self.changed = asyncio.Event()  # set, and replaced, when there is news for the gateways
        self._restore()

    async def deploy(self, asked: DeployOptions, model_root: str, report: Report) -> None:
        options, notices = await asyncio.to_thread(
            devices.settle, asked, cluster.count_gpus(), self._site.reserves_cpus
        )
        for notice in notices:
            report(DeployEvent(notice=notice))
        async with self._lock(options.name):
            self._check_names(options.name, options.lora_modules or {})
            try:
                await self._replace(Deployment(options, asked=asked.model_dump(), model_root=model_root), report)
            except UnusableGpuError as error:
                on_cpu, notice = devices.fall_back(asked, str(error))
                report(DeployEvent(notice=notice))
                await self._replace(Deployment(on_cpu, asked=asked.model_dump(), model_root=model_root), report)

    async def _replace(self, new: Deployment, report: Report) -> None:
        """Starts a deployment, and gives it its model's name once all its replicas are ready."""
        name = new.options.name
        modules = (new.options.lora_modules or {}).items()
        new.adapters = [Adapter(*module, new.model_root, is_served=True) for module in modules]
        self.pending[name] = new
        try:
            self._publish()
            await self._grow(new, max(new.options.replicas, new.options.replica_range[0]), report)
            new.history = History(time.monotonic())
            new.store_text()
            old, self.serving[name] = self.serving.get(name), new
            if old:
                self._retire(old)
        finally:
            del self.pending[name]
            self._publish()
        for notice in filter(None, (shares.cut_notice(new), *self._shares.overdrawn.values())):
            report(DeployEvent(notice=notice))

    async def scale(self, name: str, changes: Mapping[str, Any]) -> None:
        """Takes new values of the scaling options. Without a bound among them, the count is fixed, and may be zero."""
        async with self._lock(name):
            deployment = self._find(name)
            changes = {"replicas": 1, "min_replicas": None, "max_replicas": None, **changes}
            values: dict[str, Any] = {
                **deployment.options.model_dump(),
                **changes,
                "replicas": changes["replicas"] or 1,
            }
            before, options = deployment.options, DeployOptions(**values)
            count = changes["replicas"]
            if options.autoscales:
                least, most = options.replica_range
                count = min(most, max(least, len(deployment.replicas) if count == 1 else count))
            deployment.options = options
            try:
                await self._grow(deployment, count, lambda _: None)
            except BaseException:
                deployment.options = before
                raise
            deployment.asked |= changes
            deployment.history = History(time.monotonic())
            draining = self._resize(deployment, count)
        await draining

    async def undeploy(self, name: str) -> None:
        async with self._lock(name):
            removals = self._retire(self.serving.pop(self._find(name).options.name))
        await asyncio.gather(*map(asyncio.shield, removals))

    async def load_adapter(self, model: str, adapter: Adapter) -> None:
        async with self._lock(model):
            deployment = self._find(model)
            self._check_names(model, [adapter.name])
            await adapters.bring(deployment, adapter, self._site.loading, self._own_node)
            old, adapter.is_served = deployment.served_adapters.get(adapter.name), True
            if old:
                self._stop_serving(deployment, old)
            else:
                self._publish()

    async def unload_adapter(self, name: str) -> None:
        for deployment in self.serving.values():
            if adapter := deployment.served_adapters.get(name):
                return await asyncio.shield(self._stop_serving(deployment, adapter))
        loaded = ", ".join(own for each in self.serving.values() for own in each.served_adapters) or "none"
        raise NotFoundError(f"the adapter {name!r:.200} is not loaded; these are: {loaded}")

    def report_demand(self, gateway: object, outputs: Mapping[str, int]) -> None:
        self._autoscaler.report(gateway, outputs)
        self._review_shares()

    def _stop_serving(self, deployment: Deployment, adapter: Adapter) -> asyncio.Task[None]:
        adapter.is_served = False
        self._publish()
        removal = tasks.supervise(
            f"removes the adapter {adapter.name!r}",
            lambda: adapters.drop(deployment, adapter, lambda: self._autoscaler.demand),
        )
        self._removals.add(removal)
        return removal

    def _check_names(self, model: str, own_adapters: Collection[str]) -> None:
        """Refuses a name that requests could not tell from another."""
        others = [each for each in self._deployments() if each.options.name != model]
        taken = {name for each in others for name in (each.options.name, *each.served_adapters)}
        for name in taken & {model} | (taken | {model}) & set(own_adapters):
            raise InvalidArgumentError(f"the name {name!r:.200} is taken by a model or by another model's adapter")

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _deployments(self) -> list[Deployment]:
        return [*self.serving.values(), *self.pending.values()]

    def _ranks_on(self, node_id: str, own: Deployment) -> int:
        demand = self._autoscaler.demand
        return shares.cpu_ranks(
            [each for each in self._deployments() if each is own or demand[each.options.name]], node_id
        )

    async def _make_gpu_room(self, asking: Deployment) -> bool:
        """Frees a GPU if it can, and tells whether waiting for one makes sense."""
        if any(replica.holds_gpus for replica in self.leaving) or await self._autoscaler.free_a_gpu(asking):
            return True
        may_take_cpu = asking in self.pending.values() and asking.asked["device"] == "auto"
        return self._site.reserves_cpus and not may_take_cpu  # A cluster's autoscaler may add a node.

    def _measured(self, node_id: str, memory: Memory, starting: bool) -> None:
        if memory.available < _SHORT_OF_MEMORY * memory.total:
            self._autoscaler.relieve(node_id)
        replicas = [replica for deployment in self.serving.values() for replica in deployment.replicas]
        if self._shares.measure(replicas, node_id, memory.available, starting):
            cluster.put_json(_ROOMS, self._shares.rooms)
            self._publish()

    def _find(self, name: str) -> Deployment:
        if name not in self.serving:
            raise NotFoundError(
                f"the model {name!r:.200} is not deployed; these are: {', '.join(self.serving) or 'none'}"
            )
        return self.serving[name]

    async def _grow(self, deployment: Deployment, count: int, report: Report) -> None:
        """Starts all of the missing replicas, or none."""
        added = [ReplicaSupervisor(self._site, deployment, report) for _ in range(count - len(deployment.replicas))]
        deployment.replicas += added
        try:
            await asyncio.gather(*(replica.first_start for replica in added))
        except BaseException:
            deployment.replicas = [replica for replica in deployment.replicas if replica not in added]
            self._remove(deployment.options.name, added)
            raise

    def _resize(self, deployment: Deployment, count: int) -> asyncio.Future[Any]:
        """Sets the count at once. New replicas wait for room as long as need be. The result is the others' draining."""
        deployment.wakes += bool(count) and deployment.is_asleep
        deployment.replicas.sort(key=lambda replica: replica.state != "ready")
        surplus, deployment.replicas = deployment.replicas[count:], deployment.replicas[:count]
        while len(deployment.replicas) < count:
            deployment.replicas.append(ReplicaSupervisor(self._site, deployment, lambda _: None, record={}))
        return asyncio.gather(*map(asyncio.shield, self._remove(deployment.options.name, surplus)))

    def _retire(self, deployment: Deployment) -> list[asyncio.Task[None]]:
        removals = self._remove(deployment.options.name, deployment.replicas)
        deployment.delete_text()
        return removals

    def _remove(self, name: str, replicas: list[ReplicaSupervisor]) -> list[asyncio.Task[None]]:
        def remove(replica: ReplicaSupervisor) -> asyncio.Task[None]:
            async def run() -> None:
                await replica.remove()
                self.leaving.pop(replica, None)
                self._publish()

            return tasks.supervise(f"removes a replica of {name!r}", run)

        self.leaving |= dict.fromkeys(replicas, name)
        self._publish()
        removals = list(map(remove, replicas))
        self._removals = {task for task in (*self._removals, *removals) if not task.done()}
        return removals

    def _publish(self) -> None:
        """Records the wanted state, and tells the gateways.

        A replica that has yet to start for the first time is not recorded: whoever asked for it asks again.
        """
        self._shares.divide(list(self.serving.values()))
        state = {
            name: {
                "deployment": each.record(),
                "replicas": [replica.record() for replica in each.replicas if replica.started or replica.restarts],
            }
            for name, each in self.serving.items()
        }
        cluster.put_json(_STATE, state)
        self.wake_gateways()
        replicas = [*(replica for each in self._deployments() for replica in each.replicas), *self.leaving]
        self.loaders.keep_only({self._own_node}.union(*(replica.nodes() for replica in replicas)))
        self._site.pool.want(shares.spares_wanted(self._deployments(), self._own_node))
        self._review_shares()

    def _review_shares(self) -> None:
        for deployment in self._deployments():
            for replica in deployment.replicas:
                replica.review_shares()

    def wake_gateways(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _restore(self) -> None:
        for name, saved in cluster.get_json(_STATE).items():
            deployment = self.serving[name] = Deployment.restore(saved["deployment"])
            deployment.replicas = [
                ReplicaSupervisor(self._site, deployment, lambda _: None, each) for each in saved["replicas"]
            ]
        wanted = {replica.name for deployment in self.serving.values() for replica in deployment.replicas}
        for orphan in cluster.reservations() - wanted:  # gateways resume any requests that these had
            cluster.release(orphan)
        workers = {name for each in self.serving.values() for replica in each.replicas for name in replica.workers}
        spares.kill([name for name in cluster.actor_names(spares.PREFIX) if name not in workers])
        self._publish()
