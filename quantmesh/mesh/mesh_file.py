"""The YAML file of `quantmesh serve --config`: mesh options, and under `models` a list of model options."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from quantmesh.mesh.guard_checks import mesh_options
from quantmesh.mesh.model_paths import with_whole_paths
from quantmesh.mesh.placeholders import expand
from quantmesh_protos.documents import read_document
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import SETTINGS_OPTIONS, DeployOptions, MeshOptions
from quantmesh_protos.validation import suggest

logger = logging.getLogger(__name__)

# Stored files may have this option of release 0.2. What it asked for now always holds.
_RETIRED_OPTION = "admin_key_on_loopback"
_MESH_PATHS = ("store", "prefix_cache_dir", "model_root", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class _Folder:
    """The folder of a mesh file, against which its relative paths are read."""

    path: Path
    # This is true under `quantmesh apply`, which must not depend on the working folder.
    is_applied: bool

    def locate(self, name: str) -> str:
        """Gives the absolute path of a file that exists. Anything else may be a Hub id, and comes back as it is."""
        given = os.path.expanduser(name)
        beside = os.path.join(self.path, given)
        if name and os.path.exists(beside):
            return os.path.abspath(beside)
        if not os.path.exists(given):
            return name
        # Release 0.2 read paths against the working folder. Such a file still starts a mesh, with a warning.
        problem = f"{name} is in the working folder, but a mesh file's paths start at the file's folder"
        problem += f"; write {os.path.relpath(given, self.path)}"
        if self.is_applied:
            raise InvalidArgumentError(problem)
        logger.warning("Warning: %s", problem)
        return os.path.abspath(given)

    def join(self, name: str) -> str:
        """Gives the absolute form of what can only be a path, whether or not it exists."""
        return os.path.abspath(self.path / os.path.expanduser(self.locate(name)))


class MeshFile(NamedTuple):
    models: list[DeployOptions]
    mesh: MeshOptions
    # These are the mesh options that the file itself sets, without the flags and variables that override them.
    written: MeshOptions


def open_mesh_file(path: Path, flags: Mapping[str, Any], is_applied: bool = False) -> MeshFile:
    """Reads a mesh file, and makes its paths absolute. `flags` are mesh options that override the file's.

    When the file `is_applied` to a running mesh, nothing in the result depends on the working folder.
    """
    document = read_document(path)
    is_piped = not path.is_file() or path == Path("/dev/stdin")
    folder = _Folder(Path.cwd() if is_piped else path.parent.resolve(), is_applied)
    with _naming_place(str(path)):
        values = _options(document)
        listed = values.pop("models", None)
        in_file = _read_mesh(values, folder)
        mesh = mesh_options(flags, in_file)
        written = MeshOptions(**in_file)
        if values.get(_RETIRED_OPTION) and not mesh.admin_key:
            raise InvalidArgumentError(f"{_RETIRED_OPTION}: it needs an admin_key")
        if not isinstance(listed, list) or not listed:
            raise InvalidArgumentError("models should be a list of at least one model")
    models: dict[str, DeployOptions] = {}
    for number, given in enumerate(listed, start=1):
        with _naming_place(f"{path}: model {number}"):
            model = _read_model(given, folder)
            for name in {name for other in models.values() for name in other.names}.intersection(model.names):
                raise InvalidArgumentError(f"the name {name!r} is taken; give it a served_model_name")
            models[model.name] = model
    return MeshFile(list(models.values()), mesh, written)


@contextlib.contextmanager
def _naming_place(place: str) -> Iterator[None]:
    """Puts the place in the file before the message of an error."""
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{place}: {error}") from None


def _read_mesh(given: Mapping[str, Any], folder: _Folder) -> dict[str, Any]:
    for key in given.keys() - {_RETIRED_OPTION, *MeshOptions.model_fields}:
        is_model_option = key in DeployOptions.model_fields
        way_out = "put it in a model" if is_model_option else suggest(key, ["models", *MeshOptions.model_fields])
        raise InvalidArgumentError(f"there is no mesh option {key!r}; {way_out}")
    values = {key: expand(key, value) for key, value in given.items() if key != _RETIRED_OPTION}
    for key in _MESH_PATHS:
        if isinstance(values.get(key), str) and values[key].strip():
            values[key] = folder.join(values[key])
    return values


def _read_model(given: Any, folder: _Folder) -> DeployOptions:
    """Reads an item of `models`, which is a model's options or only its name."""
    options = _options({"model": given} if isinstance(given, str) else given)
    values = {key: expand(key, value) for key, value in options.items()}
    for key in SETTINGS_OPTIONS:
        if isinstance(values.get(key), str):
            values[key] = folder.locate(values[key].strip())
    return with_whole_paths(DeployOptions(**values), folder.locate)


def _options(given: Any) -> dict[str, Any]:
    """Checks one section of options. Names may have hyphens, as flags do."""
    if not isinstance(given, dict):
        raise InvalidArgumentError(f"expected options with their values, not {given!r:.60}")
    options = {
        str(key).replace("-", "_").replace("vllm_quantization", "quantization"): value for key, value in given.items()
    }
    if len(options) < len(given):
        raise InvalidArgumentError("an option is given twice, in two spellings")
    return options
