"""Decides which weights vLLM's own kernels can hold exactly, and packs those as compressed-tensors."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.panels import pad
from quantmesh_kernels.weight import BFLOAT16, E4M3, Array, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.load_options import Target
from quantmesh_loader.spec.splits import ByColumns
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.options import WeightOptions

# vLLM runs each of these roles as one matrix with the role that it maps to.
_FUSED_WITH = {"key": "query", "value": "query", "up": "gate"}


class Scheme(NamedTuple):
    """The fields of compressed-tensors' `QuantizationArgs`."""

    type: str
    num_bits: int
    symmetric: bool
    strategy: str
    group_size: int | None


def find_scheme(tensor: Tensor, spec: TensorSpec, dtype: str, options: WeightOptions, target: Target) -> Scheme | None:
    """Returns a quantized matrix's scheme, or None unless vLLM has a kernel that holds the weights exactly."""
    weight = tensor.sample()
    if weight.minimum or weight.permutation is not None or len(weight.scale) > 1 or options.dtype == "float32":
        return None
    rows, columns = tensor.shape
    scale = weight.scale[0]
    group_size = None if scale.size >= columns else scale.size
    strategy = "group" if group_size else "channel"
    is_gpu = target.device == "cuda"
    if weight.table is not None:
        is_fp8 = np.array_equal(weight.table, minifloat_table(4, 3))
        return Scheme("float", 8, True, strategy, None) if is_fp8 and not group_size and is_gpu else None

    zero = weight.zero
    symmetric = not isinstance(zero, Grouped) and zero == 1 << (weight.bits - 1)
    column_ranks = target.ranks if isinstance(spec.split, ByColumns) else 1
    # vLLM keeps scales in the model's 16-bit type.
    scales_fit = scale.values.dtype in (BFLOAT16, np.dtype(dtype)) and scale.values.itemsize == 2
    groups_fit = group_size in (None, 32, 64, 128)
    shape_fits = rows % 64 == 0 and columns % (column_ranks * max(group_size or 0, 64)) == 0
    bits_fit = weight.bits == 4 or (weight.bits == 8 and symmetric and is_gpu)
    zeros_fit = symmetric or (isinstance(zero, Grouped) and zero.size == scale.size)
    if scales_fit and groups_fit and shape_fits and bits_fit and zeros_fit:
        return Scheme("int", weight.bits, symmetric, strategy, group_size)
    return None


def vllm_can_run(specs: list[TensorSpec], schemes: Mapping[str, Scheme | None]) -> bool:
    """Says whether each of these matrices is dense or has a scheme, and whether those that vLLM fuses agree.

    `schemes` has the result of `find_scheme` for every matrix that is not dense.
    """
    schemes_by_fused_matrix = defaultdict(set)
    for spec in specs:
        fused_role = _FUSED_WITH.get(spec.role, spec.role)
        schemes_by_fused_matrix[spec.layer, fused_role].add(schemes.get(spec.name, "dense"))
    return all(len(found) == 1 and None not in found for found in schemes_by_fused_matrix.values())


def pack_compressed(weight: QuantWeight, scheme: Scheme | None, dtype: str) -> PackedWeight:
    """Packs a weight as the parameters of a compressed-tensors module, or without a scheme as a dense one's."""
    if scheme is None:
        arrays = {"weight": pad(weight.codes if weight.is_dense else weight.dequantize().astype(dtype))}
    else:
        codes = pad(weight.codes)
        if scheme.type == "float":
            arrays = {"weight": codes.view(E4M3)}
        else:
            arrays = {"weight_packed": _pack_int32(codes, weight.bits)}
        arrays["weight_scale"] = pad(weight.scale[0].values)
        if isinstance(weight.zero, Grouped):
            # Zero points are packed down the columns.
            zeros = pad(weight.zero.values.astype(np.uint8))
            arrays["weight_zero_point"] = np.ascontiguousarray(_pack_int32(zeros.T, weight.bits).T)
    return PackedWeight(json.dumps({"shape": weight.shape, "device": "vllm"}), arrays)


def quantization_config(targets: Mapping[Scheme | None, list[str]]) -> dict[str, Any]:
    """Builds that section of config.json from each scheme's modules. The dense modules are listed under None."""
    formats = {"int": "pack-quantized", "float": "float-quantized"}
    groups = [
        {"targets": list(dict.fromkeys(names)), "weights": scheme._asdict(), "format": formats[scheme.type]}
        for scheme, names in targets.items()
        if scheme
    ]
    has_one_format = len({group["format"] for group in groups}) == 1
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if has_one_format else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(targets.get(None, ()))),
    }


def _pack_int32(codes: Array, bits: int) -> Array:
    """Packs each row's codes of 4 or 8 bits into 32-bit words, the first code lowest."""
    packed_bytes = codes[:, ::2] | (codes[:, 1::2] << 4) if bits == 4 else codes
    return np.ascontiguousarray(packed_bytes).view(np.int32)
