"""What the families with Mamba2 layers share: its config, and its tensors' names."""

import math
from typing import Any

import numpy as np

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.names import GGUF_LAYER, under
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

PROJECTIONS = ("mamba_gate", "mamba_value", "mamba_key", "mamba_query", "mamba_time")
FILTERS = ("mamba_value_filter", "mamba_key_filter", "mamba_query_filter")
NAMES_IN_GGUF = under(
    GGUF_LAYER,
    **dict.fromkeys(PROJECTIONS, "ssm_in"),
    **dict.fromkeys(FILTERS, "ssm_conv1d"),
    mamba_decay="ssm_a",
    mamba_time_bias="ssm_dt.bias",
    mamba_skip="ssm_d",
    mamba_norm="ssm_norm",
    mamba_output="ssm_out",
)
# transformers writes an infinity as an object.
_UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])


def names_under(prefix: str) -> dict[str, tuple[str, ...]]:
    return under(
        prefix,
        **dict.fromkeys(PROJECTIONS, "in_proj"),
        **dict.fromkeys(FILTERS, "conv1d"),
        mamba_decay="A_log",
        mamba_time_bias="dt_bias",
        mamba_skip="D",
        mamba_norm="norm",
        mamba_output="out_proj",
    )


def make_mamba(
    config: Settings, norm: ModelSpec.Norm, activation_key: str, taps_key: str, **keys: str
) -> ModelSpec.Mamba:
    """Reads a Mamba2 layer. `keys` maps each size of `ModelSpec.Mamba` to its key in this family's config."""
    read.require(config, "time_step_limit", *_UNLIMITED)
    read.require(config, activation_key, "silu", "swish")
    sizes = {field: config.count(key, most=4096) for field, key in keys.items()}
    mamba = ModelSpec.Mamba(taps=config.count(taps_key, least=2, most=16), norm=norm, **sizes)
    if mamba.heads % mamba.groups:
        raise config.error(f"{mamba.heads} Mamba heads cannot share {mamba.groups} groups evenly")
    return mamba


def from_gguf(metadata: Settings, taps_key: str, **keys: str) -> dict[str, Any]:
    """Gives the layer's sizes under the keys that `make_mamba` is given."""
    heads = metadata.count("ssm.time_step_rank")
    sizes = {
        "groups": metadata.count("ssm.group_count"),
        "heads": heads,
        "state_size": metadata.count("ssm.state_size"),
        "head_size": metadata.count("ssm.inner_size") // heads,
    }
    return {taps_key: metadata.count("ssm.conv_kernel")} | {key: sizes[field] for field, key in keys.items()}


def decay_from_log(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Turns the `A_log` of a Mamba2 or a delta net into the decay rate `-exp(A_log)`."""
    if not spec.role.endswith("_decay"):
        return tensor
    return tensor.map(lambda weight: QuantWeight(-np.exp(weight.dequantize())))
