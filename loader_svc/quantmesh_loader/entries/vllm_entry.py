"""An entry for vLLM: unsharded, under transformers' names, with a config and a tokenizer beside it.

A matrix is stored under its module's name, and any other tensor under its own. Where several parts make up the rows of
one, their names end in "#0", "#1" and so on.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from quantmesh_kernels import cpu
from quantmesh_kernels.packing import pack
from quantmesh_loader.checkpoint import Checkpoint, StoredArray, Tensor
from quantmesh_loader.entries.shard import Contents, Matrix, Plan, start_manifest
from quantmesh_loader.entries.vllm_schemes import (
    Scheme,
    find_scheme,
    pack_compressed,
    quantization_config,
    vllm_can_run,
)
from quantmesh_loader.exporter.naming import TransformersNaming, as_json, text_files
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
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import TextOptions, WeightOptions
from quantmesh_protos.v1.model_pb2 import Manifest, TextSpec

# The loader converts checkpoints of these methods for vLLM. vLLM reads any other itself.
_CONVERTED_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "gguf")

# vLLM knows quantmesh's kernels as the quantization method of this name.
_PLUGIN = "quantmesh"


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
    """Plans the entry. `read_text` gives the tokenizer and template that go beside the weights."""
    if reason := _reason_to_pass_through(source, weights):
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
    files = {"config.json": config, **text_files(read_text())}
    return Plan(start_manifest(checkpoint, target, *notices), [contents], files)


def _reason_to_pass_through(source: Source, options: WeightOptions) -> str | None:
    """Says why vLLM has to read a model itself, if it has to."""
    if source.is_gguf or own_format.is_own(source):
        return None
    model_type = Settings.from_json(source.path / "config.json").get("model_type", str)
    requested_method = options.quantization and options.quantization.lower()
    stored_method = methods.declared(quantization_files(source.path))
    unknown_methods = [
        name
        for name in (requested_method, stored_method)
        if name and name not in quantize.METHODS and methods.ALIASES.get(name) not in _CONVERTED_METHODS
    ]
    family = find_family(model_type)
    if unknown_methods:
        reason = f"quantmesh does not convert the quantization method {unknown_methods[0]!r:.60} for it"
    elif family is None:
        reason = f"quantmesh does not know the architecture {model_type!r:.60}"
    elif not family.converts_for_vllm or model_type in family.wrappers:
        reason = f"only the native engine takes {model_type!r} models from the loader"
    else:
        return None
    load_time_methods = set(quantize.METHODS) - methods.ALIASES.keys()
    if options.quant_kwargs or requested_method in load_time_methods:
        raise invalid("quantization", f"{reason}, so it cannot be quantized or overridden for vLLM")
    return reason


def _convert(
    source: Source, checkpoint: Checkpoint, options: WeightOptions, target: Target
) -> tuple[Contents, str, list[str]]:
    """Returns the shard's contents, the text of config.json, and notices."""
    asks_for_plugin = target.vllm_quantization == _PLUGIN
    if not asks_for_plugin and target.device == "cuda" and _can_keep_tensors(checkpoint, options):
        config_text = read_text_file(source.path / "config.json")
        return list_arrays(source.weights), config_text, ["vLLM gets the checkpoint's compressed-tensors as they are"]

    naming = TransformersNaming(checkpoint, tied=True)
    schemes = {
        spec.name: find_scheme(naming.tensors[spec.name], spec, checkpoint.dtype, options, target)
        for spec in naming.specs
        if len(spec.shape) == 2 and not naming.tensors[spec.name].sample().is_dense
    }
    projections = [spec for spec in naming.specs if _is_projection(spec)]
    experts = [spec for spec in naming.specs if spec.expert is not None]
    uses_plugin = (
        asks_for_plugin or (bool(schemes) and _lacks_packed_kernels(target)) or not vllm_can_run(projections, schemes)
    )
    experts_share_scheme = len({schemes.get(spec.name) for spec in experts}) == 1
    keeps_experts = not uses_plugin and experts_share_scheme and vllm_can_run(experts, schemes)

    contents: dict[str, Matrix | Tensor | StoredArray] = {}
    targets: dict[Scheme | None, list[str]] = defaultdict(list)
    for module, parts in naming.modules.items():
        for name, vectors in naming.vectors(module).items():
            contents |= _name_parts(f"{module}.{name}", vectors)
        first = parts[0]
        if len(first.shape) != 2:
            continue
        is_expert = first.expert is not None
        stays_quantized = _is_projection(first) or (keeps_experts and is_expert)
        scheme = schemes.get(first.name) if stays_quantized and not uses_plugin else None
        if stays_quantized and uses_plugin:
            packer = functools.partial(pack, device=target.device)
        else:
            packer = functools.partial(pack_compressed, scheme=scheme, dtype=checkpoint.dtype)
        contents |= _name_parts(module, [Matrix(naming.tensors[part.name], packer) for part in parts])
        targets[scheme].append(r"re:.*\.experts\..*" if is_expert else module)

    config = _with_rope_magnitude(naming.config(), checkpoint)
    notices = []
    if uses_plugin:
        config["quantization_config"] = {"quant_method": _PLUGIN}
        notices.append("vLLM runs the weights on quantmesh's kernels")
    elif any(targets):
        config["quantization_config"] = quantization_config(targets)
        notices.append("vLLM gets the weights as compressed-tensors")
    if not keeps_experts and any(spec.name in schemes for spec in experts):
        notices.append(
            f"Warning: for vLLM the experts are expanded to {checkpoint.dtype}; the native engine keeps them small"
        )
    return contents, as_json(config), notices


def _name_parts(name: str, parts: Sequence[Matrix | Tensor]) -> dict[str, Matrix | Tensor]:
    if len(parts) == 1:
        return {name: parts[0]}
    return {f"{name}#{index}": part for index, part in enumerate(parts)}


def _is_projection(spec: TensorSpec) -> bool:
    return spec.kind == "linear" and spec.expert is None


def _lacks_packed_kernels(target: Target) -> bool:
    """On a processor without AVX-512, vLLM has no kernel for packed integers. A method that the user names stands."""
    return not target.vllm_quantization and target.device == "cpu" and "avx512" not in cpu.instruction_sets()


def _can_keep_tensors(checkpoint: Checkpoint, options: WeightOptions) -> bool:
    """Says whether vLLM can have the checkpoint's tensors as they are.

    This keeps schemes that quantize activations too, which have vLLM's fastest kernels.
    """
    if checkpoint.quantization.values.get("quant_method") != "compressed-tensors" or options.quant_kwargs:
        return False
    matrices = (tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2)
    return all(tensor.sample().permutation is None for tensor in matrices)


def _with_rope_magnitude(config: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Adds RoPE's magnitude to a config. vLLM's LongRoPE ignores `attention_factor`, and has keys of its own for it."""
    for key in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (config.get(key) or {}):
            magnitude = checkpoint.spec.ropes[0].magnitude
            config[key] = config[key] | {"short_mscale": magnitude, "long_mscale": magnitude}
    return config
