"""Plans one rank's KV cache from the model, the options and the device's memory. All ranks come to the same plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.cache.layout import pages_needed, plan_layout
from quantmesh_infer.model.decoder import declare_caches, declare_states
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import PAGE, StepConfig
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory


@dataclass(frozen=True)
class DeviceLimits:
    """What a device has room for."""

    # The most tokens in one step.
    step_tokens: int
    # The default size of the KV cache.
    cache_bytes: int
    # Whether those bytes are this rank's alone, as on a GPU. A CPU's are for all ranks of the replica together.
    is_dedicated: bool


@dataclass(frozen=True)
class CachePlan:
    size: sizing.CacheSize
    # The sliding window of each cache group, or 0 for full attention.
    windows: Sequence[int]
    step_config: StepConfig
    # What the pages and the state slots take on this rank.
    rank_bytes: int
    # What the cache asks of its node's memory, if it shares that with other replicas.
    claim: sizing.Claim | None


def plan_cache(
    shard: Shard,
    options: ModelOptions,
    device: DeviceLimits,
    shares_memory: bool,
    minimum_of_ranks: Callable[[Sequence[int]], Sequence[int]],
) -> CachePlan:
    """Decides the context length, the pages, the state slots and the tokens of a step.

    If it `shares_memory`, a CPU's KV cache is address space for the most that its machine could ever give it. Whoever
    divides that memory answers the plan's `claim` with a limit, and admits only requests that fit. So a context can
    shrink and grow without a restart.
    """
    spec = shard.manifest.spec
    if spec.HasField("pooling"):
        options = options.model_copy(update={"enable_prefix_caching": False})
    dtype = sizing.cache_dtype(shard.manifest.dtype, options)
    context = sizing.context_length(spec, options)
    layout = plan_layout(declare_caches(spec), context, dtype)
    page_bytes = layout.page_bytes(declare_caches(spec), dtype)
    rank_page_bytes = layout.page_bytes(declare_caches(spec, shard), dtype)
    slot_bytes = sizing.slot_bytes(declare_states(spec))
    rank_slot_bytes = sizing.slot_bytes(declare_states(spec, shard))

    # The whole cache may be this many times what the rank has room for. A stage may have no pages, or no states.
    parts = [(page_bytes, rank_page_bytes), (slot_bytes, rank_slot_bytes)]
    growth = min((whole / part for whole, part in parts if part), default=len(spec.layers))

    if device.is_dedicated:
        default_bytes = int(device.cache_bytes * growth)
        if spec.HasField("pooling"):
            # A pooling model keeps nothing, so one context and one step of short inputs are enough.
            useful_pages = pages_needed(layout.windows, context + PAGE * options.max_num_seqs + device.step_tokens)
            default_bytes = min(default_bytes, useful_pages * page_bytes + options.max_num_seqs * slot_bytes)
    elif shares_memory:
        default_bytes = int(memory.measure().total // 2 * (growth if shard.manifest.layer_cuts else 1))
    else:
        default_bytes = device.cache_bytes
    size = sizing.size_cache(options, context, layout.windows, page_bytes, slot_bytes, default_bytes)

    # The ranks may have different amounts of memory, so all take the smallest sizes.
    pages, max_model_len, state_slots, step_tokens = minimum_of_ranks(
        [size.pages, size.max_model_len, size.state_slots, device.step_tokens]
    )
    size = sizing.CacheSize(pages, max_model_len, state_slots, size.notice)
    if spec.HasField("encoder"):
        # An encoder's attention sees both ways, so a step must hold a whole sequence.
        step_tokens = max(step_tokens, max_model_len)
    step_tokens += sizing.span_tokens(spec)
    config = StepConfig(step_tokens, pages, dtype, placements=layout.placements, state_slots=max(1, state_slots))

    rank_bytes = pages * rank_page_bytes + state_slots * rank_slot_bytes
    claim = None
    if shares_memory and not device.is_dedicated:
        # The state slots shrink with the pages, so each page is charged its part of them.
        claim = sizing.claim_memory(options, size, layout.windows, max(1, rank_bytes // pages))
    return CachePlan(size, layout.windows, config, rank_bytes, claim)
