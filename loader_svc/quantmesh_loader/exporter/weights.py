"""Converts a matrix into the tensors of one compressed-tensors module."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from compressed_tensors import CompressionFormat
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import DENSE_TYPES, E4M3, Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.exporter.bands import map_bands, regroup
from quantmesh_protos.errors import QuantmeshError


class InexactError(QuantmeshError):
    def __init__(self, tensor: Tensor, reason: str) -> None:
        super().__init__(
            f"{tensor.name} is {tensor.format}, which cannot be exported exactly: {reason}; to round it again, "
            "give --quantization and --quant-kwargs requantize=true"
        )


def check_exact(tensor: Tensor) -> None:
    """Refuses a tensor that compressed-tensors cannot hold without loss."""
    sample = tensor.sample()
    if sample.minimum:
        raise InexactError(tensor, "each group has a minimum, and compressed-tensors has only whole zero points")
    if sample.bits == 4 and sample.table is not None and (sample.table % 1).any():
        raise InexactError(tensor, "its codes stand for values that are no multiples of one step")
    if sample.permutation is not None:
        raise InexactError(tensor, "its groups are in activation order, which compressed-tensors does not read")


def convert(parts: Sequence[Tensor], packed: bool) -> tuple[dict[str, torch.Tensor], QuantizationScheme | None]:
    """Turns a matrix into a module's tensors and its scheme.

    `parts` are the module's rows. Integers that are not `packed` take a byte each. The scheme has no targets yet.
    """
    if len({part.format for part in parts}) > 1:
        raise InexactError(parts[0], "transformers fuses it with a tensor of another format")
    columns = parts[0].shape[1]
    bands = (band for part in parts for band in map_bands(part, lambda weight: weight))
    if parts[0].sample().is_dense:
        return {"weight": to_torch(np.concatenate([band.codes for band in bands]))}, None

    codes = []
    scales = []
    zeros = []
    for band in bands:
        weight = _without_integer_table(band)
        # In compressed-tensors, the group size must divide the row.
        group_size = math.gcd(columns, *(level.size for level in weight.levels))
        scales.append(_single_level_scale(weight, group_size))
        if weight.table is not None:
            # Every 6-bit float is also an E4M3.
            codes.append(to_torch(weight.table.astype(E4M3)[weight.codes]))
        else:
            band_codes, band_zeros = _signed_codes_and_zeros(weight, group_size, scales[-1].shape)
            codes.append(pack_to_int32(band_codes, weight.bits) if packed else band_codes)
            zeros.append(band_zeros)

    scale = to_torch(np.concatenate(scales))
    grouping = {"strategy": "group", "group_size": group_size} if group_size < columns else {"strategy": "channel"}
    if weight.table is not None:
        tensors = {"weight": torch.cat(codes)}
        compression = CompressionFormat.float_quantized
        arguments = QuantizationArgs(type="float", **grouping)
    else:
        zero_points = to_torch(np.concatenate(zeros))
        arguments = QuantizationArgs(num_bits=weight.bits, symmetric=not zero_points.any(), **grouping)
        if packed:
            tensors = {"weight_packed": torch.cat(codes), "weight_shape": torch.tensor([len(scale), columns])}
            zero_points = pack_to_int32(zero_points, weight.bits, 0).contiguous()
            compression = CompressionFormat.pack_quantized
        else:
            tensors = {"weight": torch.cat(codes)}
            compression = CompressionFormat.naive_quantized
        if not arguments.symmetric:
            tensors["weight_zero_point"] = zero_points
    return tensors | {"weight_scale": scale}, QuantizationScheme(targets=[], weights=arguments, format=compression)


def _signed_codes_and_zeros(
    weight: QuantWeight, group_size: int, scale_shape: tuple[int, ...]
) -> tuple[torch.Tensor, Array]:
    """Shifts the codes and the zero points to the signed range that compressed-tensors uses."""
    middle = 1 << (weight.bits - 1)
    zero = regroup(weight.zero, group_size, weight.shape[1]) if isinstance(weight.zero, Grouped) else weight.zero
    codes = to_torch((weight.codes - np.uint8(middle)).view(np.int8))
    zeros = (np.broadcast_to(zero, scale_shape).astype(np.int16) - middle).astype(np.int8)
    return codes, zeros


def _without_integer_table(weight: QuantWeight) -> QuantWeight:
    """Replaces a table by making its entries the codes, at the least width that holds them."""
    if weight.table is None or weight.bits > 4:
        return weight
    bits = int(max(weight.table.max(), -1 - weight.table.min())).bit_length() + 1
    middle = 1 << (bits - 1)
    codes = (weight.table + middle).astype(np.uint8)[weight.codes]
    return replace(weight, codes=codes, bits=bits, zero=middle, table=None)


def _single_level_scale(weight: QuantWeight, group_size: int) -> Array:
    """Multiplies out a scale of two levels."""
    fine, *coarse = (regroup(level, group_size, weight.shape[1]) for level in weight.scale)
    if not coarse and fine.dtype in DENSE_TYPES:
        return fine
    return np.asarray(fine.astype(np.float32) * (coarse[0].astype(np.float32) if coarse else 1))
