"""Keeps a load that an Admin call asked for inside `--model-root`."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from quantmesh_loader.sources import local_models, selection
from quantmesh_loader.sources.source import HUB_ID, small_files_in
from quantmesh_protos.errors import PermissionDeniedError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime.keys import NO_FILES


def check_within(options: ModelOptions, root: str) -> None:
    """Refuses options that could make the loader read a local file outside `root`."""
    if options.engine_kwargs:
        raise PermissionDeniedError(
            "engine_kwargs: they can name any file, so only the mesh's owner may give them, and with "
            "--model-root only in the models that the mesh starts with"
        )
    sources_of_code = (options.model, options.tokenizer or "", options.speculation.model or "")
    if options.trust_remote_code and any(map(_is_hub_id, sources_of_code)):
        raise PermissionDeniedError(
            "trust_remote_code: a Hub repository's code can read any file, so this caller may run only code that "
            "lies in the mesh's --model-root"
        )
    if options.revision and (options.revision.startswith("/") or ".." in options.revision):
        raise PermissionDeniedError("revision: give a branch, a tag or a commit, and not a path")
    names = options.model_dump(include={"model", "tokenizer", "chat_template", "mmproj"})
    names |= {"speculative_config": options.speculation.model, "calibration": options.calibration}
    for option, name in names.items():
        if isinstance(name, str) and (option, name) != ("calibration", "self"):
            check_path(option, name, root)


def check_path(option: str, name: str, root: str) -> None:
    """Refuses local files outside `root`, with links followed. The answer does not say whether such a file exists."""
    path = Path(os.path.expanduser(name))
    real_root = Path(os.path.realpath(root))
    if option == "chat_template":
        is_template_text = "{" in name and not os.path.lexists(path)
        if is_template_text:
            return
    elif _is_hub_id(name):
        return
    if root == NO_FILES:
        raise PermissionDeniedError(
            f"{option}: only the mesh's owner may load local files, unless the mesh is started with a --model-root "
            "that holds them"
        )
    for file in itertools.chain([path], _files_read_with(path)):
        if "\0" in name or not Path(os.path.realpath(file)).is_relative_to(real_root):
            raise PermissionDeniedError(f"{option}: {file} leads outside this mesh's --model-root, {root}")


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not os.path.lexists(name)


def _files_read_with(path: Path) -> Iterator[Path]:
    """Yields the other files that may be opened for a path."""
    if os.path.isdir(path):
        yield from (file for file in path.iterdir() if not file.is_dir())
        yield from small_files_in(path, code=True)
        for file in path.glob("*.gguf"):
            yield from _companions_of(file)
        for inner in local_models.models_below(path).values():
            # The outermost folder comes first, so that a refusal names a link and nothing that lies behind it.
            yield from (path / folder for folder in reversed(inner.relative_to(path).parents))
            yield inner
            yield from _files_read_with(inner)
    elif os.path.exists(path) and path.suffix == ".json":
        yield from small_files_in(path.parent, code=True)
    elif os.path.exists(path):
        yield from map(path.parent.joinpath, selection.parts_of(str(path), path.name, os.listdir(path.parent)))
        yield from _companions_of(path)


def _companions_of(model: Path) -> Iterator[Path]:
    if head := local_models.prediction_head_beside(model):
        yield from (head.parent, head)
    if projector := local_models.projector_beside(model):
        yield projector
