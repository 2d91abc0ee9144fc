"""What is known of one tensor before any checkpoint is read."""

import enum
import re
from dataclasses import dataclass
from typing import Literal

from quantmesh_loader.spec.names import PREDICTION_LAYER, Names
from quantmesh_loader.spec.splits import Copied, Split

Shape = tuple[int, ...]


class Rounding(enum.Enum):
    """What quantization at load does to a tensor that none of the user's rules names."""

    USUAL = enum.auto()
    # The output head gets more bits, because its errors reach the logits undiluted.
    FINER = enum.auto()
    ONLY_BY_RULE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of model.proto: what it is, how it is split among ranks, and whether it may be quantized."""

    # The role is its key in a family's `Names`.
    role: str
    kind: Literal["embedding", "linear", "by_head", "router", "head", "norm", "filter", "plain"]
    shape: Shape
    split: Split
    rounding: Rounding = Rounding.USUAL
    # If RoPE rotates its outputs, this is the head size and the number of rotated dimensions.
    rotary: tuple[int, int] | None = None
    layer: int | None = None
    expert: int | None = None
    # A table that is too large to be one tensor has numbered parts.
    part: int | None = None
    # This is true if its layer is the multi-token prediction (MTP) head.
    predicts: bool = False

    @property
    def name(self) -> str:
        """Its name in a shard."""
        name = self.sibling(self.role.removeprefix("expert_"))
        return name if self.part is None else f"{name}.{self.part}"

    @property
    def is_matrix(self) -> bool:
        """Whether it is packed for the kernels. Any other tensor is stored as plain floats."""
        return self.kind not in ("norm", "filter", "plain")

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
        templates = names[self.role]
        if self.predicts and PREDICTION_LAYER in names:
            [prefix] = names[PREDICTION_LAYER]
            templates = tuple(re.sub(r".*\{layer\}\.", prefix, template) for template in templates)
        return tuple(template.format(layer=self.layer, expert=self.expert, part=self.part) for template in templates)


def norm_spec(role: str, width: int) -> TensorSpec:
    return TensorSpec(role, "norm", (width,), Copied(), Rounding.NEVER)


def copied_matrix(role: str, rows: int, columns: int, rounding: Rounding = Rounding.USUAL) -> TensorSpec:
    return TensorSpec(role, "linear", (rows, columns), Copied(), rounding)


def plain_table(role: str, rows: int, columns: int) -> TensorSpec:
    return TensorSpec(role, "plain", (rows, columns), Copied(), Rounding.NEVER)


def plain_spec(role: str, width: int, split: Split | None = None) -> TensorSpec:
    return TensorSpec(role, "plain", (width,), split or Copied(), Rounding.NEVER)
