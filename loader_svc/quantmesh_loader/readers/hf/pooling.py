"""What a folder's sentence-transformers files say: how vectors are pooled, and what is done to texts and scores."""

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
    """A decoder pools if sentence-transformers has saved it, which leaves out its head and the "model." in names."""
    return family.is_encoder or ((folder / MODULES_FILE).exists() and "embed_tokens.weight" in arrays)


def usual_name(family: Family, name: str) -> str:
    """Gives the name under which a pooling model's family knows a tensor."""
    if not family.is_encoder:
        return f"model.{name}"
    module, _, part = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
    return f"{module}.{_OLDER_NORM_PARTS.get(part, part)}"


def read_pooling(folder: Path, config: Settings, spec: ModelSpec) -> None:
    """Completes a spec. Without those files, an encoder pools as sentence-transformers then does: by the mean."""
    own = Settings.from_json(folder / "sentence_bert_config.json")
    whole = Settings.from_json(folder / "config_sentence_transformers.json")
    for key in ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs", "config_args"):
        if own.values.get(key):
            raise own.error(f"{key} is not supported")
    longest = Settings.from_json(folder / "tokenizer_config.json").values.get("model_max_length")
    usual = longest if type(longest) is int and 0 < longest < spec.max_positions else spec.max_positions
    spec.max_positions = min(spec.max_positions, own.count("max_seq_length", usual))
    spec.tied_embedding, pooling, modules = True, spec.pooling, _modules(folder)
    pooling.lowercase = own.get("do_lower_case", bool, False)
    if name := whole.get("default_prompt_name", str, ""):
        pooling.prompt = whole.section("prompts").get(name, str)
    if pooling.scores:
        _refuse_others(folder, modules, ["Transformer"])
        pooling.sigmoid = _has_sigmoid(whole, config)
        return
    pooling.dimensions = whole.count("truncate_dim", spec.hidden_size, most=spec.hidden_size)
    if modules:
        pooling.normalize = modules[-1] == "Normalize"
        _refuse_others(folder, modules[: len(modules) - pooling.normalize], ["Transformer", "Pooling"])
        pooling.kind = _kind(Settings.from_json(folder / POOLING_FILE), bool(pooling.prompt))


def _modules(folder: Path) -> list[str]:
    """Lists the names of the classes that a text passes through."""
    listed = read_document(folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise InvalidArgumentError(f"{folder / MODULES_FILE} should hold a list of modules")
    return [str(each.get("type")).rpartition(".")[2] for each in listed]


def _refuse_others(folder: Path, modules: list[str], supported: list[str]) -> None:
    if modules and modules != supported:
        raise InvalidArgumentError(
            f"{folder / MODULES_FILE}: the modules {', '.join(modules):.200} are not supported; "
            f"{' and '.join(supported)} are"
        )


def _kind(config: Settings, has_prompt: bool) -> "ModelSpec.Pooling.Kind.ValueType":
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


def _has_sigmoid(whole: Settings, config: Settings) -> bool:
    older = config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    name = whole.get("activation_fn", str, config.section("sentence_transformers").get("activation_fn", str, older))
    if (kind := name.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise config.error(f"the activation of scores, {name:.80}, is not supported; Sigmoid and Identity are")
    return kind == "Sigmoid"
