"""Keeps one replica running: a placement group, a worker for each rank, and a warm spare beside each worker."""

import asyncio
import contextlib
import logging
import math
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantmesh_infer import cluster
from quantmesh_infer.actor import Place, Started, WorkerActor
from quantmesh_infer.loaders import Loaders
from quantmesh_protos.errors import InternalError, NotFoundError, QuantmeshError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.loader_pb2 import LoadRequest, Progress
from quantmesh_protos.v1.model_pb2 import TextSpec

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 2
_FROZEN_SECONDS = 8  # without an answer
_START_SECONDS = 300  # for ranks to map an entry and meet
_COMPILE_SECONDS = 3600
_SPARE_DELAY = 3  # so that a new process does not take a core from the requests that are resuming
_DRAIN_SECONDS = 600
_FIRST_ATTEMPTS = 3

Report = Callable[[DeployEvent], None]


@dataclass(eq=False)
class Deployment:
    """One model under one set of options."""

    options: DeployOptions
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    entries: dict[str, str] = field(default_factory=dict)  # by node, so that a restart needs no loader or checkpoint
    text: TextSpec | None = None
    text_id: str = ""  # its digest, by which gateways ask for it
    model_root: str = ""  # bounds the files that it may read
    limits: dict[str, int] = field(default_factory=dict)  # as fields of `Route`
    restarts: int = 0  # of all the replicas that it has had
    replicas: list["Replica"] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    """What every replica needs of its controller."""

    loaders: Loaders
    reserves_cpus: bool
    changed: Callable[[], None]
    ranks_on: Callable[[str], int]  # that compute on a node's cores


class Replica:
    """With a `record`, it takes over the workers of an earlier controller."""

    def __init__(
        self, site: Site, deployment: Deployment, report: Report, record: dict[str, Any] | None = None
    ) -> None:
        self._site, self._deployment, self._report = site, deployment, report
        self.name: str = record["name"] if record else f"{deployment.id}/{uuid.uuid4().hex[:8]}"
        self._workers: list[str] = record["workers"] if record else []
        self._spares: list[str] = []
        self.places = [Place(**place) for place in record["places"]] if record else []
        self.started = Started(**record["started"]) if record and record["started"] else None
        self.state = "ready" if self.started else "starting"
        self.restarts: int = record["restarts"] if record else 0
        self.problem = ""
        self.first_start: asyncio.Future[None] = asyncio.Future()  # after it, no failure is final
        if record:
            self.first_start.set_result(None)
        self._task = asyncio.create_task(self._run())

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "workers": self._workers,
            "places": [asdict(place) for place in self.places],
            "started": self.started and asdict(self.started),
            "restarts": self.restarts,
        }

    async def remove(self) -> None:
        """Call it once the replica is out of the routes. Its requests finish first."""
        self.state = "draining"
        self._task.cancel()
        await asyncio.wait([self._task])
        if self.started and (leader := cluster.find_actor(self._workers[0])):
            draining = asyncio.ensure_future(leader.drain.remote())
            watching = asyncio.create_task(self._watch())
            await asyncio.wait([draining, watching], timeout=_DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in (draining, watching):
                task.cancel()
            await asyncio.gather(draining, watching, return_exceptions=True)
        self._kill(keep=[])
        cluster.release(self.name)

    async def _run(self) -> None:
        options, failures = self._deployment.options, 0
        cpus = (options.threads or 1) if self._site.reserves_cpus else 0.001
        ranks = options.tensor_parallel_size // options.workers  # of each worker
        bundle = {"CPU": cpus * ranks} | ({"GPU": ranks} if options.device == "cuda" else {})
        self._group = cluster.reserve(self.name, [bundle] * options.workers)
        self._kill(keep=self._workers if self.started else [])
        while True:
            try:
                if not self.started:
                    await self._start()
                    failures, self.state, self.problem = 0, "ready", ""
                    self._site.changed()
                    if not self.first_start.done():
                        self.first_start.set_result(None)
                warming = asyncio.get_running_loop().call_later(_SPARE_DELAY, self._add_spares)
                try:
                    await self._watch()
                finally:
                    warming.cancel()
            except Exception as error:  # whatever it was, the replica is still wanted
                self.problem = _explain(error)
                logger.warning("Replica %s of %s: %s", self.name, options.name, self.problem)
                failures += not self.started
                if not self.first_start.done() and (isinstance(error, QuantmeshError) or failures == _FIRST_ATTEMPTS):
                    self.first_start.set_exception(
                        error if isinstance(error, QuantmeshError) else InternalError(self.problem)
                    )
                    return
            self.restarts += bool(self.started)
            self._deployment.restarts += bool(self.started)
            self.started, self.places, self.state = None, [], "restarting"
            self._site.changed()
            self._kill(keep=self._spares)
            await asyncio.sleep(min(10, 0.05 * (2 ** min(failures, 10) - 1)))

    async def _start(self) -> None:
        deployment = self._deployment
        options, secret = deployment.options.for_model(), cluster.secret()
        await cluster.until_placed(
            self._group, math.inf if self.first_start.done() else deployment.options.placement_timeout
        )
        self._add_spares()
        self._workers, self._spares = self._spares, []
        actors = self._actors()
        for node in (
            set(ray.util.placement_group_table(self._group)["bundles_to_node_id"].values()) - deployment.entries.keys()
        ):
            self._site.loaders.on(node)  # starts while the workers do
        self.places = list(await _within(_START_SECONDS, asyncio.gather(*(a.locate.remote() for a in actors))))
        nodes = {place.node_id for place in self.places}

        async with contextlib.AsyncExitStack() as held:
            for node in nodes - deployment.entries.keys():
                await self._load(node, held)
            compiles = options.device == "cuda" or options.engine == "vllm"
            async with asyncio.timeout(_COMPILE_SECONDS if compiles else _START_SECONDS):
                meeting = await actors[0].open_meeting.remote(len(nodes) > 1) if len(actors) > 1 else ""
                starts = [
                    asyncio.ensure_future(
                        actor.start.remote(
                            deployment.entries[place.node_id],
                            options,
                            rank,
                            meeting,
                            secret,
                            self._site.ranks_on(place.node_id),
                        )
                    )
                    for rank, (actor, place) in enumerate(zip(actors, self.places, strict=True))
                ]
                for start in asyncio.as_completed(starts):  # the others would wait for one that has failed
                    if isinstance(result := await start, QuantmeshError):
                        if isinstance(result, NotFoundError):  # evicted, so the next attempt loads it again
                            deployment.entries.clear()
                            raise LookupError(str(result))
                        raise result
        self.started = starts[0].result()
        assert self.started
        own = {"vocab_size": self.started.vocab_size, "max_model_len": self.started.max_model_len}
        deployment.limits = {key: min(value, deployment.limits.get(key, value)) for key, value in own.items()}
        for notice in self.started.notices:
            self._report(DeployEvent(notice=notice))

    async def _load(self, node: str, held: contextlib.AsyncExitStack) -> None:
        deployment = self._deployment

        def report(progress: Progress) -> None:
            self._report(
                DeployEvent(stage=progress.stage, done_bytes=progress.done_bytes, total_bytes=progress.total_bytes)
            )

        request = LoadRequest(
            options=deployment.options.for_model().model_dump_json(), model_root=deployment.model_root
        )
        loaded = await self._site.loaders.load(node, request, report, held)
        if node not in deployment.entries:  # another replica may have been quicker
            for notice in (*loaded.notices, f"{'Reusing' if loaded.reused else 'Stored'} the shards in {loaded.path}"):
                self._report(DeployEvent(notice=notice))
        deployment.entries[node], deployment.text = loaded.path, deployment.text or loaded.text

    async def _watch(self) -> None:
        """Fails when any rank dies or stops answering. Meanwhile it keeps the ranks to their share of the cores."""
        actors = self._actors()
        told: list[int] = []
        while True:
            shares = [self._site.ranks_on(place.node_id) for place in self.places]
            if shares != told and self.started:
                sharing = asyncio.gather(*(actor.share.remote(n) for actor, n in zip(actors, shares, strict=True)))
                kernels, *_ = await _within(_FROZEN_SECONDS, sharing)
                self.started, told = replace(self.started, kernels=kernels), shares
            answers = asyncio.gather(*(actor.watch.remote(_WATCH_SECONDS) for actor in actors))
            await _within(_WATCH_SECONDS + _FROZEN_SECONDS, answers)

    def _actors(self) -> list[Any]:
        actors = list(map(cluster.find_actor, self._workers))
        if None in actors:
            raise LookupError("a worker's process died")
        return actors

    def _add_spares(self) -> None:
        """A spare lives in its worker's bundle, so it takes over without being placed."""
        self._spares = self._spares or [f"{self.name}/{uuid.uuid4().hex[:8]}" for _ in self._group.bundle_specs]
        for rank, name in enumerate(self._spares):
            bundle = PlacementGroupSchedulingStrategy(self._group, rank)
            gpus = self._group.bundle_specs[rank].get("GPU", 0)
            # Ray halves one GPU between a worker and its spare, but not several: then the spare waits for its turn.
            cluster.detached(
                WorkerActor, name, scheduling_strategy=bundle, num_gpus=0.5 if gpus == 1 else gpus
            ).remote()

    def _kill(self, keep: list[str]) -> None:
        for name in set(cluster.actor_names(f"{self.name}/")) - set(keep):
            if actor := cluster.find_actor(name):
                ray.kill(actor)


async def _within(seconds: float, answers: Awaitable[Any]) -> Any:
    """Python 3.11's `wait_for` drops a cancellation that comes with the answer, and the replica would never go."""
    async with asyncio.timeout(seconds):
        return await answers


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "a worker stopped answering"
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"a worker failed: {error.cause!r}"
    return "a worker's process died" if isinstance(error, ray.exceptions.RayActorError) else str(error)
