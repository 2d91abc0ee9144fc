"""The usual residual, which is the sum of the embedding and all updates."""

from typing import Generic

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_kernels.ops import Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


class Residual(Generic[V]):
    """It changes as the layers are described. A part is "mixer", "key", "value", "mlp" or "final"."""

    def __init__(self, scope: Scope[V], model: ModelSpec, x: V, layer: int) -> None:
        """Begins before a layer. `x` is the embedding for the first one, and otherwise what `pack` gave."""
        self.model = model
        self.x = x

    @staticmethod
    def packed_width(model: ModelSpec, layer: int) -> int:
        return model.hidden_size

    def pack(self, ops: Ops[V]) -> V:
        """Gives all of it as one value, for the next stage of a pipeline."""
        return self.x

    def enter_layer(self, scope: Scope[V], layer: int, loop_pass: int) -> None:
        """Is called before each run of a layer."""

    def read(self, scope: Scope[V], part: str) -> V:
        """Gives a part's input, before the part's norm."""
        return self.x

    def add(self, scope: Scope[V], update: V) -> None:
        """Takes the update of the part that read it last."""
        self.x = scope.ops.add(self.x, update)

    def select(self, ops: Ops[V]) -> None:
        """Keeps only the selected tokens."""
        self.x = ops.select(self.x)
