"""Finds the models in a local folder, in the layouts of llama-server, LM Studio and `hf download`.

FOLDER/NAME.gguf                    is named NAME
FOLDER/NAME/                        a checkpoint, or one GGUF model with its parts and companions, is named NAME
FOLDER/PUBLISHER/REPO/              likewise, is named PUBLISHER/REPO
FOLDER/PUBLISHER/REPO/FILE.gguf     one of several models in its folder, is named PUBLISHER/REPO/FILE
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import companions, selection
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_protos.errors import InvalidArgumentError

# The levels are a publisher, a repository, and the folder in which a repository keeps the parts of a split file.
_DEPTH = 3


def find_models(folder: Path) -> dict[str, Path]:
    """Gives each model's file or folder by its name. There are none if the folder is itself a checkpoint."""
    files = os.listdir(folder)
    if _has_weights(files):
        return {}
    found = {name: folder / file for name, file in _gguf_models(folder, files).items()}
    # A checkpoint that lacks its weights must not be replaced by another, such as an earlier step of its training.
    only_gguf = _is_checkpoint(folder, files)
    for name, path in _search(folder, folder, _DEPTH):
        if only_gguf and path.is_dir():
            continue
        if found.setdefault(name, path) != path:
            raise InvalidArgumentError(f"{path} and {found[name]} would have the same name; rename one")
    return dict(sorted(found.items()))


def find_one_model(name: str, folder: Path) -> Path:
    """Gives the path that a folder stands for, when a command needs one model."""
    found = models_below(folder)
    if len(found) > 1:
        choices = ", ".join(str(path.relative_to(folder)) for path in found.values())
        raise InvalidArgumentError(f"{name} is a folder of models; name one of them: {choices:.1000}")
    return next(iter(found.values()), folder)


def models_below(folder: Path) -> dict[str, Path]:
    """Gives the models in the subfolders, unless the folder has a model or an adapter itself."""
    files = os.listdir(folder)
    if "adapter_config.json" in files or _gguf_models(folder, files):
        return {}
    return find_models(folder)


def is_plain_checkpoint(folder: Path) -> bool:
    """Says whether the folder is a checkpoint whose files can be chosen without reading any GGUF header."""
    files = os.listdir(folder)
    return _has_weights(files) and not any(file.endswith(".gguf") for file in files)


def without_companions(folder: Path) -> list[str]:
    """Lists a folder. Where the names leave a choice of GGUF files, their headers narrow it."""
    files = sorted(os.listdir(folder))
    by_name = selection.gguf_models(files)
    by_header = _gguf_models(folder, files) if len(by_name) > 1 else {}
    if not by_header:
        return files
    return [file for file in files if not file.endswith(".gguf") or selection.gguf_stem(file) in by_header]


def prediction_head_beside(model: Path) -> Path | None:
    """Finds the file that holds a GGUF model's prediction head, in the model's folder or in `MTP/` below that."""
    files = os.listdir(model.parent)
    for folder in [name for name in files if name.lower() == "mtp"]:
        with contextlib.suppress(OSError):
            files += [f"{folder}/{file}" for file in os.listdir(model.parent / folder)]
    file = companions.prediction_head_of(model.name, files)
    return model.parent / file if file and os.path.isfile(model.parent / file) else None


def projector_beside(model: Path) -> Path | None:
    """Finds the mmproj file of a GGUF model, in the model's folder."""
    file = companions.projector_of(model.name, os.listdir(model.parent))
    return model.parent / file if file and os.path.isfile(model.parent / file) else None


def _search(root: Path, parent: Path, depth: int) -> Iterator[tuple[str, Path]]:
    """Yields the name and path of each model in the subfolders of `parent`, down to that depth."""
    for folder in sorted(parent.iterdir()):
        if companions.is_hidden(folder.name):
            continue
        try:
            files = os.listdir(folder)
        except OSError:  # It is a file, or a folder such as lost+found.
            continue
        name = folder.relative_to(root).as_posix()
        if _has_weights(files):
            gguf_models = {}
            models_deeper = []
        else:
            gguf_models = _gguf_models(folder, files)
            models_deeper = list(_search(root, folder, depth - 1)) if depth > 1 else []
        for stem, file in gguf_models.items():
            yield (name if len(gguf_models) == 1 else f"{name}/{stem}"), folder / file
        yield from models_deeper
        # A checkpoint that lacks its weights counts too, so that its load can say what is missing.
        if not (gguf_models or models_deeper) and _is_checkpoint(folder, files):
            yield name, folder


def _has_weights(files: list[str]) -> bool:
    """Repositories of GGUF files often have a config.json too, so that alone does not make a checkpoint."""
    return "config.json" in files and any(selection.may_hold_weights(file) for file in files)


def _is_checkpoint(folder: Path, files: list[str]) -> bool:
    if "config.json" not in files or "adapter_config.json" in files:
        return False
    with contextlib.suppress(OSError, InvalidArgumentError):
        config = Settings.from_json(folder / "config.json")
        return (_has_weights(files) or "model_type" in config) and not companions.is_draft_head(config)
    return _has_weights(files)


def _gguf_models(folder: Path, files: list[str]) -> dict[str, str]:
    by_name = selection.gguf_models([file for file in files if os.path.isfile(folder / file)])
    return {name: file for name, file in by_name.items() if not _is_companion(folder / file)}


def _is_companion(path: Path) -> bool:
    """A file that cannot be read counts as a model, so that its load can say what is wrong with it."""
    with contextlib.suppress(OSError, InvalidArgumentError):
        return companions.kind_by_header(read_header(path, skip_vocabulary=True)) is not None
    return False
