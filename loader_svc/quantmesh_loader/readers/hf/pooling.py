"""Reads a folder's sentence-transformers files, which say how vectors are pooled and texts and scores are treated."""

import re
from collections.abc import Mapping
from pathlib import Path

from quantmesh_loader.checkpoint import StoredArray
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import MODULES_FILE, POOLING_FILE
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family
from quantmesh_protos.documents import read_document
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

_Pooling = ModelSpec.Pooling
_KINDS = {
    **dict.fromkeys(["mean", "mean_tokens"], _Pooling.MEAN),
    **dict.fromkeys(["cls", "cls_token"], _Pooling.FIRST),
    "lasttoken": _Pooling.LAST,
}
_OLDER_NORM_PARTS = {"gamma": "weight", "beta": "bias"}


def pools(folder: Path, family: Family, arrays: Mapping[str, StoredArray]) -> bool:
    """Tells whether a model pools. A decoder does if sentence-transformers saved it, without "model." in its names."""
    return family.is_encoder or ((folder / MODULES_FILE).exists() and "embed_tokens.weight" in arrays)


def usual_name(family: Family, name: str) -> str:
    """Gives the name under which a pooling model's family knows a tensor."""
    if not family.is_encoder:
        return f"model.{name}"
    module, _, part = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
    return f"{module}.{_OLDER_NORM_PARTS.get(part, part)}"


def read_pooling(folder: Path, config: Settings, spec: ModelSpec) -> None:
    """Adds the pooling to `spec`. Without those files, an encoder pools by the mean, as in sentence-transformers."""
    transformer_config = Settings.from_json(folder / "sentence_bert_config.json")
    pipeline_config = Settings.from_json(folder / "config_sentence_transformers.json")
    for key in ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs", "config_args"):
        if transformer_config.values.get(key):
            raise transformer_config.error(f"{key} is not supported")
    tokenizer_limit = Settings.from_json(folder / "tokenizer_config.json").values.get("model_max_length")
    is_shorter = type(tokenizer_limit) is int and 0 < tokenizer_limit < spec.max_positions
    default_length = tokenizer_limit if is_shorter else spec.max_positions
    spec.max_positions = min(spec.max_positions, transformer_config.count("max_seq_length", default_length))
    # A model that pools has no output head.
    spec.tied_embedding = True

    modules = _modules(folder)
    pooling = spec.pooling
    pooling.lowercase = transformer_config.get("do_lower_case", bool, False)
    if name := pipeline_config.get("default_prompt_name", str, ""):
        pooling.prompt = pipeline_config.section("prompts").get(name, str)
    if pooling.scores:
        _refuse_others(folder, modules, ["Transformer"])
        pooling.sigmoid = _has_sigmoid(pipeline_config, config)
        return
    pooling.dimensions = pipeline_config.count("truncate_dim", spec.hidden_size, most=spec.hidden_size)
    if modules:
        pooling.normalize = modules[-1] == "Normalize"
        _refuse_others(folder, modules[: len(modules) - pooling.normalize], ["Transformer", "Pooling"])
        pooling.kind = _pooling_kind(Settings.from_json(folder / POOLING_FILE), bool(pooling.prompt))


def _modules(folder: Path) -> list[str]:
    """Lists the names of the classes that a text passes through."""
    listed = read_document(folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else []
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise InvalidArgumentError(f"{folder / MODULES_FILE} should hold a list of modules")
    return [str(module.get("type")).rpartition(".")[2] for module in listed]


def _refuse_others(folder: Path, modules: list[str], supported: list[str]) -> None:
    if modules and modules != supported:
        raise InvalidArgumentError(
            f"{folder / MODULES_FILE}: the modules {', '.join(modules):.200} are not supported; "
            f"{' and '.join(supported)} are"
        )


def _pooling_kind(config: Settings, has_prompt: bool) -> "ModelSpec.Pooling.Kind.ValueType":
    flagged = [
        key.removeprefix("pooling_mode_") for key, value in config.values.items() if value is True and "_mode_" in key
    ]
    named = config.values.get("pooling_mode") or flagged
    modes = list(map(str, named if isinstance(named, list) else [named]))
    if len(modes) != 1 or modes[0] not in _KINDS:
        raise config.error(f"it should ask for one of mean, cls and lasttoken pooling, and asks for {modes!r:.80}")
    if has_prompt:
        read.require(config, "include_prompt", True)
    return _KINDS[modes[0]]


def _has_sigmoid(pipeline_config: Settings, config: Settings) -> bool:
    older = config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    name = pipeline_config.get(
        "activation_fn", str, config.section("sentence_transformers").get("activation_fn", str, older)
    )
    kind = name.rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise config.error(f"the activation of scores, {name:.80}, is not supported; Sigmoid and Identity are")
    return kind == "Sigmoid"
