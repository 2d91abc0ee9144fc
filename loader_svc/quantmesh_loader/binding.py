"""Matches a checkpoint's tensors to those that its `ModelSpec` needs, leaving none out on either side."""

from collections.abc import Collection, Iterator, Mapping

from quantmesh_loader.architectures import Names
from quantmesh_loader.checkpoint import Tensor
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec


def bind(
    origin: str, spec: ModelSpec, names: Names, biased: Collection[str], stored: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The tensors under the names of model.proto. `biased` lists the roles, such as "query", that have a bias."""
    if spec.heads % spec.kv_heads:
        raise InvalidArgumentError(f"{origin}: {spec.heads} heads cannot share {spec.kv_heads} KV heads evenly")
    bound: dict[str, Tensor] = {}
    unused = dict(stored)
    for role, layer, shape in _needed(spec):
        name = role if layer is None else f"layers.{layer}.{role}"
        module = names[role].format(layer=layer)
        bound[name] = _take(origin, unused, f"{module}.weight", shape)
        if role in biased:
            bound[f"{name}.bias"] = _take(origin, unused, f"{module}.bias", shape[:1])
    if unused:
        others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
        raise InvalidArgumentError(
            f"{origin}: nothing in this {spec.architecture} model uses the tensor {next(iter(unused))}{others}, "
            "and running without it could give wrong answers"
        )
    return bound


def _take(origin: str, unused: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in unused:
        raise InvalidArgumentError(f"{origin}: the tensor {name} is missing")
    if unused[name].shape != shape:
        raise InvalidArgumentError(
            f"{origin}: the tensor {name} has shape {list(unused[name].shape)}, and the config asks for {list(shape)}"
        )
    return unused.pop(name)


def _needed(spec: ModelSpec) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    """Each tensor's role, layer and shape, in the order that a step reads them."""
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes: dict[str, tuple[int, ...]] = {
        "attention_norm": (hidden,),
        "query": (queries, hidden),
        "key": (keys, hidden),
        "value": (keys, hidden),
        "output": (hidden, queries),
        "mlp_norm": (hidden,),
        "gate": (spec.mlp_size, hidden),
        "up": (spec.mlp_size, hidden),
        "down": (hidden, spec.mlp_size),
    }
    yield "embedding", None, (spec.vocab_size, hidden)
    for layer in range(len(spec.layers)):
        for role, shape in shapes.items():
            yield role, layer, shape
    yield "final_norm", None, (hidden,)
    if not spec.tied_embedding:
        yield "head", None, (spec.vocab_size, hidden)
