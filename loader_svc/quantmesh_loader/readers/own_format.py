"""Reads quantmesh's own checkpoints, which hold any weights at their own size. docs/quantizing.md describes them."""

import math
from dataclasses import replace

import numpy as np

from quantmesh_kernels.weight import Grouped, QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Rows, StoredArray, Tensor, bits_per_weight
from quantmesh_loader.families import all_families
from quantmesh_loader.readers.binding import check_shape, known_names, pop_tensor
from quantmesh_loader.readers.hf.files import list_arrays
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.errors import InvalidArgumentError

# This is the `model_type` in config.json, so that no other program mistakes the checkpoint for one that it can read.
NAME = "quantmesh"
VERSION = 1
_LEVELS = ("scale0", "scale1", "minimum0", "minimum1", "zero")


def is_own(source: Source) -> bool:
    return not source.is_gguf and Settings.from_json(source.path / "config.json").values.get("model_type") == NAME


def read_checkpoint(source: Source, prediction_head: bool) -> Checkpoint:
    origin = str(source.path)
    file = Settings.from_json(source.path / "config.json")
    if file.count("format_version") > VERSION or file.get("family", str) not in all_families():
        raise file.error("a later release of quantmesh wrote this checkpoint; upgrade to read it")
    if prediction_head:
        raise InvalidArgumentError("an exported checkpoint has no prediction head")
    family = all_families()[file.get("family", str)]
    config = file.section("config")
    layouts = file.section("matrices")
    spec = family.make_spec(config)
    spec.tied_embedding = file.get("tied_embedding", bool)
    unused = {
        name: array.blank() if source.headers_only else array for name, array in list_arrays(source.weights).items()
    }
    tensors = {}
    for wanted in tensor_specs(spec):
        module = Module(origin, wanted.name, unused)
        if wanted.name in layouts:
            tensor = _quantized(module, wanted, layouts.section(wanted.name))
        else:
            tensor = module.dense("weight", wanted.shape)
        tensors[wanted.name] = replace(tensor, modules=known_names(spec, wanted, family.names))
        if "bias" in module:
            tensors[wanted.bias_name] = module.dense("bias", wanted.shape[:1])
    if unused:
        raise InvalidArgumentError(f"{origin}: nothing in this model uses the tensor {next(iter(unused))}")
    dtype = file.get("dtype", str)
    if dtype not in ("float16", "bfloat16", "float32"):
        raise file.error(f"dtype cannot be {dtype!r:.60}")
    return Checkpoint(family, config, spec, dtype, tensors, Settings("", {}))


def _quantized(module: Module, spec: TensorSpec, layout: Settings) -> Tensor:
    rows, columns = spec.shape
    bits = layout.count("bits", most=8)
    group_sizes = layout.section("groups")
    # The codes are stored as one plane for each of their bits.
    shapes: dict[str, tuple[int, ...]] = {"codes": (rows, bits, math.ceil(columns / 8))}
    shapes |= {name: (rows, math.ceil(columns / group_sizes.count(name))) for name in _LEVELS if name in group_sizes}
    if "table" in module:
        shapes["table"] = (1 << bits,)
    if "permutation" in module:
        shapes["permutation"] = (columns,)
    arrays: dict[str, StoredArray] = {}
    for name, shape in shapes.items():
        arrays[name] = pop_tensor(module.origin, module.unused, f"{module.name}.{name}")
        check_shape(module.origin, f"{module.name}.{name}", arrays[name].shape, shape)

    def read(wanted_rows: Rows) -> QuantWeight:
        levels = {
            name: Grouped(arrays[name].map()[wanted_rows], group_sizes.count(name))
            for name in _LEVELS
            if name in arrays
        }
        whole = {name: np.array(arrays[name].map()) for name in ("table", "permutation") if name in arrays}
        try:
            planes = np.unpackbits(arrays["codes"].map()[wanted_rows], axis=2, count=columns, bitorder="little")
            return QuantWeight(
                np.bitwise_or.reduce(planes << np.arange(bits, dtype=np.uint8)[:, None], axis=1),
                bits,
                tuple(level for name, level in levels.items() if name.startswith("scale")),
                levels.get("zero", layout.count("zero", 0, least=0, most=255)),
                tuple(level for name, level in levels.items() if name.startswith("minimum")),
                whole.get("table"),
                None if arrays["codes"].is_blank else whole.get("permutation"),
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{module.origin}: {module.name} is damaged: {error}") from None

    return Tensor(
        module.name, spec.shape, layout.get("format", str), read, bits_per_weight(arrays.values(), spec.shape)
    )
