"""An entry for vLLM: unsharded, under transformers' names, with a config and a tokenizer beside it.

A matrix is stored under its module's name, and any other tensor under its own. Where several parts make up the rows of
one, their names end in "#0", "#1" and so on.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from quantmesh_kernels import cpu
from quantmesh_kernels.packing import PackedWeight, pack
from quantmesh_kernels.panels import pad
from quantmesh_kernels.weight import BFLOAT16, E4M3, Array, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Checkpoint, StoredArray, Tensor
from quantmesh_loader.entries.shard import Contents, Matrix, Plan, describe
from quantmesh_loader.exporter.naming import Naming, as_json, text_files
from quantmesh_loader.families import find_family
from quantmesh_loader.load_options import Target
from quantmesh_loader.progress import Report
from quantmesh_loader.quant import quantize
from quantmesh_loader.readers import own_format, text
from quantmesh_loader.readers.hf import methods
from quantmesh_loader.readers.hf.config import quantization_files
from quantmesh_loader.readers.hf.files import list_arrays
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import Source, local_path
from quantmesh_loader.spec.splits import ByColumns
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import TextOptions, WeightOptions
from quantmesh_protos.runtime.text_files import read_text_file
from quantmesh_protos.v1.model_pb2 import Manifest, TextSpec

_CONVERTED = ("gptq", "awq", "compressed-tensors", "fp8", "gguf")  # the stored methods that vLLM gets from the loader
_PLUGIN = "quantmesh"
_FUSED = {"key": "query", "value": "query", "up": "gate"}  # vLLM runs these as one matrix


class _Scheme(NamedTuple):
    """The fields of compressed-tensors' `QuantizationArgs`."""

    type: str
    num_bits: int
    symmetric: bool
    strategy: str
    group_size: int | None


def key_parts(options: TextOptions, target: Target, report: Report) -> list[str | None]:
    """Lists what changes this entry, and not a native one."""
    tokenizer = options.tokenizer and text.find_text(options.tokenizer, report, options.trust_remote_code)
    return [as_json(text_files(tokenizer)) if tokenizer else None, target.vllm_quantization]


def plan(
    source: Source,
    weights: WeightOptions,
    target: Target,
    read_model: Callable[[], Checkpoint],
    read_text: Callable[[], TextSpec],
) -> Plan:
    """`read_text` gives the tokenizer and template that go beside the weights."""
    if reason := _passing_reason(source, weights):
        if not source.commit and source.path != local_path(source.name, None):
            raise invalid("model", f"vLLM reads this checkpoint itself, so name its own folder, {source.path}")
        method = json.dumps({"quant_method": weights.quantization})
        notice = f"vLLM reads the checkpoint itself: {reason}"
        return Plan(Manifest(passed_through=True, quantization=method, notices=[notice]), [{}], {})
    checkpoint = read_model()
    if not checkpoint.family.converts_for_vllm:
        kind = checkpoint.family.model_type
        raise invalid("engine", f"a GGUF file of a {kind!r} model needs the native engine; vLLM needs its safetensors")
    contents, config, notices = _convert(source, checkpoint, weights, target)
    return Plan(describe(checkpoint, target, *notices), [contents], {"config.json": config, **text_files(read_text())})


def _passing_reason(source: Source, options: WeightOptions) -> str | None:
    """Says why vLLM has to read a model itself, if it has to."""
    if source.is_gguf or own_format.is_own(source):
        return None
    model_type = Settings.from_json(source.path / "config.json").get("model_type", str)
    named = (options.quantization and options.quantization.lower(), methods.declared(quantization_files(source.path)))
    unknown = [
        name for name in named if name and name not in quantize.METHODS and methods.ALIASES.get(name) not in _CONVERTED
    ]
    family = find_family(model_type)
    if unknown:
        reason = f"quantmesh does not convert the quantization method {unknown[0]!r:.60} for it"
    elif family is None:
        reason = f"quantmesh does not know the architecture {model_type!r:.60}"
    elif not family.converts_for_vllm:
        reason = f"only the native engine takes {model_type!r} models from the loader"
    else:
        return None
    if options.quant_kwargs or named[0] in set(quantize.METHODS) - methods.ALIASES.keys():
        raise invalid("quantization", f"{reason}, so it cannot be quantized or overridden for vLLM")
    return reason


def _convert(
    source: Source, checkpoint: Checkpoint, options: WeightOptions, target: Target
) -> tuple[Contents, str, list[str]]:
    """The shard's contents, config.json, and notices."""
    wanted, device = target.vllm_quantization, target.device
    # On a processor without AVX-512, vLLM has no kernel for packed integers.
    forced = wanted == _PLUGIN or (not wanted and device == "cpu" and "avx512" not in cpu.instruction_sets())
    if not forced and device == "cuda" and _suits_as_it_is(checkpoint, options):
        own_config = read_text_file(source.path / "config.json")
        return list_arrays(source.weights), own_config, ["vLLM gets the checkpoint's compressed-tensors as they are"]

    naming = Naming(checkpoint, tied=True)
    quantized = {spec.name: spec for spec in naming.specs if len(spec.shape) == 2}
    quantized = {name: spec for name, spec in quantized.items() if not naming.tensors[name].sample().is_dense}
    schemes = {
        name: _scheme(naming.tensors[name], spec, checkpoint.dtype, options, target) for name, spec in quantized.items()
    }
    plugin = (
        wanted == _PLUGIN
        or bool(quantized and forced)
        or not _fit(schemes, [spec for spec in naming.specs if _is_projection(spec)])
    )
    experts = [spec for spec in naming.specs if spec.expert is not None]
    keeps_experts = not plugin and _fit(schemes, experts) and len({schemes.get(spec.name) for spec in experts}) == 1

    contents: dict[str, Matrix | Tensor | StoredArray] = {}
    targets: dict[_Scheme | None, list[str]] = defaultdict(list)
    for module, parts in naming.modules.items():
        stored: dict[str, list[Any]] = {f"{module}.{name}": own for name, own in naming.vectors(module).items()}
        if len(parts[0].shape) == 2:
            kept = _is_projection(parts[0]) or (keeps_experts and parts[0].expert is not None)
            scheme = schemes.get(parts[0].name) if kept and not plugin else None
            convert = functools.partial(_compressed, scheme=scheme, dtype=checkpoint.dtype)
            own = functools.partial(pack, device=device) if kept and plugin else convert
            stored[module] = [Matrix(naming.tensors[part.name], own) for part in parts]
            targets[scheme].append(r"re:.*\.experts\..*" if parts[0].expert is not None else module)
        for name, items in stored.items():
            contents |= {f"{name}#{i}" if len(items) > 1 else name: item for i, item in enumerate(items)}

    config, notices = _with_rope_magnitude(naming.config(), checkpoint), []
    if plugin:
        config["quantization_config"] = {"quant_method": _PLUGIN}
        notices.append("vLLM runs the weights on quantmesh's kernels")
    elif any(targets):
        config["quantization_config"] = _quantization_config(targets)
        notices.append("vLLM gets the weights as compressed-tensors")
    if not keeps_experts and any(spec.name in quantized for spec in experts):
        notices.append(
            f"Warning: for vLLM the experts are expanded to {checkpoint.dtype}; the native engine keeps them small"
        )
    return contents, as_json(config), notices


def _is_projection(spec: TensorSpec) -> bool:
    return spec.kind == "linear" and spec.expert is None


def _suits_as_it_is(checkpoint: Checkpoint, options: WeightOptions) -> bool:
    """Tells whether vLLM can have the checkpoint's own tensors.

    This keeps schemes that quantize activations too, which have vLLM's fastest kernels.
    """
    own = checkpoint.quantization.values.get("quant_method") == "compressed-tensors" and not options.quant_kwargs
    matrices = (tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2)
    return own and all(tensor.sample().permutation is None for tensor in matrices)


def _scheme(tensor: Tensor, spec: TensorSpec, dtype: str, options: WeightOptions, target: Target) -> _Scheme | None:
    """Finds the compressed-tensors scheme for a matrix.

    None unless vLLM has a kernel that holds the weights exactly. It keeps scales in the model's 16-bit type.
    """
    weight = tensor.sample()
    scale, zero, columns = weight.scale[0], weight.zero, tensor.shape[1]
    if weight.minimum or weight.permutation is not None or len(weight.scale) > 1 or options.dtype == "float32":
        return None
    group = None if scale.size >= columns else scale.size
    strategy = "group" if group else "channel"
    if weight.table is not None:
        is_fp8 = np.array_equal(weight.table, minifloat_table(4, 3))
        return _Scheme("float", 8, True, strategy, None) if is_fp8 and not group and target.device == "cuda" else None
    ranks = target.ranks if isinstance(spec.split, ByColumns) else 1
    symmetric = not isinstance(zero, Grouped) and zero == 1 << weight.bits - 1
    fits = (
        scale.values.dtype in (BFLOAT16, np.dtype(dtype))
        and scale.values.itemsize == 2
        and group in (None, 32, 64, 128)
        and not columns % (ranks * max(group or 0, 64))
        and not tensor.shape[0] % 64
        and (weight.bits == 4 or (weight.bits == 8 and symmetric and target.device == "cuda"))
        and (symmetric or (isinstance(zero, Grouped) and zero.size == scale.size))
    )
    return _Scheme("int", weight.bits, symmetric, strategy, group) if fits else None


def _fit(schemes: Mapping[str, _Scheme | None], specs: list[TensorSpec]) -> bool:
    """Whether each is dense or has a scheme, and those that vLLM fuses agree."""
    fused = defaultdict(set)
    for spec in specs:
        fused[spec.layer, _FUSED.get(spec.role, spec.role)].add(schemes.get(spec.name, "dense"))
    return all(len(own) == 1 and None not in own for own in fused.values())


def _compressed(weight: QuantWeight, scheme: _Scheme | None, dtype: str) -> PackedWeight:
    """Packs a weight as the parameters of a compressed-tensors module, or without a scheme as a dense one's."""

    def words(codes: Array) -> Array:
        own = codes[:, ::2] | codes[:, 1::2] << 4 if weight.bits == 4 else codes
        return np.ascontiguousarray(own).view(np.int32)

    if scheme is None:
        arrays = {"weight": pad(weight.codes if weight.is_dense else weight.dequantize().astype(dtype))}
    else:
        codes = pad(weight.codes)
        arrays = {"weight": codes.view(E4M3)} if scheme.type == "float" else {"weight_packed": words(codes)}
        arrays["weight_scale"] = pad(weight.scale[0].values)
        if isinstance(weight.zero, Grouped):
            arrays["weight_zero_point"] = np.ascontiguousarray(words(pad(weight.zero.values.astype(np.uint8)).T).T)
    return PackedWeight(json.dumps({"shape": weight.shape, "device": "vllm"}), arrays)


def _quantization_config(targets: Mapping[_Scheme | None, list[str]]) -> dict[str, Any]:
    formats = {"int": "pack-quantized", "float": "float-quantized"}
    groups = [
        {"targets": list(dict.fromkeys(names)), "weights": scheme._asdict(), "format": formats[scheme.type]}
        for scheme, names in targets.items()
        if scheme
    ]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(targets[None])),
    }


def _with_rope_magnitude(config: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Adds RoPE's magnitude to a config. vLLM's LongRoPE ignores `attention_factor`, and has keys of its own for it."""
    for key in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (config.get(key) or {}):
            config[key] = config[key] | dict.fromkeys(
                ("short_mscale", "long_mscale"), checkpoint.spec.ropes[0].magnitude
            )
    return config
