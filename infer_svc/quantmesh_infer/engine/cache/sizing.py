"""Settles the context length and the size of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache.layout import longest_sequence, pages_for, pages_needed, plan_layout, window_pages
from quantmesh_infer.engine.cache.state_slots import SNAPSHOTS
from quantmesh_infer.model.decoder import declare_caches
from quantmesh_kernels.ops import PAGE, StateCache
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec

MAX_PAGES = (1 << 24) // PAGE  # the kernels' limit
LEAST_PROMPT_TOKENS = 32  # that a step has room for, beside the requests that decode
_STEP_TOKENS = 512  # enough to spread the cost of unpacking weights
_GPU_STEP_TOKENS = 2048  # A GPU expands the weights for cuBLAS, which takes more tokens to pay.
_LEAST_CONTEXT = 256  # that lack of memory leaves a model


@dataclass(frozen=True)
class CacheSize:
    pages: int
    max_model_len: int
    state_slots: int
    notice: str = ""  # for the user, when a default had to give way


@dataclass(frozen=True)
class Claim:
    """What a cache asks of one node, in pages."""

    page_bytes: int
    least: int  # it gets these whatever the room
    context: int  # enough for its whole context
    most: int
    fixed: bool = False  # the user gave its size
    windows: Sequence[int] = (0,)  # of its groups, which say how long a sequence its pages hold


def least_step_tokens(options: ModelOptions) -> int:
    """Gives the token budget of a step on a CPU, and on a GPU that is short of memory."""
    return max(_STEP_TOKENS, options.max_num_seqs + LEAST_PROMPT_TOKENS)


def step_tokens(options: ModelOptions) -> int:
    """Gives the most tokens that a step can have."""
    return max(least_step_tokens(options), _GPU_STEP_TOKENS if options.device == "cuda" else 0)


def cache_dtype(model_dtype: str, options: ModelOptions) -> str:
    return model_dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype


def token_bytes(spec: ModelSpec, dtype: str) -> int:
    """Gives what one token takes in all layers, for as long as every window sees it."""
    return sum(cache.page_bytes(dtype) for cache in declare_caches(spec)) // PAGE


def context_bytes(spec: ModelSpec, dtype: str, length: int) -> int:
    """Gives the least KV cache that holds one sequence of that length."""
    layout = plan_layout(declare_caches(spec), length, dtype)
    return pages_needed(layout.windows, length) * layout.page_bytes(declare_caches(spec), dtype)


def slot_bytes(states: Sequence[StateCache]) -> int:
    """Gives what one sequence's recurrent states take."""
    return sum(state.slot_bytes for state in states)


def context_length(spec: ModelSpec, options: ModelOptions) -> int:
    length = options.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise InvalidArgumentError(f"max_model_len: {length} is beyond the model's context of {spec.max_positions}")
    return length


def size_cache(
    options: ModelOptions, length: int, windows: Sequence[int], page_bytes: int, slot_bytes: int, default_bytes: int
) -> CacheSize:
    """Fits a cache for a context of `length` into its budget. Sizes in bytes are those of the whole replica."""
    budget = options.kv_cache_memory_bytes or max(0, default_bytes)
    needed = pages_needed(windows, length)
    useful = min(_useful_pages(options, length, windows), MAX_PAGES)
    slots = 0
    if slot_bytes:  # the states get a quarter, or all that the pages cannot use, but not what a given context needs
        room = max(budget // 4, budget - useful * page_bytes)
        if options.max_model_len:
            room = min(room, budget - needed * page_bytes)
        slots = max(1, min(room // slot_bytes, options.max_num_seqs + SNAPSHOTS))
    pages = min(max(0, budget - slots * slot_bytes) // page_bytes, useful)
    if pages >= needed:
        return CacheSize(pages, length, slots)
    least = needed * page_bytes + slots * slot_bytes
    shortfall = f"{length:,} tokens need a KV cache of {least:,} bytes, and it may use {budget:,}"
    on_gpu = options.device == "cuda" and not options.kv_cache_memory_bytes
    flag = "--gpu-memory-utilization" if on_gpu else "--kv-cache-memory-bytes"
    fitting = longest_sequence(windows, pages, length)
    if options.max_model_len or not fitting:
        raise InvalidArgumentError(f"{shortfall}; lower --max-model-len or raise {flag}")
    notice = f"The context is cut to {fitting:,} tokens: {shortfall}. {flag} gives it more."
    return CacheSize(pages, fitting, slots, notice)


def claim_memory(options: ModelOptions, cache: CacheSize, windows: Sequence[int], page_bytes: int) -> Claim:
    """Says what a cache asks of its node. A size or a context that the user gave is never cut."""
    if options.kv_cache_memory_bytes:
        return Claim(page_bytes, cache.pages, cache.pages, cache.pages, True, windows)
    context = pages_needed(windows, cache.max_model_len)
    least = context if options.max_model_len else min(context, pages_needed(windows, _LEAST_CONTEXT))
    return Claim(page_bytes, least, context, cache.pages, False, windows)


def _useful_pages(options: ModelOptions, length: int, windows: Sequence[int]) -> int:
    """Counts a context for every slot, and in each window group room for a whole step and for two idle windows."""
    spare = sum(pages_for(step_tokens(options)) + 2 * window_pages(window) for window in windows if window)
    return options.max_num_seqs * pages_needed(windows, length) + spare
