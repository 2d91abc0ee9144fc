"""Matches a checkpoint's tensors to those that its `ModelSpec` needs, leaving none out on either side."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families.architectures import Names
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")
Shape = tuple[int, ...]
# Takes a module's "weight" or "bias", of a given shape, out of a checkpoint's unused tensors.
Take = Callable[[str, str, Shape], Tensor]

_LINEAR = ("query", "key", "value", "output", "gate", "up", "down", "head")


@dataclass(frozen=True)
class Need:
    """A tensor of model.proto."""

    role: str
    shape: Shape
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        own = self.role.replace("expert_", f"experts.{self.expert}.")
        return own if self.layer is None else f"layers.{self.layer}.{own}"

    def modules(self, names: Names) -> tuple[str, ...]:
        return tuple(name.format(layer=self.layer, expert=self.expert) for name in names[self.role])


def needs(spec: ModelSpec) -> Iterator[Need]:
    """In the order that a step reads them."""
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    mlp = {"gate": (spec.mlp_size, hidden)} if spec.gated_mlp else {}
    mlp |= {"up": (spec.mlp_size, hidden), "down": (hidden, spec.mlp_size)}
    yield Need("embedding", (spec.vocab_size, hidden))
    for layer in range(len(spec.layers)):
        shapes: dict[str, Shape | None] = {
            "attention_norm": (hidden,),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            **dict.fromkeys(["query_norm", "key_norm"], (spec.head_size,) if spec.qk_norm else None),
            "output": (hidden, queries),
            **dict.fromkeys(["post_attention_norm", "post_mlp_norm"], (hidden,) if spec.post_norms else None),
            "mlp_norm": None if spec.parallel_block else (hidden,),
            **({"router": (spec.experts.count, hidden)} if spec.experts.count else mlp),
        }
        yield from (Need(role, shape, layer) for role, shape in shapes.items() if shape)
        for expert in range(spec.experts.count):
            yield from (Need(f"expert_{role}", shape, layer, expert) for role, shape in mlp.items())
    yield Need("final_norm", (hidden,))
    if not spec.tied_embedding:
        yield Need("head", (spec.vocab_size, hidden))


def modules_of(tensor_names: Collection[str]) -> set[str]:
    return {*tensor_names, *(name.rpartition(".")[0] for name in tensor_names)}


def biased_roles(spec: ModelSpec, names: Names, stored: Collection[str]) -> list[str]:
    """The projections that have a bias in any layer, for checkpoints whose config does not say."""
    return [
        role
        for role in _LINEAR
        if any(
            f"{name.format(layer=i)}.bias" in stored for name in names.get(role, ()) for i in range(len(spec.layers))
        )
    ]


def bind(
    origin: str,
    spec: ModelSpec,
    names: Names,
    other_names: Names,
    biased: Collection[str],
    unused: Collection[str],
    take: Take,
) -> dict[str, Tensor]:
    """The tensors under the names of model.proto. A user's patterns may also know them by `other_names`."""
    present = modules_of(unused)
    sharing: dict[str, list[Need]] = defaultdict(list)
    for need in needs(spec):
        modules = need.modules(names)
        if not (module := next(filter(present.__contains__, modules), None)):
            raise InvalidArgumentError(f"{origin}: the tensor {modules[0]}.weight is missing")
        sharing[module].append(need)

    bound: dict[str, Tensor] = {}
    for module, parts in sharing.items():
        ends = list(itertools.accumulate(part.shape[0] for part in parts))
        weight = take(module, "weight", (ends[-1], *parts[0].shape[1:]))
        bias = take(module, "bias", (ends[-1],)) if parts[0].role in biased else None
        for part, end in zip(parts, ends, strict=True):
            alike = [part, replace(part, role="head")] if part.role == "embedding" and spec.tied_embedding else [part]
            known = (name for each in alike for table in (names, other_names) for name in each.modules(table))
            bound[part.name] = replace(weight.slice_rows(end - part.shape[0], end), modules=tuple(dict.fromkeys(known)))
            if bias:
                bound[f"{part.name}.bias"] = bias.slice_rows(end - part.shape[0], end)
    if unused:
        others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
        raise InvalidArgumentError(
            f"{origin}: nothing in this {spec.architecture} model uses the tensor {next(iter(unused))}{others}, "
            "and running without it could give wrong answers"
        )
    return bound


def pop_tensor(origin: str, unused: dict[str, T], name: str) -> T:
    if name not in unused:
        raise InvalidArgumentError(f"{origin}: the tensor {name} is missing")
    return unused.pop(name)


def check_shape(origin: str, name: str, found: Shape, wanted: Shape) -> None:
    """Stacked experts, `[expert, out, in]`, count as one matrix."""
    if wanted != ((math.prod(found[:2]), found[2]) if len(found) == 3 else found):
        raise InvalidArgumentError(
            f"{origin}: the tensor {name} has shape {list(found)}, and the config asks for {list(wanted)}"
        )
