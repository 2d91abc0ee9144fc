"""Settles the context length and the size of the KV cache."""

from dataclasses import dataclass

from quantmesh_infer.control.node_memory import Claim
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

MAX_PAGES = (1 << 24) // PAGE  # the kernels' limit
LEAST_PROMPT_TOKENS = 32  # that a step has room for, beside the running streams
_STEP_TOKENS = 512  # enough to spread the cost of unpacking weights
_LEAST_CONTEXT = 256  # that lack of memory leaves a model


@dataclass(frozen=True)
class CacheSize:
    dtype: str
    pages: int
    max_model_len: int
    notice: str = ""  # for the user, when a default had to give way


def step_tokens(options: ModelOptions) -> int:
    return max(_STEP_TOKENS, options.max_num_seqs + LEAST_PROMPT_TOKENS)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def cache_dtype(model_dtype: str, options: ModelOptions) -> str:
    return model_dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype


def token_bytes(spec: ModelSpec, dtype: str) -> int:
    head = {"int8": spec.head_size + 4, "float32": 4 * spec.head_size}.get(dtype, 2 * spec.head_size)
    return 2 * len(spec.layers) * spec.kv_heads * head


def context_length(spec: ModelSpec, options: ModelOptions) -> int:
    length = options.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise InvalidArgumentError(f"max_model_len: {length} is beyond the model's context of {spec.max_positions}")
    return length


def size_cache(manifest: Manifest, options: ModelOptions, default_bytes: int) -> CacheSize:
    """Sizes in bytes are those of the whole replica."""
    dtype, length = cache_dtype(manifest.dtype, options), context_length(manifest.spec, options)
    page_bytes = PAGE * token_bytes(manifest.spec, dtype)
    budget = options.kv_cache_memory_bytes or max(0, default_bytes)
    pages = min(budget // page_bytes, options.max_num_seqs * pages_for(length), MAX_PAGES)
    if pages >= pages_for(length):
        return CacheSize(dtype, pages, length)
    shortfall = (
        f"{length:,} tokens need a KV cache of {pages_for(length) * page_bytes:,} bytes, and it may use {budget:,}"
    )
    on_gpu = options.device == "cuda" and not options.kv_cache_memory_bytes
    flag = "--gpu-memory-utilization" if on_gpu else "--kv-cache-memory-bytes"
    if options.max_model_len or not pages:
        raise InvalidArgumentError(f"{shortfall}; lower --max-model-len or raise {flag}")
    notice = f"The context is cut to {pages * PAGE:,} tokens: {shortfall}. {flag} gives it more."
    return CacheSize(dtype, pages, pages * PAGE, notice)


def claim_memory(options: ModelOptions, cache: CacheSize, page_bytes: int) -> Claim:
    """A size or a context that the user gave is never cut."""
    context = pages_for(cache.max_model_len)
    if options.kv_cache_memory_bytes:
        return Claim(page_bytes, cache.pages, cache.pages, cache.pages, fixed=True)
    least = context if options.max_model_len else min(context, pages_for(_LEAST_CONTEXT))
    return Claim(page_bytes, least, context, cache.pages)
