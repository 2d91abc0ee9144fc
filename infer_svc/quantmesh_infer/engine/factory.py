"""Opens the engine that a model's options ask for."""

import contextlib
import functools

from quantmesh_infer.engine import follower
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.native_engine import NativeEngine
from quantmesh_infer.engine.pooling_engine import PoolingEngine
from quantmesh_infer.engine.ranks import processes
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_infer.engine.vllm_engine import VllmEngine
from quantmesh_infer.model.decoder import declare_states
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions, StoreOptions

# On a GPU, a draft model's KV cache may always take this much, however small its weights are.
_DRAFT_CACHE_ALLOWANCE_BYTES = 512 << 20
_DRAFT_STATE_SLOTS = 4


def start_engine(
    entry: Entry,
    options: ModelOptions,
    held: contextlib.ExitStack,
    draft: Entry | None,
    store_options: StoreOptions | None = None,
) -> Engine:
    """Starts every rank without Ray, and gives rank 0. The others are child processes, which end when `held` closes."""
    if options.workers == 1:
        return open_engine(entry, options, draft=draft, store_options=store_options)
    ranks = processes.start_followers(follower.__name__, entry, options, store_options, held)
    engine = open_engine(entry, options, ranks, draft=draft, store_options=store_options)
    engine.share_cores(options.workers)
    return engine


def open_engine(
    entry: Entry,
    options: ModelOptions,
    ranks: RankGroup | None = None,
    shares_memory: bool = False,
    draft: Entry | None = None,
    store_options: StoreOptions | None = None,
) -> Engine:
    """Opens rank 0. `draft` holds the draft model, and `ModelRunner` says what the other arguments are for."""
    if options.engine == "vllm":
        return VllmEngine(entry, options)
    if entry.manifest.spec.HasField("pooling"):
        if options.speculation.is_demanded:
            raise invalid("speculative_config", "this model generates no text; leave the option out")
        return PoolingEngine(ModelRunner(entry, options, ranks, shares_memory))
    open_runner = functools.partial(ModelRunner, store_options=store_options if options.enable_prefix_caching else None)
    if draft and options.device == "cuda":
        # The draft model opens first, since the model's KV cache takes all that is left of their share of the GPU.
        draft_runner = open_runner(draft, _gpu_draft_options(draft, options), is_draft=True)
        try:
            return NativeEngine(open_runner(entry, options, ranks, beside=draft_runner), options, draft_runner)
        except BaseException:
            draft_runner.close()
            raise
    runner = open_runner(entry, options, ranks, shares_memory)
    if not draft:
        return NativeEngine(runner, options)
    draft_options = ModelOptions(model=options.model, max_num_seqs=1, device="cpu")
    return NativeEngine(runner, options, open_runner(draft, draft_options, beside=runner, is_draft=True))


def _gpu_draft_options(draft: Entry, options: ModelOptions) -> ModelOptions:
    """Sizes a draft model's cache for one context, unless that would take more memory than its weights do."""
    manifest = draft.manifest
    spec = manifest.spec
    length = min(spec.max_positions, (options.max_model_len or spec.max_positions) + PAGE)
    context_bytes = sizing.context_bytes(spec, manifest.dtype, length)
    max_context_bytes = max(_DRAFT_CACHE_ALLOWANCE_BYTES, manifest.shards[0].size)
    # Recurrent states get a quarter of a cache's budget, so the budget needs four times their size.
    state_bytes = 4 * _DRAFT_STATE_SLOTS * sizing.slot_bytes(declare_states(spec))
    return ModelOptions(
        model=options.model,
        max_num_seqs=1,
        device="cuda",
        gpu_memory_utilization=options.gpu_memory_utilization,
        kv_cache_memory_bytes=state_bytes + min(context_bytes, max_context_bytes),
    )
