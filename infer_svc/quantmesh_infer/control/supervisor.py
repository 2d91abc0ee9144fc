"""Keeps one replica running: a placement group, and a worker for each rank."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from quantmesh_infer.control import cluster, spares
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loaders import Loaders
from quantmesh_infer.control.loading import Loading, Report, UnusableGpuError
from quantmesh_infer.control.ranks import WATCH_SECONDS, RankLostError, ask, ask_all, find, ping
from quantmesh_infer.control.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.engine.sizing import Claim
from quantmesh_infer.worker.actor import Pulse, Started
from quantmesh_infer.worker.process import Place, Remains
from quantmesh_protos import tasks
from quantmesh_protos.errors import InternalError, NotFoundError, QuantmeshError, UnavailableError
from quantmesh_protos.memory import Memory
from quantmesh_protos.v1.admin_pb2 import DeployEvent

logger = logging.getLogger(__name__)

_HANG_SECONDS = 20  # with work to do, and no task of any kernel done
_OPAQUE_HANG_SECONDS = 300  # on a GPU and in vLLM, only whole steps can be seen, and one may have to compile
_MEET_SECONDS = 300  # for ranks to map an entry and meet
_COMPILE_SECONDS = 3600
_DRAIN_SECONDS = 600
_FIRST_ATTEMPTS = 3
_LONGEST_PAUSE = 10


class _EntryGoneError(InternalError):
    """The replica's entry has left the store. The next attempt loads it again."""


@dataclass(frozen=True)
class Site:
    """What every replica needs of its controller."""

    loaders: Loaders
    reserves_cpus: bool
    changed: Callable[[], None]
    ranks_on: Callable[[str, Deployment], int]  # that compute on a node's cores while that model does
    measured: Callable[[str, Memory, bool], None]  # a node, its memory, and whether a worker has just started
    loading: Loading
    pool: spares.NodePool


class ReplicaSupervisor:
    """Starts a replica, watches it and restarts it.

    With a `record`, it takes over the workers of an earlier controller. With an empty one, nobody waits for it, so it
    keeps trying for as long as it is wanted.
    """

    def __init__(
        self, site: Site, deployment: Deployment, report: Report, record: dict[str, Any] | None = None
    ) -> None:
        self._site, self._deployment, self._report = site, deployment, report
        saved = record or {}
        self.name: str = saved.get("name") or f"{deployment.id}/{uuid.uuid4().hex[:8]}"
        self.workers: list[str] = saved.get("workers", [])
        self.places = [Place(**place) for place in saved.get("places", ())]
        self.started = Started(**saved["started"]) if saved.get("started") else None
        self.claims = {node: Claim(**claim) for node, claim in saved.get("claims", {}).items()}
        self.pages = 0  # its KV cache's share, if it has claims
        self.touched_pages = 0
        self.state = "ready" if self.started else "restarting" if record else "starting"
        self.restarts: int = saved.get("restarts", 0)
        self.last_restart_cause: str = saved.get("last_restart_cause", "")
        self.problem = ""  # why it is not ready
        self.blocked = False  # by a problem that only the user can mend
        self.first_start: asyncio.Future[None] = asyncio.Future()  # after it, no failure is final
        self.progress = ""  # of its load
        if record is not None:
            self.first_start.set_result(None)
        self._inquests: set[asyncio.Task[None]] = set()
        self._group: Any = None
        self._spares: spares.Spares | None = None
        # The ids of those that its workers hold, if that is known.
        self._adapters: set[str] | None = set() if deployment.compiles else None
        self._adapter_lock = asyncio.Lock()
        self._shares_changed = asyncio.Event()
        self._checked_gpus: set[tuple[str, str]] = set()  # by node and id
        self._task = tasks.supervise(f"keeps a replica of {deployment.options.name!r}", self._run)

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "workers": self.workers,
            "places": [asdict(place) for place in self.places],
            "started": self.started and asdict(self.started),
            "claims": {node: asdict(claim) for node, claim in self.claims.items()},
            "restarts": self.restarts,
            "last_restart_cause": self.last_restart_cause,
        }

    def nodes(self) -> set[str]:
        return set(self.rank_nodes())

    def rank_nodes(self) -> list[str]:
        """Where each worker's resources are reserved."""
        if self.places or self._group is None:
            return [place.node_id for place in self.places]
        return cluster.nodes_of(self._group)

    def review_shares(self) -> None:
        self._shares_changed.set()

    async def remove(self) -> None:
        """Drains the replica, and frees its resources.

        Call it once the replica is out of the routes. Its requests finish first.
        """
        self.state = "draining"
        self._task.cancel()
        await asyncio.wait([self._task])
        if self.started and (leader := cluster.find_actor(self.workers[0])):
            with contextlib.suppress(RankLostError):
                await tasks.first_of(ask(0, _DRAIN_SECONDS, leader.drain.remote()), self._watch())
        if self._spares:
            self._spares.close()
        spares.kill(self.workers)
        cluster.release(self.name)

    async def _run(self) -> None:
        options, failures = self._deployment.options, 0
        cpus = (options.threads or 1) if self._site.reserves_cpus else 0.001
        ranks = options.tensor_parallel_size // options.workers  # of each worker
        bundle = {"CPU": cpus * ranks} | ({"GPU": ranks} if options.device == "cuda" else {})
        self._group = cluster.reserve(self.name, [bundle] * options.workers)
        source: spares.Spares
        if self._deployment.compiles:
            self._spares = source = spares.BundleSpares(self._group, self._start_seconds)
        else:
            self._spares = source = spares.NodeSpares(self._site.pool, self._group)
        while True:
            try:
                if not self.started:
                    await self._start(source)
                    failures, self.state, self.problem, self.blocked = 0, "ready", "", False
                    self._site.changed()
                    if not self.first_start.done():
                        self.first_start.set_result(None)
                source.keep()
                await self._watch()
            except Exception as error:  # whatever it was, the replica is still wanted
                failures += not self.started
                is_final = isinstance(error, QuantmeshError) and not isinstance(error, _EntryGoneError)
                if not self.first_start.done() and (is_final or failures == _FIRST_ATTEMPTS):
                    self.first_start.set_exception(await self._final_error(error))
                    return
                if not isinstance(error, _EntryGoneError):
                    self._note_failure(error)
            if self.problem:
                self.state = "restarting"
            self.started, self.places, self.touched_pages, self.progress = None, [], 0, ""
            self._site.changed()
            spares.kill(self.workers)
            self.workers = []
            await asyncio.sleep(min(_LONGEST_PAUSE, 0.05 * (2 ** min(failures, 10) - 1)))

    async def _final_error(self, error: Exception) -> QuantmeshError:
        if isinstance(error, RankLostError):
            account, remains = await self._examine(error, self.places)
            return InternalError(f"a replica could not start: {account}{remains.quoted()}")
        return error if isinstance(error, QuantmeshError) else InternalError(f"a replica could not start: {error!r}")

    def _note_failure(self, error: Exception) -> None:
        """Records a failure for `status` and the log. The restart does not wait for the worker to be examined."""
        was_ready, places, before = bool(self.started), self.places, self.problem
        name = self._deployment.options.name
        if isinstance(error, RankLostError):
            first_account = error.describe(places[error.rank] if places else None, Remains())
        else:
            first_account = str(error) if isinstance(error, QuantmeshError) else repr(error)
        self.problem = first_account
        needs_user = isinstance(error, QuantmeshError) and not isinstance(error, InternalError | UnavailableError)
        self.blocked = needs_user and first_account == before  # once may be a race with whoever changed the files
        if was_ready:
            self.restarts += 1
            self._deployment.restarts += 1
            self.last_restart_cause = first_account
        event = "is restarting" if was_ready else "could not start"

        async def inquire(loss: RankLostError) -> None:
            account, remains = await self._examine(loss, places)
            logger.warning("A replica of %r %s: %s%s", name, event, account, remains.quoted())
            if self.problem == first_account:
                self.problem = account
            if self.last_restart_cause == first_account:
                self.last_restart_cause = account
                self._site.changed()

        if isinstance(error, RankLostError):
            self._inquests = {each for each in self._inquests if not each.done()}
            self._inquests.add(tasks.supervise("examines a lost worker", lambda loss=error: inquire(loss)))  # type: ignore[misc]
        elif first_account != before:
            unexpected = None if isinstance(error, QuantmeshError) else error
            logger.warning("A replica of %r %s: %s", name, event, first_account, exc_info=unexpected)

    async def _examine(self, loss: RankLostError, places: list[Place]) -> tuple[str, Remains]:
        place = places[loss.rank] if places else None
        remains = await self._site.loaders.examine(place) if place else Remains()
        return loss.describe(place, remains), remains

    @property
    def _start_seconds(self) -> int:
        return _COMPILE_SECONDS if self._deployment.compiles else _MEET_SECONDS

    async def _start(self, source: spares.Spares) -> None:
        spares.kill(self.workers)  # an earlier controller may have left some half started
        await self._until_placed()
        (self.workers, warm), self._adapters = source.take(), set()
        patience = FROZEN_SECONDS if warm else START_SECONDS if self.restarts else _MEET_SECONDS
        actors, self.places, located = find(self.workers), [], asyncio.Event()
        for node in self.nodes():
            self._site.loaders.on(node)  # starts while the workers do

        async def keep_in_sight() -> None:
            self.places = await ask_all(patience, [actor.locate.remote() for actor in actors])
            located.set()
            await ping(actors, _MEET_SECONDS if self._deployment.compiles else START_SECONDS)

        await tasks.first_of(self._bring_up(actors, located), keep_in_sight())

    async def _until_placed(self) -> None:
        if not self.first_start.done():
            return await cluster.until_placed(self._group, self._deployment.options.placement_timeout)
        while True:
            with contextlib.suppress(UnavailableError):
                return await cluster.until_placed(self._group, WATCH_SECONDS)
            self.problem = f"it waits to be placed: {cluster.describe_demand(self._group)}"

    async def _bring_up(self, actors: list[Any], located: asyncio.Event) -> None:
        """Loads the model and starts the ranks. On a CPU, the load does not wait for the workers to be `located`."""
        deployment, nodes = self._deployment, self.nodes()
        if deployment.options.device == "cuda":
            await located.wait()
            await self._prepare_gpus(actors)
        async with contextlib.AsyncExitStack() as held:
            for node in nodes:
                if deployment.passed_through or not deployment.is_loaded_on(node):
                    await self._load(node, held)
            await located.wait()
            try:
                results = await self._start_ranks(actors)
            except NotFoundError:  # an entry was evicted or deleted
                for node in nodes:
                    deployment.forget_entries(node)
                raise _EntryGoneError("its entry has left the store") from None
        self.claims = {}
        for place, (_, claim) in zip(self.places, results, strict=True):
            if claim:
                others = self.claims[place.node_id].page_bytes if place.node_id in self.claims else 0
                self.claims[place.node_id] = replace(claim, page_bytes=claim.page_bytes + others)
        await self._take_pulse(actors, 0, starting=True)
        while self._lacks_adapters:
            await self._hold_adapters()
        self.started = results[0][0]
        for notice in self.started.notices:
            self._report(DeployEvent(notice=notice))

    async def _prepare_gpus(self, actors: list[Any]) -> None:
        """Shows the workers their GPUs, and checks those.

        A restart on the same GPUs does not wait for them to be checked again.
        """
        calls = []
        for actor, own in zip(actors, self.places, strict=True):
            on_node = [gpu for place in self.places if place.node_id == own.node_id for gpu in place.gpus]
            calls.append(actor.show_gpus.remote(on_node))
        await ask_all(FROZEN_SECONDS, calls)
        if (gpus := {(place.node_id, gpu) for place in self.places for gpu in place.gpus}) != self._checked_gpus:
            options = self._deployment.model_options()
            for problem in filter(None, await ask_all(_COMPILE_SECONDS, [a.check_gpu.remote(options) for a in actors])):
                raise UnusableGpuError(problem)
            self._checked_gpus = gpus

    async def _load(self, node: str, held: contextlib.AsyncExitStack) -> None:
        def report(event: DeployEvent) -> None:
            if event.stage:
                self.progress = f"{event.stage} {event.done_bytes / max(1, event.total_bytes):.0%}"
            self._report(event)

        await self._site.loading.load(self._deployment, list(self._deployment.adapters), node, report, held)
        self.progress = ""

    async def update_adapters(self) -> None:
        """Has running workers hold the deployment's adapters. Workers that start later do so by themselves."""
        if self.started:
            with contextlib.suppress(RankLostError):
                await self._hold_adapters()

    @property
    def _lacks_adapters(self) -> bool:
        """Whether its workers hold any others than the deployment's."""
        return self._adapters != {each.id for each in self._deployment.adapters}

    async def _hold_adapters(self) -> None:
        deployment, places, workers = self._deployment, self.places, self.workers
        async with self._adapter_lock, contextlib.AsyncExitStack() as held:
            while workers is self.workers and self._lacks_adapters:
                for node in {place.node_id for place in places}:
                    while not deployment.is_loaded_on(node):
                        await self._load(node, held)
                with contextlib.suppress(KeyError):  # an adapter came meanwhile
                    paths = {each.id: [each.entries[place.node_id] for place in places] for each in deployment.adapters}
                    self._adapters = None
                    if not await ask(0, _MEET_SECONDS, find(workers)[0].set_adapters.remote(paths)):
                        for place in places:
                            deployment.forget_entries(place.node_id)
                    elif workers is self.workers:
                        self._adapters = set(paths)

    async def _start_ranks(self, actors: list[Any]) -> list[tuple[Started, Claim | None]]:
        options, secret, address = self._deployment.model_options(), cluster.secret(), ""
        entries, seconds = dict(self._deployment.entries), self._start_seconds
        if self.nodes() - entries.keys():
            raise NotFoundError
        if len(actors) > 1:
            address = await ask(0, seconds, actors[0].open_rendezvous.remote(len(self.nodes()) > 1))

        async def start(rank: int) -> Any:
            node = self.places[rank].node_id
            paths = entries[node], self._deployment.draft_entries[node]
            neighbours = self._site.ranks_on(node, self._deployment)
            result = await actors[rank].start.remote(*paths, options, rank, address, secret, neighbours)
            if isinstance(result, QuantmeshError):  # at once, since the others would wait for this rank
                raise result
            return result

        return await ask_all(seconds, [start(rank) for rank in range(len(actors))])

    async def _watch(self) -> None:
        """Fails when any rank dies or stops answering, or a step hangs. Meanwhile it keeps them to their shares."""
        actors = find(self.workers)
        await tasks.first_of(self._watch_steps(actors), self._keep_to_shares(actors))

    async def _watch_steps(self, actors: list[Any]) -> None:
        patience, stuck = _OPAQUE_HANG_SECONDS if self._deployment.compiles else _HANG_SECONDS, 0
        while stuck < patience:
            pulses = await self._take_pulse(actors, WATCH_SECONDS)
            stuck = stuck + WATCH_SECONDS if pulses[0].busy and not any(each.progressed for each in pulses) else 0
        raise RankLostError(0, f"made no progress in a step for {patience} s")

    async def _keep_to_shares(self, actors: list[Any]) -> None:
        told = None
        while True:
            self._shares_changed.clear()
            shares = [(self._site.ranks_on(place.node_id, self._deployment), self.pages) for place in self.places]
            if shares != told and self.started:
                calls = [actor.share.remote(*share) for actor, share in zip(actors, shares, strict=True)]
                kernels, *_ = await ask_all(FROZEN_SECONDS, calls)
                self.started, told = replace(self.started, kernels=kernels), shares
            await self._shares_changed.wait()

    async def _take_pulse(self, actors: list[Any], seconds: float, starting: bool = False) -> list[Pulse]:
        pulses: list[Pulse] = await ask_all(FROZEN_SECONDS, [actor.watch.remote(seconds) for actor in actors])
        self.places, self.touched_pages = [pulse.place for pulse in pulses], pulses[0].touched_pages
        if self.claims:
            for pulse in pulses:
                self._site.measured(pulse.place.node_id, pulse.memory, starting)
        return pulses
