"""The MXFP4 experts of gpt-oss and DeepSeek V4. With E experts of N outputs and K inputs:

blocks   [E, N, K / 32, 16] bytes, with neighbouring FP4 codes in each, the first in the low half
scales   [E, N, K / 32] exponents
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantmesh_kernels.weight import E8M0, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, unpack_stream
from quantmesh_loader.readers.hf.modules import Module, Reader, fixed_reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8), E8M0)


def open_mxfp4(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = Recipe("mxfp4", {}, files, overrides, config_keys.MXFP4)
    return recipe, fixed_reader(recipe, "blocks", read_blocks)


def read_blocks(module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    blocks, scales = (module.take_rows(part, _BYTES, outputs) for part in ("blocks", "scales"))
    if (2 * blocks.shape[1], 32 * scales.shape[1]) != (inputs, inputs):
        raise module.contradiction("the config", f"blocks or its scales are not for {inputs} inputs")

    def read(rows: Rows) -> QuantWeight:
        scale = Grouped(scales.map()[rows].view(E8M0), 32)
        return QuantWeight(unpack_stream(blocks.map()[rows], 4, inputs), 4, (scale,), table=DOUBLED_FP4).scale_rows(0.5)

    return Tensor(f"{module.name}_blocks", shape, "MXFP4", read, bits_per_weight([blocks, scales], shape))
