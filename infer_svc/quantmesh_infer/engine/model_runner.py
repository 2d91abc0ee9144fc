"""Runs one rank's part of a model on its back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from quantmesh_infer.engine.adapters import Adapters
from quantmesh_infer.engine.backends.cpu import CpuBackend
from quantmesh_infer.engine.backends.gpu_memory import CONTEXT_BYTES
from quantmesh_infer.engine.backends.interface import Backend, StepResults
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.cache.layout import pages_for
from quantmesh_infer.engine.cache.planning import plan_cache
from quantmesh_infer.engine.prefixes.identity import computation_digest
from quantmesh_infer.engine.prefixes.store import PrefixStore, StoredModel
from quantmesh_infer.engine.ranks.commands import RunBatch, SetAdapters, TrimCache
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_infer.model.descriptions import describe_model
from quantmesh_infer.model.shard import Shard, map_shard
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import AdaptableStep, Description, Floats, Step, StepConfig, UnsupportedOpError
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import NotFoundError, QuantmeshError, invalid
from quantmesh_protos.options import ModelOptions, StoreOptions


class ModelRunner:
    """A `Rank`. With `ranks` it is one of several: the engine calls rank 0, and the others `follow`.

    `plan_cache` explains `shares_memory`. A model and its draft model run `beside` each other: they take turns on the
    same threads, or share what one model may have of a GPU. Without `store_options`, no prefix outlives it.
    """

    def __init__(
        self,
        entry: Entry,
        options: ModelOptions,
        ranks: RankGroup | None = None,
        shares_memory: bool = False,
        beside: "ModelRunner | None" = None,
        store_options: StoreOptions | None = None,
        is_draft: bool = False,
    ) -> None:
        self.prefixes: PrefixStore | None = None
        self._ranks = ranks or RankGroup()
        self._launched: RunBatch | None = None
        comm = self._ranks.comm
        self.shard = map_shard(entry, self._ranks.rank, huge_pages=options.device != "cuda")
        self._backend = _open_backend(self.shard, options, comm, beside)
        try:
            plan = plan_cache(self.shard, options, self._backend.limits, shares_memory, self._ranks.minimum)
            # The model comes first, and then its prediction head or its assistant if it has one.
            self._steps = self._backend.compile(describe_model(self.shard, comm), plan.step_config)
        except BaseException as error:
            self.close()
            if isinstance(error, UnsupportedOpError):
                raise invalid("device", f"{error}; choose another device") from None
            raise
        self._adapters = Adapters(cast(AdaptableStep, self._steps[0]), self._ranks.rank)
        self._cache_bytes = plan.rank_bytes
        # The option for the KV cache's type is there to save memory, of which a tower's cache takes little.
        self._tower_dtype = sizing.cache_dtype(
            entry.manifest.dtype, options.model_copy(update={"kv_cache_dtype": "auto"})
        )

        self.vocab_size = entry.manifest.spec.vocab_size
        self.max_model_len = plan.size.max_model_len
        self.pages = plan.size.pages
        self.state_slots = plan.size.state_slots
        self.windows = plan.windows
        self.step_tokens = plan.step_config.max_tokens - sizing.span_tokens(entry.manifest.spec)
        self.claim = plan.claim
        self.is_async = self._backend.is_async
        self.stages = self._ranks.stages
        self.runs_trees = self._backend.runs_trees
        self.notices = list(self._backend.notices)
        if plan.size.notice:
            self.notices.append(plan.size.notice)

        reuses_prefixes = options.enable_prefix_caching and not entry.manifest.spec.HasField("pooling")
        if reuses_prefixes and store_options and store_options.prefix_cache_max_bytes != 0:
            digest = computation_digest(entry.manifest, options, plan, self._backend.arithmetic, is_draft)
            model = StoredModel(entry, store_options, digest)
            self.prefixes = PrefixStore(model, self._backend, self._steps, self._ranks)
            self.notices += self.prefixes.notices

    @property
    def gpu_bytes(self) -> int:
        """The most that it takes of its GPU. On a CPU it is zero."""
        return self._backend.fixed_bytes + self._cache_bytes if self._backend.limits.is_dedicated else 0

    @property
    def gpu_share(self) -> float:
        """The fraction of its GPU that it takes, with the process's CUDA context. On a CPU it is zero."""
        if not self._backend.limits.is_dedicated:
            return 0.0
        return (self.gpu_bytes + CONTEXT_BYTES) / self._backend.total_bytes

    @property
    def kernels(self) -> str:
        return self._backend.kernels

    @property
    def threads(self) -> int:
        return self._backend.threads

    def share_cores(self, ranks: int) -> None:
        self._backend.share_cores(ranks)

    def take_progress(self) -> bool:
        has_restored = self.prefixes is not None and self.prefixes.take_progress()
        return self._backend.take_progress() or has_restored

    def close(self) -> None:
        if self.prefixes:
            self.prefixes.close()
            self.prefixes = None
        self._backend.close()

    def send_saves(self) -> None:
        """Starts to save the blocks that were finished since the last call, and stops saving any that were evicted."""
        if self.prefixes:
            self.prefixes.send_changes()

    def adapter_version(self, number: int) -> str:
        return self._adapters.version(number)

    def compile_tower(self, descriptions: Sequence[tuple[Description, int]]) -> list[Step]:
        """Compiles the vision tower's descriptions for so many rows each, on this rank alone."""
        return self._backend.compile_tower(
            [(describe, StepConfig(rows, pages_for(rows), self._tower_dtype)) for describe, rows in descriptions]
        )

    def run(self, batch: Batch) -> Mapping[str, Floats]:
        """Runs a batch on every rank, and gives its outputs without sampling."""
        self.send_saves()
        return self._ranks.run(RunBatch(batch), lambda command: self._steps[0](command.batch))

    def launch(self, batch: Batch, use_prediction_head: bool = False) -> None:
        """Starts a batch on every rank. `collect` must come before the next launch."""
        self.send_saves()
        step = self._step(use_prediction_head)
        command = RunBatch(batch, use_prediction_head)
        if self.stages == 1 or use_prediction_head:
            self._ranks.run_in_stage(command, lambda _: self._backend.launch(step, batch))
        else:
            self._launched = command

    def collect(
        self, draws: Callable[[], Sequence[Draw]], use_prediction_head: bool = False
    ) -> Callable[[], StepResults]:
        """Gives a function that waits for the last launch. A GPU samples from its logits itself, with these draws."""
        step = self._step(use_prediction_head)
        if self._launched is None:
            return self._backend.collect(step, draws)

        def run_last_stage(command: RunBatch) -> Callable[[], StepResults]:
            self._backend.launch(step, command.batch)
            return self._backend.collect(step, draws)

        # A batch enters a pipeline only now, since its draws must be at hand whenever it comes back.
        turn = self._ranks.submit(self._launched, run_last_stage)
        self._launched = None
        return lambda: self._ranks.finish(turn)()

    @property
    def arrival_time(self) -> float:
        """When this rank's stage began with the latest batch that has passed a pipeline."""
        return self._ranks.arrival_time

    def drain(self) -> None:
        """Waits until no batch is in the pipeline."""
        self._ranks.drain()

    def run_with_draws(self, batch: Batch, draws: Sequence[Draw], use_prediction_head: bool = False) -> StepResults:
        """Runs a batch and waits for it. A GPU samples from its logits itself, with these draws."""
        self.launch(batch, use_prediction_head)
        wait = self.collect(lambda: draws, use_prediction_head)
        return wait()

    def trim_cache(self, first_page: int, first_slot: int) -> None:
        """Has every rank give back its caches' memory from that page and that state slot on."""
        self.send_saves()
        self._ranks.submit(TrimCache(first_page, first_slot), self._trim_local_cache)

    def set_adapters(self, paths: Mapping[int, Sequence[str]]) -> None:
        """Has every rank hold exactly these adapters. `paths` maps each one's number to its entry on every rank."""
        is_missing, is_out_of_memory = self._ranks.run(SetAdapters(paths), self._set_local_adapters)
        if is_missing:
            raise NotFoundError("an adapter's entry has left the store")
        if is_out_of_memory:
            raise QuantmeshError("the GPU has no room for the adapter; lower the model's --gpu-memory-utilization")

    def follow(self) -> None:
        """Repeats rank 0's commands, until a rank fails."""
        with self._ranks.abort_on_failure():
            while True:
                self.follow_once()

    def follow_once(self) -> None:
        command = self._ranks.receive()
        if isinstance(command, TrimCache):
            self._trim_local_cache(command)
        elif isinstance(command, SetAdapters):
            self._set_local_adapters(command)
        elif isinstance(command, RunBatch) and self._ranks.passes_batches_on:
            outputs = {name: rows.ravel() for name, rows in self._steps[0](command.batch).items()}
            self._ranks.pass_on(RunBatch({**command.batch, **outputs}))
        elif isinstance(command, RunBatch):
            self._backend.launch(self._step(command.use_prediction_head), command.batch)
        else:
            assert self.prefixes
            self.prefixes.run(command)

    def _step(self, use_prediction_head: bool) -> Step:
        return self._steps[1 if use_prediction_head else 0]

    def _trim_local_cache(self, command: TrimCache) -> None:
        for step in self._steps:
            self._backend.trim_cache(step, command.first_page, command.first_slot)

    def _set_local_adapters(self, command: SetAdapters) -> list[bool]:
        """Tells whether any rank could not find an adapter, and whether any rank had no room for one."""
        is_missing = False
        is_out_of_memory = False
        try:
            self._adapters.keep_only({number: paths[self._ranks.rank] for number, paths in command.paths.items()})
        except NotFoundError:
            is_missing = True
        except MemoryError:
            is_out_of_memory = True
        return self._ranks.any([is_missing, is_out_of_memory])


def _open_backend(
    shard: Shard, options: ModelOptions, comm: Communicator | None, beside: ModelRunner | None
) -> Backend:
    if options.device != "cuda":
        return beside._backend if beside else CpuBackend(options, comm)
    # This import is slow, since it brings in torch.
    from quantmesh_infer.engine.backends.gpu import GpuBackend

    return GpuBackend(shard, options, comm, beside.gpu_bytes if beside else 0)
