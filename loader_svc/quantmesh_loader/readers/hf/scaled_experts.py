"""Inkling's quantized experts, which no quantization config describes. With E experts, N outputs and K inputs:

                             MXFP8                      NVFP4
codes                        [E, N, K] E4M3             [E, N, K / 2] bytes, the first code in the low half
scale                        [E, N, K / 32] exponents   [E, N, K / 16] E4M3
amax                                                    [E], which multiplies
outer_scale_denominator                                 one value, which divides
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantmesh_kernels.weight import E4M3, E8M0, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, unpack_stream
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader, fixed_reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape

METHOD = "scaled-experts"
# Only such a checkpoint has an array with this ending.
MARKER = "_weight.codes"

_UINT8 = np.dtype(np.uint8)


def open_scaled_experts(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = Recipe(METHOD, {}, files, overrides, config_keys.OtherKeys())
    return recipe, fixed_reader(recipe, "codes", _decode)


def _decode(module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    is_fp4 = "amax" in module
    stack = module.peek("codes")
    experts = stack.shape[0] if stack and stack.shape else 1
    codes = module.take_rows("codes", [_UINT8 if is_fp4 else E4M3], outputs)
    scales = module.take_rows("scale", [E4M3] if is_fp4 else [_UINT8, E8M0], outputs)
    group_size = 16 if is_fp4 else 32
    if (codes.shape[1] * (1 + is_fp4), scales.shape[1] * group_size) != (inputs, inputs):
        raise module.contradiction("the config", f"codes or their scale are not for {inputs} inputs")
    if is_fp4:
        amax = module.take("amax", FLOATS.values(), [(experts,)], "the config")
        denominator = module.take("outer_scale_denominator", FLOATS.values(), [(1,), ()], "the config")

    def read(rows: Rows) -> QuantWeight:
        values = codes.map()[rows]
        scale = scales.map()[rows]
        module.refuse_nan(values, scale)
        if not is_fp4:
            return QuantWeight(values.view(_UINT8), 8, (Grouped(scale.view(E8M0), 32),), table=minifloat_table(4, 3))
        factors = amax.map().astype(np.float32) / denominator.map().astype(np.float32)
        weight = QuantWeight(unpack_stream(values, 4, inputs), 4, (Grouped(scale, 16),), table=DOUBLED_FP4)
        return weight.scale_rows(0.5 * factors[rows // (outputs // experts)])

    label = "NVFP4 g16" if is_fp4 else "MXFP8 g32"
    return Tensor(module.name, shape, label, read, bits_per_weight([codes, scales], shape))
