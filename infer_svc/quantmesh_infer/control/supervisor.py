"""Keeps one replica running: a placement group, and a worker for each rank."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.held_adapters import HeldAdapters
from quantmesh_infer.control.loading import Loading, Report, UnusableGpuError
from quantmesh_infer.control.ray import cluster, spares
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_infer.control.ray.placement import Placement, gpus_per_worker
from quantmesh_infer.control.ray.ranks import WATCH_SECONDS, RankLostError, ask, ask_all, find, ping
from quantmesh_infer.control.ray.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.worker.actor import Pulse, Started
from quantmesh_infer.worker.process import Place, Remains, Seat
from quantmesh_protos.errors import InternalError, NotFoundError, QuantmeshError, UnavailableError
from quantmesh_protos.runtime import tasks
from quantmesh_protos.runtime.memory import Memory
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.model_pb2 import Manifest

logger = logging.getLogger(__name__)

_HANG_SECONDS = 20  # with work to do, and no task of any kernel done
_OPAQUE_HANG_SECONDS = 300  # on a GPU and in vLLM, only whole steps can be seen, and one may have to compile
_MEET_SECONDS = 300  # for ranks to map an entry and meet
_COMPILE_SECONDS = 3600
_DRAIN_SECONDS = 600
_FIRST_ATTEMPTS = 3
_LONGEST_PAUSE = 10
_FIRST_GPU_WAIT_SECONDS = 0.1
_FREED_GPU_SECONDS = 1.5  # for Ray to notice that a GPU has been given up


class _StartAgainError(InternalError):
    """Nothing has failed, but the replica's entry has left the store, or its reservation has moved to another card."""


@dataclass(frozen=True)
class Site:
    """What every replica needs of its controller."""

    loaders: Loaders
    reserves_cpus: bool
    changed: Callable[[], None]
    ranks_on: Callable[[str, Deployment], int]  # that compute on a node's cores while that model does
    measured: Callable[[str, Memory, bool], None]  # a node, its memory, and whether a worker has just started
    loading: Loading
    pool: spares.Pool
    make_gpu_room: Callable[[Deployment], Awaitable[bool]]  # tells whether waiting for a GPU makes sense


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
        self._placement: Placement | None = None
        self._gpu_seats: list[Seat] = []  # where it has started, if that is on GPUs
        self._adapters = HeldAdapters(deployment, self._load)
        self._shares_changed = asyncio.Event()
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
        if self.places or self._placement is None:
            return [place.node_id for place in self.places]
        return self._placement.nodes()

    def spare_seats(self) -> list[Seat]:
        """Where a restart would need spares. A spare opens a card only once a worker has run on it."""
        return self._gpu_seats if self.holds_gpus else list(map(Seat, self.rank_nodes()))

    @property
    def holds_gpus(self) -> bool:
        return self._deployment.options.device == "cuda"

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
        spares.kill(self.workers)
        cluster.release(self.name)

    async def _run(self) -> None:
        failures = 0
        self._placement = Placement(self.name, self._deployment.options, self._site.reserves_cpus)
        if self.started and self.holds_gpus:  # An earlier controller has started it.
            with contextlib.suppress(RankLostError):
                self._gpu_seats = self._deployment.last_gpu_seats = await self._placement.seats()
                self._site.changed()
        while True:
            try:
                if not self.started:
                    await self._start()
                    failures, self.state, self.problem, self.blocked = 0, "ready", "", False
                    self._site.changed()
                    if not self.first_start.done():
                        self.first_start.set_result(None)
                await self._watch()
            except Exception as error:  # whatever it was, the replica is still wanted
                failures += not self.started
                is_final = isinstance(error, QuantmeshError) and not isinstance(error, _StartAgainError)
                if not self.first_start.done() and (is_final or failures == _FIRST_ATTEMPTS):
                    self.first_start.set_exception(await self._final_error(error))
                    return
                if not isinstance(error, _StartAgainError):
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

    async def _start(self) -> None:
        spares.kill(self.workers)  # an earlier controller may have left some half started
        seats = await self._until_placed()
        self.workers, warm = self._site.pool.take(seats)
        self._adapters.note_new_workers()
        patience = FROZEN_SECONDS if warm else START_SECONDS if self.restarts else _MEET_SECONDS
        actors, self.places, located = find(self.workers), [], asyncio.Event()
        for node in self.nodes():
            self._site.loaders.on(node)  # starts while the workers do

        async def keep_in_sight() -> None:
            self.places = await ask_all(patience, [actor.locate.remote() for actor in actors])
            located.set()
            await ping(actors, _MEET_SECONDS if self._deployment.compiles else START_SECONDS)

        await tasks.first_of(self._bring_up(actors, seats, located), keep_in_sight())

    async def _until_placed(self) -> list[Seat]:
        """Waits for the replica's resources. A caller hears at once if it lacks a GPU that nothing would ever free."""
        placement = self._placement
        assert placement
        began = time.monotonic()
        timeout = self._deployment.options.placement_timeout
        has_caller = not self.first_start.done()
        seconds = _FIRST_GPU_WAIT_SECONDS if self.holds_gpus else WATCH_SECONDS
        may_wait = True
        has_told = False
        while not await placement.wait(min(seconds, timeout) if has_caller else seconds):
            demand = placement.describe_demand()
            if not has_caller:
                self.problem = f"it waits to be placed: {demand}"
            if self.holds_gpus and placement.lacks_room:
                if has_caller and not may_wait:
                    way_out = "give this model or another a lower --gpu-memory-utilization, or undeploy one"
                    raise UnusableGpuError(f"no GPU has room for a replica: {demand}; {way_out}")
                may_wait = await self._site.make_gpu_room(self._deployment)
                seconds = _FREED_GPU_SECONDS
                if may_wait and not has_told:
                    has_told = True
                    self._report(DeployEvent(notice=f"A replica waits for a GPU: {demand}"))
            if has_caller and may_wait and time.monotonic() - began > timeout:
                raise UnavailableError(
                    f"a replica could not be placed in {timeout:g} s: {demand}; "
                    "add nodes, or ask for fewer replicas, ranks or threads"
                )
        return await placement.seats()

    async def _bring_up(self, actors: list[Any], seats: list[Seat], located: asyncio.Event) -> None:
        """Loads the model and starts the ranks. The load does not wait for the workers, or for their GPUs."""
        deployment, nodes = self._deployment, self.nodes()
        plans: asyncio.Queue[tuple[str, Manifest] | None] = asyncio.Queue()  # by node; None ends them

        async def load() -> None:
            for node in nodes:
                if deployment.passed_through or not deployment.is_loaded_on(node):
                    await self._load(node, held, lambda manifest, node=node: plans.put_nowait((node, manifest)))  # type: ignore[misc]
            plans.put_nowait(None)

        async def prepare_workers() -> None:
            await located.wait()
            if self.holds_gpus:
                await self._prepare_gpus(actors, seats, plans)

        async with contextlib.AsyncExitStack() as held:
            await tasks.all_of(load(), prepare_workers())
            try:
                results = await self._start_ranks(actors)
            except NotFoundError:  # an entry was evicted or deleted
                for node in nodes:
                    deployment.forget_entries(node)
                raise _StartAgainError("its entry has left the store") from None
        if self.holds_gpus:
            await self._give_back_share(results[0][0].gpu_share, seats)
            self._gpu_seats = deployment.last_gpu_seats = seats
        self.claims = {}
        for place, (_, claim) in zip(self.places, results, strict=True):
            if claim:
                others = self.claims[place.node_id].page_bytes if place.node_id in self.claims else 0
                self.claims[place.node_id] = replace(claim, page_bytes=claim.page_bytes + others)
        await self._take_pulse(actors, 0, starting=True)
        while self._adapters.are_outdated:
            await self._hold_adapters()
        self.started = results[0][0]
        for notice in self.started.notices:
            self._report(DeployEvent(notice=notice))

    async def _prepare_gpus(
        self, actors: list[Any], seats: list[Seat], plans: asyncio.Queue[tuple[str, Manifest] | None]
    ) -> None:
        """Shows the workers their GPUs, checks any that the model has not run on, and has the kernels compiled."""
        options = self._deployment.model_options()
        pairs = list(zip(actors, seats, strict=True))
        await ask_all(START_SECONDS, [actor.take_seat.remote(seat, False) for actor, seat in pairs])
        if seats != self._deployment.last_gpu_seats:
            problems = await ask_all(_COMPILE_SECONDS, [actor.check_gpu.remote(options) for actor in actors])
            for problem in filter(None, problems):
                raise UnusableGpuError(problem)
        while plan := await plans.get():
            node, manifest = plan
            ranks = [rank for rank, seat in enumerate(seats) if seat.node_id == node]
            calls = [actors[rank].compile_ahead.remote(manifest.SerializeToString(), options, rank) for rank in ranks]
            await ask_all(_COMPILE_SECONDS, calls)

    async def _give_back_share(self, needed: float, seats: list[Seat]) -> None:
        """Reserves only what a model needs that keeps no KV cache, so that an embedding model blocks no card."""
        assert self._placement
        options = self._deployment.options
        if needed:
            share = min(options.gpu_memory_utilization, math.ceil(needed * 100) / 100)
            self._deployment.options = options = options.model_copy(update={"gpu_memory_utilization": share})
        if gpus_per_worker(options) < self._placement.gpus_per_worker:
            self._placement.release()
            self._placement = Placement(self.name, options, self._site.reserves_cpus)
            if await self._until_placed() != seats:
                raise _StartAgainError("its reservation has moved to another card")

    async def _load(
        self, node: str, held: contextlib.AsyncExitStack, on_planned: Callable[[Manifest], None] = lambda _: None
    ) -> None:
        def report(event: DeployEvent) -> None:
            if event.stage:
                self.progress = f"{event.stage} {event.done_bytes / max(1, event.total_bytes):.0%}"
            self._report(event)

        await self._site.loading.load(
            self._deployment, self._deployment.usable_adapters, node, report, held, on_planned
        )
        self.progress = ""

    async def update_adapters(self) -> None:
        """Has running workers hold the deployment's adapters. Workers that start later do so by themselves."""
        if self.started:
            with contextlib.suppress(RankLostError):
                await self._hold_adapters()

    async def _hold_adapters(self) -> None:
        workers = self.workers
        await self._adapters.update(workers, self.places, are_running=lambda: workers is self.workers)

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
