"""Keeps a load that an Admin call asked for inside `--model-root`."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from quantmesh_loader.sources import selection
from quantmesh_loader.sources.source import HUB_ID, small_files_in
from quantmesh_protos.errors import PermissionDeniedError
from quantmesh_protos.options import ModelOptions


def check_within(options: ModelOptions, root: str) -> None:
    if options.engine_kwargs:
        raise PermissionDeniedError("engine_kwargs: they can name any file, so a mesh with --model-root refuses them")
    names = options.model_dump(include={"model", "tokenizer", "chat_template"})
    names |= {"speculative_config": options.speculation.model, "calibration": options.calibration}
    for option, name in names.items():
        if isinstance(name, str) and (option, name) != ("calibration", "self"):
            check_path(option, name, root)


def check_path(option: str, name: str, root: str) -> None:
    """Refuses local files outside `root`, with links followed. The answer does not say whether such a file exists."""
    path, inside = Path(os.path.expanduser(name)), Path(os.path.realpath(root))
    if not os.path.lexists(path) and ("{" in name if option == "chat_template" else HUB_ID.fullmatch(name)):
        return
    for file in itertools.chain([path], _read_beside(path)):
        if "\0" in name or not Path(os.path.realpath(file)).is_relative_to(inside):
            raise PermissionDeniedError(f"{option}: {file} leads outside this mesh's --model-root, {root}")


def _read_beside(path: Path) -> Iterator[Path]:
    """The other files that may be opened for a path."""
    if os.path.isdir(path):
        yield from (file for file in path.iterdir() if not file.is_dir())
        yield from small_files_in(path, code=True)
    elif os.path.exists(path) and path.suffix == ".json":
        yield from small_files_in(path.parent, code=True)
    elif os.path.exists(path):
        yield from map(path.parent.joinpath, selection.parts_of(str(path), path.name, os.listdir(path.parent)))
