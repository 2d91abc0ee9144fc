"""bitsandbytes' NF4 and FP4. Its blocks run through the flattened matrix, so one may span two rows.

weight                     two codes in each byte, the first in the high half, under any type
weight.quant_map           [16], the codes' values
weight.absmax              each block's scale; or with double quantization a code for that, with:
weight.nested_quant_map    [256], those codes' values
weight.nested_absmax       a scale for each block of scales
weight.quant_state.*       JSON, with the shape, the sizes of blocks, and an offset that is added to the scales
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantmesh_kernels.weight import Grouped, QuantWeight
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight, group_label
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.binding import pop_tensor
from quantmesh_loader.readers.bit_fields import unpack_stream
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader, fixed_reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.errors import InvalidArgumentError

_FLOAT32 = np.dtype(np.float32)
_UINT8 = np.dtype(np.uint8)
_LAYOUT = "bitsandbytes' layout"
_STATE = "weight.quant_state.bitsandbytes__"


def open_bitsandbytes(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = Recipe("bitsandbytes", {}, files, overrides, config_keys.BITSANDBYTES)
    return recipe, fixed_reader(recipe, "weight.absmax", _decode)


def _decode(module: Module, shape: Shape) -> Tensor:
    count = math.prod(shape)
    inputs = shape[1]
    kind = "fp4" if f"{_STATE}fp4" in module else "nf4"
    is_nested = "weight.nested_absmax" in module
    state = _read_state(module, _STATE + kind, shape)
    block = state.count("blocksize", 64)
    nested_block = state.count("nested_blocksize", 256)
    offset = state.values.get("nested_offset", 0)
    blocks = math.ceil(count / block)
    if type(offset) not in (int, float) or inputs % 2:
        raise state.error("nested_offset is no number, or a row does not fill whole bytes")
    layouts = {(count // 2 // dtype.itemsize, 1) for dtype in (_UINT8, *FLOATS.values())}
    packed = module.take("weight", [_UINT8, *FLOATS.values()], layouts, _LAYOUT)
    if packed.nbytes != count // 2:
        raise module.contradiction(_LAYOUT, f"weight does not hold {count} codes")
    table = module.take("weight.quant_map", [_FLOAT32], [(16,)], _LAYOUT)
    scales = module.take("weight.absmax", [_UINT8 if is_nested else _FLOAT32], [(blocks,)], state.cite("blocksize"))
    if is_nested:
        nested_table = module.take("weight.nested_quant_map", [_FLOAT32], [(256,)], _LAYOUT)
        nested_scales = module.take("weight.nested_absmax", [_FLOAT32], [(math.ceil(blocks / nested_block),)], _LAYOUT)
    # Groups of this size never cross the end of a row or of a block.
    group = math.gcd(block, inputs)

    def read(rows: Rows) -> QuantWeight:
        pairs = np.ascontiguousarray(packed.map()).view(np.uint8).reshape(shape[0], -1)[rows]
        block_of_group = (rows[:, None] * inputs + np.arange(0, inputs, group)) // block
        scale = scales.map()[block_of_group]
        if is_nested:
            scale = nested_table.map()[scale] * nested_scales.map()[block_of_group // nested_block] + np.float32(offset)
        values = np.linspace(-1, 1, 16, dtype=np.float32) if table.is_blank else np.array(table.map())
        # The halves of each byte are swapped, so that the first code is in the low half.
        codes = unpack_stream(pairs << 4 | pairs >> 4, 4, inputs)
        return QuantWeight(codes, 4, (Grouped(scale, group),), table=values)

    name = f"{kind.upper()} {group_label(block, inputs)}"
    return Tensor(f"{module.name}.weight", shape, name, read, bits_per_weight([packed, scales], shape))


def _read_state(module: Module, part: str, shape: Shape) -> Settings:
    """Reads the module's JSON state. If only headers are available, the state is empty."""
    origin = f"{module.origin}: {module.name}.{part}"
    stored = pop_tensor(module.origin, module.unused, f"{module.name}.{part}")
    if stored.is_blank:
        return Settings(origin, {})
    try:
        values = json.loads(stored.map().tobytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(values, dict) or values.get("shape") != list(shape):
        raise module.contradiction("the config", f"{part} is not for a matrix of shape {list(shape)}")
    return Settings(origin, values)
