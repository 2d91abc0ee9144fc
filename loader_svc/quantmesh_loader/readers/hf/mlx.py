"""MLX's affine formats, in which a weight is scale * code + bias. With N outputs, K inputs, G groups and b bits:

weight           [N, K b / 32] uint32, a stream of bits
scales, biases   [N, G]
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantmesh_kernels.weight import Grouped, QuantWeight
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight, group_label
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.readers.bit_fields import unpack_stream
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader, fixed_reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.errors import InvalidArgumentError


def open_mlx(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = Recipe("mlx", {}, files, overrides, config_keys.MLX)
    return recipe, fixed_reader(recipe, "scales", _decode)


def _decode(module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    if "biases" not in module:
        raise InvalidArgumentError(
            f"{module.origin}: {module.name} is not in MLX's affine mode, the only one supported"
        )
    packed = module.take_rows("weight", [np.dtype(np.uint32)], outputs)
    scales, biases = (module.take_rows(part, FLOATS.values(), outputs) for part in ("scales", "biases"))
    # Layers may differ, so the width and the group size are taken from the shapes.
    bits, spare_bits = divmod(32 * packed.shape[1], inputs)
    group, spare_inputs = divmod(inputs, scales.shape[1])
    if spare_bits or spare_inputs or not 2 <= bits <= 8 or biases.shape != scales.shape:
        raise module.contradiction("the config", f"weight, its scales or its biases are not for {inputs} inputs")

    def read(rows: Rows) -> QuantWeight:
        scale = Grouped(scales.map()[rows], group)
        minimum = Grouped(-biases.map()[rows], group)
        return QuantWeight(unpack_stream(packed.map()[rows], bits, inputs), bits, (scale,), minimum=(minimum,))

    kind = f"MLX {bits}-bit {group_label(group, inputs)}"
    return Tensor(f"{module.name}.weight", shape, kind, read, bits_per_weight([packed, scales, biases], shape))
