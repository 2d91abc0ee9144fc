"""NVIDIA ModelOpt's FP8 and NVFP4. With N outputs and K inputs:

                 FP8                  NVFP4
weight           [N, K] E4M3          [N, K / 2] bytes, the first code in the low half
weight_scale     one value, or [N]    [N, K / 16] E4M3
weight_scale_2                        one value, which multiplies
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_kernels.weight import E4M3, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, unpack_stream
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader, fixed_reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape

_LAYOUT = "ModelOpt's layout"


def open_modelopt(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = Recipe("modelopt", {}, files, overrides, config_keys.MODELOPT)
    return recipe, fixed_reader(recipe, "weight_scale", _decode)


def _decode(module: Module, shape: Shape) -> Tensor:
    is_fp4 = "weight_scale_2" in module
    rounds_inputs = "input_scale" in module
    module.drop("input_scale")
    tensor = (_nvfp4 if is_fp4 else _fp8)(module, shape)
    return replace(tensor, activations=("float4" if is_fp4 else "float8") if rounds_inputs else "")


def _fp8(module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    codes = module.take("weight", [E4M3], [shape], _LAYOUT)
    scales = module.take("weight_scale", FLOATS.values(), [(), (1,), (outputs,), (outputs, 1)], _LAYOUT)

    def read(rows: Rows) -> QuantWeight:
        scale = Grouped(np.broadcast_to(scales.map().reshape(-1, 1), (outputs, 1))[rows], inputs)
        values = codes.map()[rows]
        module.refuse_nan(values)
        return QuantWeight(values.view(np.uint8), 8, (scale,), table=minifloat_table(4, 3))

    return Tensor(f"{module.name}.weight", shape, "FP8 per row", read, bits_per_weight([codes, scales], shape))


def _nvfp4(module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    codes = module.take("weight", [np.dtype(np.uint8)], [(outputs, math.ceil(inputs / 2))], _LAYOUT)
    scales = module.take("weight_scale", [E4M3], [(outputs, math.ceil(inputs / 16))], _LAYOUT)
    factor = module.take("weight_scale_2", FLOATS.values(), [(), (1,)], _LAYOUT)

    def read(rows: Rows) -> QuantWeight:
        scale = Grouped(scales.map()[rows], 16)
        module.refuse_nan(scale.values)
        weight = QuantWeight(unpack_stream(codes.map()[rows], 4, inputs), 4, (scale,), table=DOUBLED_FP4)
        return weight.scale_rows(0.5 * factor.map().astype(np.float32))

    return Tensor(f"{module.name}.weight", shape, "NVFP4 g16", read, bits_per_weight([codes, scales], shape))
