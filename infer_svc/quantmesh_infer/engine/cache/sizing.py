"""The arithmetic of context lengths, step sizes and KV cache sizes. It needs only a model's spec and its options."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache.layout import longest_sequence, pages_for, pages_needed, plan_layout, window_pages
from quantmesh_infer.engine.cache.state_slots import MAX_SNAPSHOTS
from quantmesh_infer.model.decoder import declare_caches
from quantmesh_kernels import cpu
from quantmesh_kernels.ops import PAGE, StateCache
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec

# The kernels can address this many pages.
MAX_PAGES = (1 << 24) // PAGE
# A step always has room for this many prompt tokens, beside the requests that decode.
MIN_PREFILL_TOKENS = 32
# A step of this many tokens spreads the cost of unpacking the weights.
_CPU_STEP_TOKENS = 512
# A GPU expands the weights for cuBLAS, which takes more tokens to pay.
_GPU_STEP_TOKENS = 2048
# However short its node is of memory, a model keeps a context of this many tokens.
_MIN_CONTEXT = 256


@dataclass(frozen=True)
class CacheSize:
    pages: int
    max_model_len: int
    state_slots: int
    # This tells the user when the default context had to be cut.
    notice: str = ""


@dataclass(frozen=True)
class Claim:
    """What a KV cache asks of its node's memory, in pages."""

    page_bytes: int
    # It gets this many pages, however little room there is.
    least: int
    # This many hold its whole context.
    context: int
    # It has no use for more than this.
    most: int
    # Whether the user gave its size.
    fixed: bool = False
    # The windows of its cache groups, which decide how long a sequence its pages hold.
    windows: Sequence[int] = (0,)


def min_step_tokens(options: ModelOptions) -> int:
    """Gives the token budget of a step on a CPU, and on a GPU that is short of memory."""
    return max(_CPU_STEP_TOKENS, options.max_num_seqs + MIN_PREFILL_TOKENS)


def step_tokens(options: ModelOptions) -> int:
    """Gives the most tokens that a step can have."""
    return max(min_step_tokens(options), _GPU_STEP_TOKENS if options.device == "cuda" else 0)


def span_tokens(spec: ModelSpec) -> int:
    """Counts the tokens by which a step may exceed its budget, so as to hold an image whole."""
    return spec.vision.max_span if spec.vision.two_way else 0


def cache_dtype(model_dtype: str, options: ModelOptions) -> str:
    """Resolves `auto`. Where a CPU multiplies int16 faster than floats, that replaces either type of 16-bit float."""
    if options.kv_cache_dtype != "auto":
        return options.kv_cache_dtype
    runs_on_cpu = options.device != "cuda" and options.engine != "vllm"
    may_round = options.activations == "int8" and model_dtype != "float32"
    return "int16" if runs_on_cpu and may_round and cpu.has_fast_int16() else model_dtype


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
    needed_pages = pages_needed(windows, length)
    useful_pages = min(_useful_pages(options, length, windows), MAX_PAGES)
    slots = 0
    if slot_bytes:
        # The states get a quarter, or all that the pages cannot use. They never take what a given context needs.
        state_budget = max(budget // 4, budget - useful_pages * page_bytes)
        if options.max_model_len:
            state_budget = min(state_budget, budget - needed_pages * page_bytes)
        slots = max(1, min(state_budget // slot_bytes, options.max_num_seqs + MAX_SNAPSHOTS))
    page_budget = max(0, budget - slots * slot_bytes)
    # The pages that running requests have no use for keep the prefixes of finished ones.
    pages = min(page_budget // page_bytes, MAX_PAGES if options.enable_prefix_caching else useful_pages)
    if pages >= needed_pages:
        return CacheSize(pages, length, slots)

    needed_bytes = needed_pages * page_bytes + slots * slot_bytes
    shortfall = f"{length:,} tokens need a KV cache of {needed_bytes:,} bytes, and it may use {budget:,}"
    is_share_of_gpu = options.device == "cuda" and not options.kv_cache_memory_bytes
    flag = "--gpu-memory-utilization" if is_share_of_gpu else "--kv-cache-memory-bytes"
    fitting_length = longest_sequence(windows, pages, length)
    if options.max_model_len or not fitting_length:
        raise InvalidArgumentError(f"{shortfall}; lower --max-model-len or raise {flag}")
    notice = f"The context is cut to {fitting_length:,} tokens: {shortfall}. {flag} gives it more."
    return CacheSize(pages, fitting_length, slots, notice)


def claim_memory(options: ModelOptions, cache: CacheSize, windows: Sequence[int], page_bytes: int) -> Claim:
    """Says what a cache asks of its node. A size or a context that the user gave is never cut."""
    if options.kv_cache_memory_bytes:
        return Claim(page_bytes, least=cache.pages, context=cache.pages, most=cache.pages, fixed=True, windows=windows)
    context = pages_needed(windows, cache.max_model_len)
    least = context if options.max_model_len else min(context, pages_needed(windows, _MIN_CONTEXT))
    return Claim(page_bytes, least=least, context=context, most=cache.pages, windows=windows)


def _useful_pages(options: ModelOptions, length: int, windows: Sequence[int]) -> int:
    """Counts a context for each running request, and for each window group a whole step and two idle windows."""
    spare = sum(pages_for(step_tokens(options)) + 2 * window_pages(window) for window in windows if window)
    return options.max_num_seqs * pages_needed(windows, length) + spare
