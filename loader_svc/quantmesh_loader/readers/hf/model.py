"""Reads a folder with a config.json and weight files as a `Checkpoint`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantmesh_loader.checkpoint import Checkpoint, StoredArray, Tensor, infer_dtype
from quantmesh_loader.readers.binding import biased_roles, bind, modules_of, separate_pairs
from quantmesh_loader.readers.hf import methods, pooling
from quantmesh_loader.readers.hf.config import quantization_files, read_config
from quantmesh_loader.readers.hf.files import list_arrays
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.readers.hf.tower import AUDIO, VISION, FolderTensors
from quantmesh_loader.readers.prediction_head import add_prediction_head, stores_prediction_head
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.family import Family
from quantmesh_loader.spec.names import Names
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_loader.spec.tensors import tensor_specs

# RoPE's frequencies follow from the config. The KV cache and attention are not quantized, so their scales are not used.
_NOT_WEIGHTS = re.compile(r".*(rotary_emb\.inv_freq|(self_attn|mixer)\.(\w+\.)?([qkv]|kv)_(scale|zero_point))")
# Stacked experts are no modules, so the names of their parts are joined on with an underscore.
_STACK_PART = re.compile(r"(?:(?<=\.experts\.gate_up_proj)|(?<=\.experts\.down_proj))_(?=[a-z_]+$)")
TEXT_PREFIXES = ("language_model.model.", "model.language_model.", "model.text_model.")


@dataclass(frozen=True)
class Folder:
    """A folder's configs and the headers of its arrays. `pools` is true for embedding models and cross-encoders."""

    origin: str
    family: Family
    config: Settings
    quantization_files: list[Settings]
    arrays: Mapping[str, StoredArray]
    pools: bool


def open_folder(source: Source, assistant: Family | None = None) -> Folder:
    """Opens a model's folder, or that of an `assistant`, whose family is no model's."""
    _refuse_other_files(source)
    if assistant:
        family = assistant
        config = family.adapt_config(Settings.from_json(source.path / "config.json"))
    else:
        family, config = read_config(source.path, source.trust_remote_code)
    stored = list_arrays(source.weights).items()
    arrays = {_STACK_PART.sub(".", name): array for name, array in stored if not _NOT_WEIGHTS.fullmatch(name)}
    if "lm_head.weight" in arrays and arrays["lm_head.weight"] == arrays.get("model.embed_tokens.weight"):
        # A pickle stores a tied tensor under both its names.
        del arrays["lm_head.weight"]
        config = config.updated({"tie_word_embeddings": True})
    pools = not assistant and pooling.pools(source.path, family, arrays)
    if pools:
        arrays = {pooling.usual_name(family, name): array for name, array in arrays.items()}
    if source.headers_only:
        arrays = {name: array.blank() for name, array in arrays.items()}
    arrays = family.adapt_arrays(config.over(family.defaults), arrays)
    return Folder(str(source.path), family, config, quantization_files(source.path), arrays, pools)


def _refuse_other_files(source: Source) -> None:
    """Refuses a config.json that sends transformers to other files than the usual ones."""
    config = Settings.from_json(source.path / "config.json")
    if config.values.get("configuration_files"):
        raise config.error("configuration_files is not supported; save the config that is meant as config.json")
    usual_file = source.weights[0].name if len(source.weights) == 1 else "model.safetensors.index.json"
    named = config.get("transformers_weights", str, usual_file)
    if named != usual_file:
        raise config.error(
            f"transformers_weights names {named!r:.80}, which is not supported; "
            "save those weights under the usual names, and remove the key"
        )


def read_checkpoint(
    folder: Folder, method: str | None, overrides: Mapping[str, Any], prediction_head: bool = False
) -> Checkpoint:
    """Binds a folder's arrays to its model. `method` is the one that the weights are stored in."""
    family = folder.family
    config = folder.config
    spec = family.make_spec(config)
    unused = family.used(config, folder.arrays)
    names = family.names
    modules = modules_of(unused)
    text_prefix = next((prefix for prefix in TEXT_PREFIXES if f"{prefix}embed_tokens" in modules), None)
    if text_prefix:
        names = _names_in_wrapper(names, text_prefix)
        unused = {name: array for name, array in unused.items() if not VISION.match(name) and not AUDIO.match(name)}
    # A stored head is used, even if the config says that it is tied.
    spec.tied_embedding &= modules_of(unused).isdisjoint(names["head"])
    if folder.pools:
        pooling.read_pooling(Path(folder.origin), config, spec)
    has_head = stores_prediction_head(spec, names, folder.arrays)
    if prediction_head:
        unused |= add_prediction_head(spec, names, folder.arrays)

    flags = config.over(family.defaults).values
    biased = [*family.biased, *(role for key, roles in family.bias_flags.items() if flags.get(key) for role in roles)]
    if method in ("gptq", "awq", "auto-round"):
        # The writers of these formats may give every projection a bias.
        biased += biased_roles(spec, names, unused)
    recipe, read = methods.open_reader(method, folder.quantization_files, overrides) if method else (None, None)

    def take(name: str, part: str, shape: Shape, is_matrix: bool) -> Tensor:
        module = Module(folder.origin, name, unused, family.transposed_experts)
        return read(module, shape) if read and is_matrix else module.dense(part, shape)

    tensors = bind(folder.origin, spec, replace(family, names=names), family.names, biased, unused, take)
    if family.interleaved_rope(config):
        separate_pairs(spec, tensors)
    if family.norm_offset:
        norms = (wanted.name for wanted in tensor_specs(spec) if wanted.kind == "norm")
        tensors |= {name: tensors[name].plus(family.norm_offset) for name in norms}
    dtype = _default_dtype(config, tensors, is_quantized=bool(method))
    tower = FolderTensors.among(folder.origin, folder.arrays, read)
    checkpoint = Checkpoint(
        family, config, spec, dtype, tensors, Settings("", {}), stores_prediction_head=has_head, tower=tower
    )
    if recipe is None:
        return checkpoint
    recipe.check_patterns(checkpoint.example_module)
    return replace(checkpoint, quantization=recipe.settings, notices=tuple(recipe.notices))


def _names_in_wrapper(names: Names, prefix: str) -> Names:
    """Gives the names in a multimodal checkpoint, whose text model lies under `prefix` in place of "model."."""
    moved = {role: tuple(re.sub(r"^model\.", prefix, name) for name in modules) for role, modules in names.items()}
    return moved | {"head": ("lm_head", "language_model.lm_head")}


def _default_dtype(config: Settings, tensors: Mapping[str, Tensor], is_quantized: bool) -> str:
    # `quantmesh export` writes this key.
    if config.values.get("quantmesh_dtype") == "float32":
        return "float32"
    declared = config.values.get("dtype") or config.values.get("torch_dtype")
    return "bfloat16" if is_quantized and declared == "bfloat16" else infer_dtype(tensors)
