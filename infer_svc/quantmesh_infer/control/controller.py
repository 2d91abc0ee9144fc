"""Deploys, scales and removes models.

Every change ends in `_publish`, which writes the wanted state to Ray's own store and tells the gateways. A restarted
controller reads that state, and takes over the running workers.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from quantmesh_infer.control import scaling_policy, shares, text_store
from quantmesh_infer.control.adapters import AdapterManager, initial_adapters
from quantmesh_infer.control.autoscaler import Autoscaler
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import EntryLoader, Report, ignore
from quantmesh_infer.control.ray import cluster, records
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_infer.control.ray.spares import SparePool
from quantmesh_infer.control.registry import ModelRegistry
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.control.replicas.manager import ReplicaManager
from quantmesh_infer.control.replicas.reservation import UnusableGpuError
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.engine.backends import devices
from quantmesh_infer.worker import process
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions, StoreOptions
from quantmesh_protos.pins import Pins
from quantmesh_protos.runtime.memory import Memory
from quantmesh_protos.v1.admin_pb2 import DeployEvent

logger = logging.getLogger(__name__)

_MODELS_KEY = "models"
_CACHE_ROOM_KEY = "rooms"


class Controller:
    def __init__(self, loaders: Loaders, store_options: StoreOptions, reserves_cpus: bool) -> None:
        self.loaders = loaders
        self.node_id = process.current().node_id
        self.models = ModelRegistry()
        self.gateway_count = 0
        # This event is set, and replaced by a new one, whenever there is news for the gateways.
        self.changed = asyncio.Event()
        self.revision = 0
        self._reserves_cpus = reserves_cpus
        self._spares = SparePool()
        self._pins = Pins()
        self._cache_shares = shares.CacheShares(records.get_json(_CACHE_ROOM_KEY))
        self._autoscaler = Autoscaler(self.models.serving, self._resize, loaders)
        entry_loader = EntryLoader(loaders, self._release_idle_pages, self._autoscaler.free_an_entry)
        context = ControllerContext(
            loaders=loaders,
            entry_loader=entry_loader,
            spares=self._spares,
            store_options=store_options,
            reserves_cpus=reserves_cpus,
            publish=self._publish,
            count_cpu_ranks=self._count_cpu_ranks,
            report_memory=self._report_memory,
            make_gpu_room=self._make_gpu_room,
        )
        self.replicas = ReplicaManager(context)
        self.adapters = AdapterManager(
            self.models, self.replicas, entry_loader, self.node_id, lambda: self._autoscaler.demand, self._publish
        )
        self._restore()

    async def deploy(
        self,
        requested: DeployOptions,
        model_root: str,
        report: Report,
        drop_adapters: Collection[str] = (),
        take_names: bool = False,
    ) -> None:
        """Deploys a model, or replaces the one of that name. The last two arguments are as in `DeployRequest`."""
        name = requested.name

        async def start(options: DeployOptions) -> None:
            new = Deployment(options, asked=requested.model_dump(), model_root=model_root)
            new.adapters = initial_adapters(new, self.models.serving.get(name), drop_adapters)
            self.models.check_names(name, new.further_names, take_names)
            logger.info("%r is loading from %r, since it was deployed", name, options.model)
            await self._roll_out(new, report)

        try:
            gpus = cluster.count_gpus()
            options, notices = await asyncio.to_thread(devices.choose_device, requested, gpus, self._reserves_cpus)
            for notice in notices:
                report(DeployEvent(notice=notice))
            async with self.models.lock(name):
                self.models.failures.forget(name)
                try:
                    await start(options)
                except UnusableGpuError as error:
                    cpu_options, notice = devices.fall_back_to_cpu(requested, str(error))
                    report(DeployEvent(notice=notice))
                    await start(cpu_options)
        except QuantmeshError as error:
            logger.warning("%r could not be loaded: %s", name, error)
            if not self.models.is_in_use(name):
                self.models.failures.add(name, requested.model, str(error))
                self.wake_gateways()
            raise

    async def _roll_out(self, new: Deployment, report: Report) -> None:
        """Starts a deployment, and gives it its model's name once all of its replicas are ready."""
        name = new.options.name
        min_replicas, _ = new.options.replica_range
        self.models.pending[name] = new
        try:
            self._publish()
            await self.replicas.grow(new, max(new.options.replicas, min_replicas), report)
            new.history = History(time.monotonic())
            text_store.save(new)
            new.is_serving = True
            old = self.models.serving.get(name)
            self.models.serving[name] = new
            self.adapters.take_names(new, [name, *new.further_names])
            if old:
                self._retire(old)
        finally:
            del self.models.pending[name]
            self._publish()

        if inherited := sorted(new.served_adapters.keys() - (new.options.lora_modules or {}).keys()):
            report(DeployEvent(notice=f"The new {name} keeps these adapters: {', '.join(inherited)}"))
        if notice := shares.describe_cut_context(new):
            report(DeployEvent(notice=notice))
        for warning in self._cache_shares.warnings.values():
            report(DeployEvent(notice=warning))

    async def scale(self, name: str, changes: Mapping[str, Any]) -> None:
        """Takes new values of the scaling options, as `ScaleRequest` describes them."""
        async with self.models.lock(name):
            deployment = self.models.find(name)
            # `apply` always sends `replicas`, so its default of 1 does not count as a wish.
            is_count_given = changes.get("replicas", 1) != 1
            changes = scaling_policy.complete_changes(deployment.asked, changes)
            count = changes["replicas"]
            old_options = deployment.options
            values: dict[str, Any] = {**old_options.model_dump(), **changes, "replicas": count or 1}
            options = DeployOptions(**values)
            if options.autoscales:
                min_replicas, max_replicas = options.replica_range
                wanted = count if is_count_given else len(deployment.replicas)
                count = min(max_replicas, max(min_replicas, wanted))
            deployment.options = options
            try:
                await self.replicas.grow(deployment, count, ignore)
            except BaseException:
                deployment.options = old_options
                raise
            logger.info("%r is scaled to %d, by a command", name, count)
            deployment.asked |= changes
            deployment.history = History(time.monotonic())
            draining = self.replicas.resize(deployment, count)
        await draining

    async def undeploy(self, name: str, cause: str = "") -> None:
        """Removes a model, or forgets its failure. With a `cause`, the model counts as failed from now on."""
        async with self.models.lock(name):
            if cause and not self.models.is_in_use(name):
                self.models.failures.add(name, name, cause)
                self.wake_gateways()
                return
            if self.models.failures.forget(name):
                self.wake_gateways()
                return
            deployment = self.models.find(name)
            if cause:
                self.models.failures.add(name, deployment.options.model, cause)
            logger.info("%r is undeployed", name)
            del self.models.serving[name]
            draining = self._retire(deployment)
        await draining

    def report_demand(self, gateway: object, outputs: Mapping[str, int]) -> None:
        """Takes the outputs that one gateway has running or waiting, by model name and by adapter id."""
        self._autoscaler.report(gateway, outputs)
        self._review_shares()
        self.adapters.retry_failed(outputs)

    def wake_gateways(self) -> None:
        self.revision += 1
        self.changed.set()
        self.changed = asyncio.Event()

    def _resize(self, deployment: Deployment, count: int) -> asyncio.Future[Any]:
        return self.replicas.resize(deployment, count)

    async def _release_idle_pages(self, node_id: str) -> None:
        await self.replicas.release_idle_pages(node_id)

    def _retire(self, deployment: Deployment) -> asyncio.Future[Any]:
        draining = self.replicas.remove(deployment, deployment.replicas)
        text_store.delete(deployment)
        return draining

    def _count_cpu_ranks(self, node_id: str, asking: Deployment) -> int:
        """Counts the ranks that compete with a deployment for a node's cores. Idle models do not."""
        active = [
            deployment
            for deployment in self.models.deployments()
            if deployment is asking or self._autoscaler.demand[deployment.options.name]
        ]
        return shares.count_cpu_ranks(active, node_id)

    async def _make_gpu_room(self, asking: Deployment) -> bool:
        """Frees a GPU if it can, and tells whether waiting for one makes sense."""
        if any(replica.uses_gpu for replica in self.replicas.draining) or await self._autoscaler.free_a_gpu(asking):
            return True
        may_use_cpu = asking in self.models.pending.values() and asking.asked["device"] == "auto"
        # On a cluster, Ray's autoscaler may add a node.
        return self._reserves_cpus and not may_use_cpu

    def _report_memory(self, node_id: str, memory: Memory, is_starting: bool) -> None:
        if memory.is_short:
            self._autoscaler.free_memory(node_id)
        if self._cache_shares.measure(self.models.serving.values(), node_id, memory.available, is_starting):
            records.put_json(_CACHE_ROOM_KEY, self._cache_shares.room_by_node)
            self._publish()

    def _publish(self) -> None:
        """Saves the wanted state, tells the gateways, and brings the loaders, spares and shares into line with it."""
        serving = self.models.serving
        self._cache_shares.divide(serving.values())
        records.put_json(_MODELS_KEY, {name: _record(deployment) for name, deployment in serving.items()})
        # A pin keeps `store prune` away from the entries of a model that sleeps.
        self._pins.keep_only([path for deployment in serving.values() for path in deployment.entries_on(self.node_id)])
        self.wake_gateways()

        deployments = self.models.deployments()
        replicas = [replica for deployment in deployments for replica in deployment.replicas]
        nodes = {self.node_id}
        for replica in (*replicas, *self.replicas.draining):
            nodes |= replica.nodes()
        self.loaders.keep_only(nodes)
        self._spares.resize(shares.count_spares(deployments, self.node_id))
        self._review_shares()

    def _review_shares(self) -> None:
        for deployment in self.models.deployments():
            for replica in deployment.replicas:
                replica.shares_changed.set()

    def _restore(self) -> None:
        for name, record in records.get_json(_MODELS_KEY).items():
            deployment = Deployment.restore(record["deployment"])
            self.models.serving[name] = deployment
            self.replicas.take_over(deployment, record["replicas"])
        self.replicas.remove_orphans()
        self._publish()


def _record(deployment: Deployment) -> dict[str, Any]:
    # A replica that has never started is left out, because whoever asked for it asks again.
    replicas = [replica.record() for replica in deployment.replicas if replica.started or replica.restarts]
    return {"deployment": deployment.record(), "replicas": replicas}
