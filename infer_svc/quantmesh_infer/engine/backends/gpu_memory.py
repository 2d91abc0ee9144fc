"""Divides a model's share of a GPU's memory among its weights, a step's buffers and its KV cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from quantmesh_infer.engine.cache import sizing
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

# A process takes this much of a card by opening it.
CONTEXT_BYTES = 512 << 20
# This is left for the kernels' code, the CUDA graphs, NCCL and the allocator's gaps.
_RESERVE_BYTES = 256 << 20
# A few float32 copies of each activation are alive at once.
_BYTES_PER_ACTIVATION = 12
# The CUDA graphs keep buffers of their own, for up to this many tokens.
_GRAPH_TOKENS = 512
# The graphs, and a step that runs without one, have this many rows of logits between them.
_LOGIT_ROWS = 640
# Sorting a request's logits takes this many copies of them.
_SAMPLER_COPIES = 8
_MAX_EXPANDED_BYTES = 512 << 20
# Room is set aside for a tile of this many patches. A larger one needs some of what the model's share leaves free.
_TOWER_PATCHES = 8192
_REMEASURE_SECONDS = 0.5


@dataclass(frozen=True)
class Budget:
    step_tokens: int
    # The weights, the buffers and the reserve: everything but the KV cache.
    fixed_bytes: int
    cache_bytes: int
    notice: str


def wait_for_free_bytes(measure: Callable[[], int], wanted: int) -> int:
    """Measures a card's free memory. If that is short, it waits while it rises, as it does when a worker ends."""
    free = measure()
    while free < wanted:
        time.sleep(_REMEASURE_SECONDS)
        previous = free
        free = measure()
        if free <= previous:
            break
    return free


def plan_budget(manifest: Manifest, rank: int, options: ModelOptions, share: int, free: int) -> Budget:
    """Plans within `share` bytes, of which others have left `free`. Long steps may cost an eighth of the cache."""
    allowed = min(share, free)
    tokens = sizing.min_step_tokens(options)
    fixed = manifest.shards[rank].size + _buffer_bytes(manifest.spec, options, tokens)
    if fixed > allowed:
        needs = f"the model needs {fixed:,} bytes of the GPU before any KV cache"
        if fixed > share:
            way_out = "raise --gpu-memory-utilization or --tensor-parallel-size, add stages, or give --device cpu"
            raise QuantmeshError(f"{needs}, and may use {max(0, share):,}; {way_out}")
        raise QuantmeshError(f"{needs}, and other programs have left {free:,}; end one of them, or give --device cpu")

    long_tokens = sizing.step_tokens(options)
    with_long_steps = manifest.shards[rank].size + _buffer_bytes(manifest.spec, options, long_tokens)
    if with_long_steps - fixed <= (allowed - fixed) // 8:
        tokens = long_tokens
        fixed = with_long_steps
    notice = ""
    if free < share and (options.kv_cache_memory_bytes or share) > allowed - fixed:
        notice = f"The model's share of the GPU is {share:,} bytes, but other programs have left only {free:,}"
    return Budget(tokens, fixed, allowed - fixed, notice)


def _buffer_bytes(spec: ModelSpec, options: ModelOptions, tokens: int) -> int:
    """Estimates what steps of so many tokens need beside the weights and the KV cache."""
    widest = max(_feed_forward_width(spec, layer) for layer in spec.layers)
    activations = (tokens + sizing.span_tokens(spec) + _GRAPH_TOKENS) * widest * _BYTES_PER_ACTIVATION
    activations += _TOWER_PATCHES * (spec.vision.blocks.mlp_size + spec.vision.hidden_size) * _BYTES_PER_ACTIVATION
    logit_rows = 0 if spec.HasField("pooling") else _LOGIT_ROWS + _SAMPLER_COPIES * options.max_num_seqs
    # A long step expands one product's weights to 16 bits at a time. Gate and up together are the largest.
    expanded = min(_MAX_EXPANDED_BYTES, 4 * widest * spec.hidden_size) if tokens > _GRAPH_TOKENS else 0
    return activations + 4 * logit_rows * spec.vocab_size + expanded + _RESERVE_BYTES


def _feed_forward_width(spec: ModelSpec, layer: ModelSpec.Layer) -> int:
    """Counts the values that one token has at once in a layer's MLP and experts."""
    dense = layer.mlp.size + spec.hidden_size if layer.HasField("mlp") else 0
    return dense + layer.experts.active * (layer.experts.mlp.size + spec.hidden_size)
