"""Holds which models are wanted, and keeps their replicas.

Every change is written to Ray's own store, from which the next controller takes over the running replicas.
"""

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from quantmesh_infer.control import adapters, scaling_policy, shares
from quantmesh_infer.control.autoscaler import Autoscaler
from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.failures import Failures
from quantmesh_infer.control.loading import Loading, Report, UnusableGpuError
from quantmesh_infer.control.ray import cluster, spares
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.control.supervisor import ReplicaSupervisor, Site
from quantmesh_infer.engine.backends import devices
from quantmesh_infer.worker import process
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.pins import Pins
from quantmesh_protos.runtime import tasks
from quantmesh_protos.runtime.memory import Memory
from quantmesh_protos.v1.admin_pb2 import DeployEvent

_STATE, _ROOMS = "models", "rooms"
_RETRY_SECONDS = 2  # Requests for a failed adapter cause no more than one load in this time.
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
        self.node_id = process.here().node_id
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._removals: set[asyncio.Task[None]] = set()
        self._retrying: asyncio.Task[None] | None = None  # One failed adapter at a time is tried again.
        self._pins = Pins()
        self.failures = Failures()
        self.gateways = 0  # that follow the routes
        self.changed = asyncio.Event()  # set, and replaced, when there is news for the gateways
        self._restore()

    async def deploy(
        self,
        asked: DeployOptions,
        model_root: str,
        report: Report,
        drop_adapters: Collection[str] = (),
        take_names: bool = False,
    ) -> None:
        """Deploys a model. The last two arguments are as in `DeployRequest`."""
        name = asked.name

        async def start(options: DeployOptions) -> None:
            new = Deployment(options, asked=asked.model_dump(), model_root=model_root)
            new.adapters = adapters.inherit(new, self.serving.get(name), drop_adapters)
            await self._replace(new, report)

        try:
            gpus = cluster.count_gpus()
            options, notices = await asyncio.to_thread(devices.settle, asked, gpus, self._site.reserves_cpus)
            for notice in notices:
                report(DeployEvent(notice=notice))
            async with self._lock(name):
                self._check_names(name, asked.lora_modules or {}, take_names)
                self.failures.forget(name)
                try:
                    await start(options)
                except UnusableGpuError as error:
                    on_cpu, notice = devices.fall_back(asked, str(error))
                    report(DeployEvent(notice=notice))
                    await start(on_cpu)
        except QuantmeshError as error:
            if not any(name in (each.options.name, *each.served_adapters) for each in self._deployments()):
                self.failures.add(name, asked.model, str(error))
                self.wake_gateways()
            raise

    async def _replace(self, new: Deployment, report: Report) -> None:
        """Starts a deployment, and gives it its model's name once all its replicas are ready."""
        name = new.options.name
        self.pending[name] = new
        try:
            self._publish()
            await self._grow(new, max(new.options.replicas, new.options.replica_range[0]), report)
            new.history = History(time.monotonic())
            new.store_text()
            new.is_serving = True
            old = self.serving.get(name)
            self.serving[name] = new
            self._give_names(new, [name, *new.served_adapters])
            if old:
                self._retire(old)
        finally:
            del self.pending[name]
            self._publish()
        if inherited := sorted(new.served_adapters.keys() - (new.options.lora_modules or {}).keys()):
            report(DeployEvent(notice=f"The new {name} keeps these adapters: {', '.join(inherited)}"))
        for notice in filter(None, (shares.cut_notice(new), *self._shares.overdrawn.values())):
            report(DeployEvent(notice=notice))

    async def scale(self, name: str, changes: Mapping[str, Any]) -> None:
        """Takes new values of the scaling options, as `ScaleRequest` describes them."""
        async with self._lock(name):
            deployment = self._find(name)
            is_count_given = changes.get("replicas", 1) != 1
            changes = scaling_policy.complete_changes(deployment.asked, changes)
            count = changes["replicas"]
            before = deployment.options
            values: dict[str, Any] = {**before.model_dump(), **changes, "replicas": count or 1}
            options = DeployOptions(**values)
            if options.autoscales:
                least, most = options.replica_range
                count = min(most, max(least, count if is_count_given else len(deployment.replicas)))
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

    async def undeploy(self, name: str, cause: str = "") -> None:
        """Removes a model, or forgets its failure. With a `cause`, the model counts as failed from now on."""
        async with self._lock(name):
            if self.failures.forget(name):
                return self.wake_gateways()
            deployment = self._find(name)
            if cause:
                self.failures.add(name, deployment.options.model, cause)
            removals = self._retire(self.serving.pop(name))
        await asyncio.gather(*map(asyncio.shield, removals))

    async def load_adapter(self, model: str, adapter: Adapter, take_name: bool = False) -> None:
        async with self._lock(model):
            await self._load_adapter(self._find(model), adapter, take_name)

    async def _load_adapter(self, deployment: Deployment, adapter: Adapter, take_name: bool = False) -> None:
        self._check_names(deployment.options.name, [adapter.name], take_name)
        await adapters.bring(deployment, adapter, self._site.loading, self.node_id)
        old = deployment.served_adapters.get(adapter.name)
        adapter.is_served = True
        if old:
            self._stop_serving(deployment, old)
        self._give_names(deployment, [adapter.name])
        self._publish()

    async def unload_adapter(self, name: str) -> None:
        for model in [model for model, each in self.serving.items() if name in each.served_adapters]:
            async with self._lock(model):  # A deploy over that model would bring the adapter back.
                deployment = self.serving.get(model)
                if not deployment or name not in deployment.served_adapters:
                    break
                removal = self._stop_serving(deployment, deployment.served_adapters[name])
                self._publish()
            return await asyncio.shield(removal)
        loaded = ", ".join(adapter for each in self.serving.values() for adapter in each.served_adapters) or "none"
        raise NotFoundError(f"the adapter {name!r:.200} is not loaded; these are: {loaded}")

    def report_demand(self, gateway: object, outputs: Mapping[str, int]) -> None:
        self._autoscaler.report(gateway, outputs)
        self._review_shares()
        for deployment in self.serving.values():
            for adapter in deployment.served_adapters.values():
                if adapter.problem and adapter.id in outputs and (not self._retrying or self._retrying.done()):
                    retry = functools.partial(self._retry_adapter, deployment, adapter)
                    self._retrying = tasks.supervise(f"tries the adapter {adapter.name!r} again", retry)

    async def _retry_adapter(self, deployment: Deployment, failed: Adapter) -> None:
        """Loads a failed adapter that a request has asked for, in case its files have been restored."""
        async with self._lock(deployment.options.name):
            if failed.is_served and self.serving.get(deployment.options.name) is deployment:
                with contextlib.suppress(QuantmeshError):
                    await self._load_adapter(deployment, failed.to_load_again())
        await asyncio.sleep(_RETRY_SECONDS)

    def _give_names(self, taker: Deployment, names: Collection[str]) -> None:
        """Takes names from the failed deploys and from other models' adapters. The caller publishes that."""
        for name in names:
            self.failures.forget(name)
            for deployment in self.serving.values():
                if deployment is not taker and name in deployment.served_adapters:
                    self._stop_serving(deployment, deployment.served_adapters[name])

    def _stop_serving(self, deployment: Deployment, adapter: Adapter) -> asyncio.Task[None]:
        """Takes an adapter's name from it, which the caller publishes. The task ends once no worker holds it."""
        adapter.is_served = False
        removal = tasks.supervise(
            f"removes the adapter {adapter.name!r}",
            lambda: adapters.drop(deployment, adapter, lambda: self._autoscaler.demand),
        )
        self._removals.add(removal)
        return removal

    def _check_names(self, model: str, adapter_names: Collection[str], take_names: bool) -> None:
        """Refuses a name that requests could not tell from another. With `take_names`, a served adapter gives way."""
        taken = {each.options.name for each in self._deployments()} - {model}
        for deployment in self.pending.values() if take_names else self._deployments():
            if deployment.options.name != model:
                taken |= deployment.served_adapters.keys()
        for name in taken & {model} | (taken | {model}) & set(adapter_names):
            raise InvalidArgumentError(f"the name {name!r:.200} is taken by a model or by another model's adapter")

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _deployments(self) -> list[Deployment]:
        return [*self.serving.values(), *self.pending.values()]

    def _ranks_on(self, node_id: str, asking: Deployment) -> int:
        demand = self._autoscaler.demand
        return shares.cpu_ranks(
            [each for each in self._deployments() if each is asking or demand[each.options.name]], node_id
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
        if surplus:
            deployment.last_problem = "" if surplus[0].started else surplus[0].problem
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
        self._pins.keep_only([path for each in self.serving.values() for path in each.entries_on(self.node_id)])
        self.wake_gateways()
        replicas = [*(replica for each in self._deployments() for replica in each.replicas), *self.leaving]
        self.loaders.keep_only({self.node_id}.union(*(replica.nodes() for replica in replicas)))
        self._site.pool.want(shares.spares_wanted(self._deployments(), self.node_id))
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
