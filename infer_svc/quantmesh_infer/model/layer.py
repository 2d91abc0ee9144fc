"""One layer: its mixer and its feed-forward part, and how they read and update the residual."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from quantmesh_infer.model.blocks import attention, ngrams, pooled_attention, recurrent, relative_attention
from quantmesh_infer.model.blocks.convolution import add_convolution, conv_state
from quantmesh_infer.model.blocks.feed_forward import feed_forward
from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.residuals.plain import Residual
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import PagedCache, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

# The keys are the mixers' field names in `ModelSpec.Layer`.
_MIXERS = {
    "attention": attention.ATTENTION,
    "latent_attention": attention.LATENT_ATTENTION,
    "pooled_attention": pooled_attention.POOLED_ATTENTION,
    "relative_attention": relative_attention.RELATIVE_ATTENTION,
    "delta_net": recurrent.DELTA_NET,
    "mamba": recurrent.MAMBA,
    "short_conv": recurrent.SHORT_CONV,
}


def declare_layer(model: ModelSpec, index: int, shard: Shard | None) -> Iterator[PagedCache | StateCache]:
    """Lists what a layer keeps between steps, on a shard's rank or in all."""
    layer = model.layers[index]
    if layer.HasField("ngrams"):
        yield from ngrams.declare(model, index, layer.ngrams)
    if found := _mixer_of(layer):
        mixer, mixer_spec = found
        yield from mixer.declare(model, index, shard, mixer_spec)
    if layer.update_taps:
        for part in ("mixer", "mlp"):
            yield conv_state(index, f"{part}_filter", layer.update_taps, model.hidden_size)


def run_layer(scope: Scope[V], residual: Residual[V], layer: ModelSpec.Layer, selects: bool) -> None:
    """Runs a layer's parts. If it `selects`, only the selected tokens go on once it has written all its caches.

    In a layer with a `mixer_norm` and no `mlp_norm`, the parts are parallel: both read the output of that norm.
    """
    ops = scope.ops
    has_feed_forward = layer.HasField("mlp") or layer.HasField("experts")
    is_parallel = has_feed_forward and layer.HasField("mixer_norm") and not layer.HasField("mlp_norm")
    read_input = functools.partial(_read_input, scope, residual, layer)
    if layer.HasField("ngrams"):
        residual.x = ops.add(residual.x, ngrams.update(scope, residual.x, residual.model, layer.ngrams))
    if found := _mixer_of(layer):
        mixer, mixer_spec = found
        normed = read_input("mixer")
        heads = mixer.mix(replace(scope, read_input=read_input), normed, mixer_spec)
        if selects and not layer.update_taps:
            residual.select(ops)
            heads = ops.select(heads)
            if is_parallel:
                normed = ops.select(normed)
        _add_update(scope, residual, mixer.project(scope, heads, mixer_spec), layer, "mixer")
    if has_feed_forward:
        if not is_parallel:
            normed = read_input("mlp")
        _add_update(scope, residual, feed_forward(scope, residual.x, normed, layer), layer, "mlp")
    if selects and layer.update_taps:
        residual.select(ops)


def _mixer_of(layer: ModelSpec.Layer) -> tuple[Mixer, Any] | None:
    """Gives a layer's mixer and its message of the spec, unless the layer has only a feed-forward part."""
    kind = layer.WhichOneof("mixer")
    return (_MIXERS[kind], getattr(layer, kind)) if kind else None


def _read_input(scope: Scope[V], residual: Residual[V], layer: ModelSpec.Layer, part: str) -> V:
    x = residual.read(scope, part)
    if part in ("key", "value") and layer.HasField("key_value_input_norm"):
        return scope.norm(x, f"{part}_input_norm", layer.key_value_input_norm)
    norm: Literal["mlp_norm", "mixer_norm"] = "mlp_norm" if part == "mlp" else "mixer_norm"
    return scope.norm(x, norm, getattr(layer, norm)) if layer.HasField(norm) else x


def _add_update(scope: Scope[V], residual: Residual[V], update: V, layer: ModelSpec.Layer, part: str) -> None:
    norm: Literal["post_mlp_norm", "post_mixer_norm"] = "post_mlp_norm" if part == "mlp" else "post_mixer_norm"
    if layer.HasField(norm):
        update = scope.norm(update, norm, getattr(layer, norm))
    if layer.HasField("update_scale"):
        update = scope.ops.scale(update, layer.update_scale)
    if layer.update_taps:
        update = add_convolution(scope, update, f"{part}_filter", layer.update_taps + 1)
    residual.add(scope, update)
