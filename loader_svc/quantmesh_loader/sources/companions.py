"""Tells a model from the files that are published beside it, and that cannot answer on their own."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import Header

ADAPTER = "an adapter"
_PROJECTOR = "a multimodal projector"
_MATRIX = "an importance matrix"
_PREDICTION_HEAD = "a prediction head"
_DRAFT_HEAD = "a draft head"

_WEIGHT_TYPE = re.compile(r"[it]?q\d|b?fp?(16|32)|mxfp4|nvfp4")
_DRAFT_WORDS = frozenset(("eagle3", "dflash", "dspark"))
# This is searched for in `general.architecture`, in `model_type` and in a class's name.
_DRAFT_ARCHITECTURE = re.compile(r"eagle\d|^eagle$|dflash|dspark|draftmodel|speculator|[_-]assistant$", re.IGNORECASE)
_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant")
# These words of a file's name say nothing about which model it belongs to.
_LABELS = frozenset(("mtp", "ud"))
_PROJECTOR_LABELS = frozenset(("mmproj", "model"))
_PROJECTOR_TYPES = ("q8", "f16", "bf16", "f32")
_GGUF_TYPES = {"adapter": ADAPTER, "mmproj": _PROJECTOR, "clip-vision": _PROJECTOR, "imatrix": _MATRIX}


def is_hidden(file: str) -> bool:
    """Says whether a file is hidden. That covers the `._NAME` in which macOS keeps the attributes of each file."""
    return any(part.startswith(".") for part in PurePosixPath(file).parts)


def kind_by_name(file: str) -> str | None:
    """Says what a GGUF file is, if its name shows that it is no model. On the Hub, there is nothing else to go by.

    A model's name may also have "imatrix" beside its type, or "MTP" after its start, to say how it was made.
    """
    path = PurePosixPath(file.lower())
    words = _words(file)
    if any(word.startswith("mmproj") for word in words):
        return _PROJECTOR
    if words[0] == "imatrix" or ("imatrix" in words and not any(map(_WEIGHT_TYPE.match, words))):
        return _MATRIX
    if words[0] == "mtp" or path.parent.name == "mtp":
        return _PREDICTION_HEAD
    return _DRAFT_HEAD if _DRAFT_WORDS.intersection(words) else None


def kind_by_header(header: Header) -> str | None:
    """Says what a GGUF file is, if its header shows that it is no model."""
    values = header.metadata.values
    architecture = str(values.get("general.architecture"))
    if "adapter.type" in values:
        return ADAPTER
    if kind := _GGUF_TYPES.get(str(values.get("general.type"))):
        return kind
    if architecture == "clip":
        return _PROJECTOR
    if _DRAFT_ARCHITECTURE.search(architecture):
        return _DRAFT_HEAD
    if header.metadata.count("split.count", 0, least=0) > 1:
        # The checks below need all of the tensors, and some may be in other parts.
        return None
    names = [tensor.name for tensor in header.tensors]
    if any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names):
        return _PREDICTION_HEAD
    return "a vocabulary" if not names and "tokenizer.ggml.tokens" in values else None


def is_assistant(architecture: object) -> bool:
    """Says whether a `model_type` or a `general.architecture` is that of Gemma 4's assistant."""
    return architecture in _ASSISTANTS


def holds_prediction_head(header: Header) -> bool:
    """Says whether a GGUF file is nothing but a prediction head or an assistant."""
    return (
        is_assistant(header.metadata.values.get("general.architecture")) or kind_by_header(header) == _PREDICTION_HEAD
    )


def prediction_head_of(model_file: str, files: Iterable[str]) -> str | None:
    """Picks the file that holds a GGUF model's prediction head, by its name: `mtp-NAME-TYPE.gguf`, or one in `MTP/`.

    A head of the model's own type is preferred, and then one in Q8_0.
    """
    name, weight_type = _name_and_type(model_file)
    types = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not is_hidden(file) and kind_by_name(file) == _PREDICTION_HEAD:
            head_name, head_type = _name_and_type(file)
            if head_name == name and file != model_file:
                types[file] = head_type
    return min(types, key=lambda file: (types[file] != weight_type, types[file] != ["q8", "0"]), default=None)


def projector_of(model_file: str, files: Sequence[str]) -> str | None:
    """Picks the mmproj file with which a GGUF model sees, by its name.

    It has the model's name, or no name at all if all the models beside it are the same one. Another model's projector
    may well fit, and would give wrong answers. Q8_0 is the fastest type, and is preferred.
    """
    name, _ = _name_and_type(model_file)
    listed = [file for file in sorted(files) if file.endswith(".gguf") and not is_hidden(file)]
    is_only_model = all(_name_and_type(file)[0] == name for file in listed if not kind_by_name(file))
    ranks = {}
    for file in listed:
        if kind_by_name(file) == _PROJECTOR:
            words, weight_type = _name_and_type(file)
            for_model = [word for word in words if word not in _PROJECTOR_LABELS]
            is_named = for_model == [word for word in name if word not in _PROJECTOR_LABELS]
            if is_named or (is_only_model and not for_model):
                ranks[file] = (not is_named, [weight_type[:1] != [kind] for kind in _PROJECTOR_TYPES])
    return min(ranks, key=lambda file: ranks[file], default=None)


def _words(file: str) -> list[str]:
    return re.split(r"[-_. ]", PurePosixPath(file.lower()).stem)


def _name_and_type(file: str) -> tuple[list[str], list[str]]:
    """Divides the words of a file's name where the type of its weights begins. A part's number is left out."""
    words = [word for word in _words(re.sub(r"-\d{5}-of-\d{5}", "", file)) if word not in _LABELS]
    end = next((index for index, word in enumerate(words) if _WEIGHT_TYPE.match(word)), len(words))
    return words[:end], words[end:]


def is_draft_head(config: Settings) -> bool:
    """Says whether a folder's config.json is that of a head which needs another model's hidden states."""
    names = (config.values.get("model_type"), config.values.get("architectures"))
    return any(_DRAFT_ARCHITECTURE.search(str(name)) for name in names)
