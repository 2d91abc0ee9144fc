"""What carries a token through the layers. Each kind says how a part of a layer reads it, and how it adds to it."""

from typing import Any

from quantmesh_infer.model.residuals.blocks import BlockResidual
from quantmesh_infer.model.residuals.plain import Residual
from quantmesh_infer.model.residuals.streams import GatedStreams, MixedStreams
from quantmesh_protos.v1.model_pb2 import ModelSpec

# The keys are the fields of `ModelSpec.residual`.
_KINDS: dict[str | None, type[Residual[Any]]] = {
    None: Residual,
    "gated_streams": GatedStreams,
    "mixed_streams": MixedStreams,
    "block_residual": BlockResidual,
}


def residual_kind(model: ModelSpec) -> type[Residual[Any]]:
    return _KINDS[model.WhichOneof("residual")]
