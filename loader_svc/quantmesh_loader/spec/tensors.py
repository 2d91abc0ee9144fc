"""The tensors that a `ModelSpec` needs. Each kind of block has one function here or in `mixers.py`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from quantmesh_loader.spec.mixers import MIXERS
from quantmesh_loader.spec.residuals import ngram_specs, residual_specs
from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Units
from quantmesh_loader.spec.tensor_spec import Rounding, TensorSpec, norm_spec, plain_spec, plain_table
from quantmesh_protos.v1.model_pb2 import ModelSpec

# These are the fields of `ModelSpec.Layer` for the norms that a layer may have besides its mixer's.
_OPTIONAL_NORMS: Final = (
    "post_mixer_norm",
    "post_mlp_norm",
    "mlp_norm",
    "router_norm",
    "experts_norm",
    "post_dense_norm",
    "post_experts_norm",
)


def tensor_specs(model: ModelSpec) -> Iterator[TensorSpec]:
    """Lists a model's tensors, in the order in which a step reads them."""
    head = head_spec(model)
    rounding = head.rounding if model.tied_embedding else Rounding.USUAL
    yield replace(head, role="embedding", kind="embedding", rounding=rounding)
    if model.HasField("encoder"):
        yield from _encoder(model)
        return
    if model.HasField("embedding_norm") and not model.embedding_norm.weightless:
        yield norm_spec("embedding_norm", model.hidden_size)
    if model.HasField("layer_inputs"):
        width = len(model.layers) * model.layer_inputs.size
        yield TensorSpec("layer_embedding", "embedding", (model.vocab_size, width), head.split)
        yield TensorSpec("layer_projection", "linear", (width, model.hidden_size), Copied())
        yield norm_spec("layer_projection_norm", model.layer_inputs.size)
    if model.backbone_size:
        yield TensorSpec("pre_projection", "linear", (model.hidden_size, 2 * model.backbone_size), Copied())
        yield TensorSpec("post_projection", "linear", (model.backbone_size, model.hidden_size), Copied())
    for index, layer in enumerate(model.layers):
        for spec in (*residual_specs(model, index), *_layer(model, layer)):
            yield replace(spec, layer=index, predicts=layer.HasField("prediction"))
    yield from residual_specs(model, None)
    if model.HasField("final_norm"):
        yield norm_spec("final_norm", model.hidden_size)
    if not model.tied_embedding:
        yield head


def head_spec(model: ModelSpec) -> TensorSpec:
    shape = (model.vocab_size, model.hidden_size)
    return TensorSpec("head", "head", shape, ByRows(Units(model.vocab_size)), Rounding.FINER)


def tied_specs(model: ModelSpec, spec: TensorSpec) -> list[TensorSpec]:
    """Lists the roles that one stored tensor plays: its own, and for a tied embedding also the head's."""
    return [spec, head_spec(model)] if spec.role == "embedding" and model.tied_embedding else [spec]


def _encoder(model: ModelSpec) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    for role in ("positions", "token_types"):
        yield TensorSpec(role, "plain", (getattr(model.encoder, role), hidden), Copied(), Rounding.NEVER)
    yield norm_spec("embedding_norm", hidden)
    for index, layer in enumerate(model.layers):
        yield from (replace(spec, layer=index) for spec in _layer(model, layer) if spec.role != "mixer_norm")
    if model.pooling.scores:
        yield TensorSpec("pooler", "linear", (hidden, hidden), Copied(), Rounding.ONLY_BY_RULE)
        yield TensorSpec("scorer", "linear", (1, hidden), Copied(), Rounding.ONLY_BY_RULE)


def _layer(model: ModelSpec, layer: ModelSpec.Layer) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    if layer.HasField("ngrams"):
        yield from ngram_specs(model, layer.ngrams)
    if layer.HasField("key_value_input_norm"):
        yield from (norm_spec(f"{part}_input_norm", hidden) for part in ("key", "value"))
    if layer.update_taps:
        for part in ("mixer", "mlp"):
            yield TensorSpec(f"{part}_filter", "filter", (hidden, layer.update_taps), Copied(), Rounding.NEVER)
    if mixer := layer.WhichOneof("mixer"):
        if layer.HasField("mixer_norm"):
            yield norm_spec("mixer_norm", hidden)
        yield from MIXERS[mixer](model, getattr(layer, mixer))
    for role in _OPTIONAL_NORMS:
        if layer.HasField(role):
            yield norm_spec(role, hidden)
    if layer.HasField("mlp"):
        yield from _mlp(hidden, layer.mlp)
    if layer.HasField("experts"):
        yield from _experts(hidden, layer.experts)
    if layer.experts.by_token:
        yield plain_table("token_experts", model.vocab_size, layer.experts.active)
    if model.HasField("layer_inputs"):
        yield TensorSpec("input_gate", "linear", (model.layer_inputs.size, hidden), Copied())
        yield TensorSpec("input_projection", "linear", (hidden, model.layer_inputs.size), Copied())
        yield norm_spec("post_input_norm", hidden)
    if layer.scales_output:
        yield plain_spec("output_scale", 1)
    if layer.HasField("prediction"):
        yield TensorSpec("prediction_input", "linear", (hidden, 2 * hidden), Copied())
        for role in ("prediction_embedding_norm", "prediction_hidden_norm", "prediction_norm"):
            yield norm_spec(role, hidden)


def _mlp(width: int, mlp: ModelSpec.Mlp) -> Iterator[TensorSpec]:
    inputs = ("gate", "up") if mlp.gated else ("up",)
    for role in inputs:
        yield TensorSpec(role, "linear", (mlp.size, width), ByRows(Units(mlp.size)))
    yield TensorSpec("down", "linear", (width, mlp.size), ByColumns(Units(mlp.size), inputs))
    if mlp.output_gate:
        yield TensorSpec("mlp_gate", "router", (1, width), Copied(), Rounding.ONLY_BY_RULE)


def _experts(width: int, experts: ModelSpec.Experts) -> Iterator[TensorSpec]:
    # A router is tiny, and a rounding there changes which experts run.
    yield TensorSpec("router", "router", (experts.count, width), Copied(), Rounding.ONLY_BY_RULE)
    if experts.biased_choice:
        yield plain_spec("route_bias", experts.count)
    if experts.scaled_by_expert:
        yield plain_spec("route_scales", experts.count)
    if experts.latent_size:
        yield TensorSpec("experts_input", "linear", (experts.latent_size, width), Copied())
        yield TensorSpec("experts_output", "linear", (width, experts.latent_size), Copied())
    parts = list(_mlp(experts.latent_size or width, experts.mlp))
    for expert in range(experts.count):
        yield from (replace(part, role=f"expert_{part.role}", expert=expert) for part in parts)
