"""The tensors that a `ModelSpec` needs. Each kind of block has one function here, and one in the decoder."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from quantmesh_loader.spec.names import Names
from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Heads, Split, Units
from quantmesh_protos.v1.model_pb2 import ModelSpec

Shape = tuple[int, ...]


class Rounding(enum.Enum):
    """What quantization at load does to a tensor that none of the user's rules names."""

    USUAL = enum.auto()
    FINER = enum.auto()  # its errors reach the logits undiluted
    ONLY_BY_RULE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of model.proto: what it is, how it is split among ranks, and whether it may be quantized."""

    role: str  # its key in a family's `Names`
    kind: Literal["embedding", "linear", "router", "head", "norm", "plain"]
    shape: Shape
    split: Split
    rounding: Rounding = Rounding.USUAL
    rotary: tuple[int, int] | None = None  # if RoPE rotates its outputs: a head's size, and how much of that
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        """Its name in a shard."""
        return self.sibling(self.role.removeprefix("expert_"))

    @property
    def is_matrix(self) -> bool:
        """Whether it is packed for the kernels. Any other tensor is stored as plain floats."""
        return self.kind not in ("norm", "plain")

    @property
    def bias_name(self) -> str:
        return f"{self.name}.bias"

    def sibling(self, role: str) -> str:
        """Names another tensor of the same layer or expert."""
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return layer + expert + role

    def modules(self, names: Names) -> tuple[str, ...]:
        """Names the modules of a checkpoint that may hold it."""
        return tuple(name.format(layer=self.layer, expert=self.expert) for name in names[self.role])


def tensor_specs(model: ModelSpec) -> Iterator[TensorSpec]:
    """Lists a model's tensors, in the order in which a step reads them."""
    head = head_spec(model)
    rounding = head.rounding if model.tied_embedding else Rounding.USUAL
    yield replace(head, role="embedding", kind="embedding", rounding=rounding)
    for index, layer in enumerate(model.layers):
        yield from (replace(each, layer=index) for each in _layer(model, layer))
    yield _norm("final_norm", model.hidden_size)
    if not model.tied_embedding:
        yield head


def head_spec(model: ModelSpec) -> TensorSpec:
    shape = (model.vocab_size, model.hidden_size)
    return TensorSpec("head", "head", shape, ByRows(Units(model.vocab_size)), Rounding.FINER)


def _layer(model: ModelSpec, layer: ModelSpec.Layer) -> Iterator[TensorSpec]:
    yield _norm("mixer_norm", model.hidden_size)
    mixer = layer.WhichOneof("mixer")
    assert mixer
    yield from _MIXERS[mixer](model, getattr(layer, mixer))
    for role in ("post_mixer_norm", "post_mlp_norm", "mlp_norm"):
        if layer.HasField(role):
            yield _norm(role, model.hidden_size)
    if layer.HasField("mlp"):
        yield from _mlp(model, layer.mlp)
    if layer.HasField("experts"):
        yield from _experts(model, layer.experts)


def _norm(role: str, width: int) -> TensorSpec:
    return TensorSpec(role, "norm", (width,), Copied(), Rounding.NEVER)


def _attention(model: ModelSpec, attention: ModelSpec.Attention) -> Iterator[TensorSpec]:
    hidden, size = model.hidden_size, attention.head_size
    queries = Heads(attention.heads, attention.kv_heads, size, of_queries=True)
    keys = replace(queries, of_queries=False)
    rotary = (size, 2 * len(model.ropes[attention.rope].frequencies))
    yield TensorSpec("query", "linear", (attention.heads * size, hidden), ByRows(queries), rotary=rotary)
    if attention.output_gate:
        yield TensorSpec("query_gate", "linear", (attention.heads * size, hidden), ByRows(queries))
    yield TensorSpec("key", "linear", (attention.kv_heads * size, hidden), ByRows(keys), rotary=rotary)
    yield TensorSpec("value", "linear", (attention.kv_heads * size, hidden), ByRows(keys))
    if attention.HasField("qk_norm"):
        yield _norm("query_norm", size)
        yield _norm("key_norm", size)
    yield TensorSpec("output", "linear", (hidden, attention.heads * size), ByColumns(queries))


def _delta_net(model: ModelSpec, net: ModelSpec.DeltaNet) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    keys = Heads(net.value_heads, net.key_heads, net.key_size, of_queries=False)
    values = Heads(net.value_heads, net.key_heads, net.value_size, of_queries=True)
    heads = replace(values, head_size=1)
    convolved = {"query": keys, "key": keys, "value": values}
    for role, axis in (convolved | {"gate": values}).items():
        yield TensorSpec(f"delta_{role}", "linear", (axis.size, hidden), ByRows(axis))
    for role in ("beta", "alpha"):  # tiny, and their errors add up in the state
        yield TensorSpec(f"delta_{role}", "linear", (heads.size, hidden), ByRows(heads), Rounding.ONLY_BY_RULE)
    for role, axis in convolved.items():
        yield TensorSpec(f"delta_{role}_filter", "plain", (axis.size, net.taps), ByRows(axis), Rounding.NEVER)
    for role in ("decay", "time_bias"):
        yield TensorSpec(f"delta_{role}", "plain", (heads.size,), ByRows(heads), Rounding.NEVER)
    yield TensorSpec("delta_norm", "plain", (net.value_size,), Copied(), Rounding.NEVER)
    yield TensorSpec("delta_output", "linear", (hidden, values.size), ByColumns(values))


def _mlp(model: ModelSpec, mlp: ModelSpec.Mlp) -> Iterator[TensorSpec]:
    inputs = ("gate", "up") if mlp.gated else ("up",)
    for role in inputs:
        yield TensorSpec(role, "linear", (mlp.size, model.hidden_size), ByRows(Units(mlp.size)))
    yield TensorSpec("down", "linear", (model.hidden_size, mlp.size), ByColumns(Units(mlp.size), inputs))
    if mlp.output_gate:
        yield TensorSpec("mlp_gate", "router", (1, model.hidden_size), Copied(), Rounding.ONLY_BY_RULE)


def _experts(model: ModelSpec, experts: ModelSpec.Experts) -> Iterator[TensorSpec]:
    # A router is tiny, and a rounding there changes which experts run.
    yield TensorSpec("router", "router", (experts.count, model.hidden_size), Copied(), Rounding.ONLY_BY_RULE)
    parts = list(_mlp(model, experts.mlp))
    for expert in range(experts.count):
        yield from (replace(part, role=f"expert_{part.role}", expert=expert) for part in parts)


# By their fields in `ModelSpec.Layer`.
_MIXERS: dict[str, Callable[[ModelSpec, Any], Iterator[TensorSpec]]] = {
    "attention": _attention,
    "delta_net": _delta_net,
}
