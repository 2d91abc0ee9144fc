"""Keeps a mesh in step with a folder of models, which may be Ollama's.

The folder is polled, since a network file system tells of no change. A model is deployed once its files have stayed the
same between two looks, and no process of this machine is writing one. A copy that has only paused fails to load, and
is tried again when it changes.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from quantmesh.mesh.model_folder import options_for
from quantmesh_loader.sources import local_models, ollama, selection
from quantmesh_loader.sources.source import small_files_in
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError, invalid
from quantmesh_protos.options import DeployOptions

if TYPE_CHECKING:
    from quantmesh.mesh.admin import MeshAdmin

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2
# Ollama's manifests lie this many folders deep, and other layouts are shallower.
_DEPTH = 5

# This has the inode, size and time of modification of each file, under its path.
_Stamps = dict[str, tuple[int, int, int]]


@dataclass(frozen=True)
class _Found:
    """A model as it was at one look. One that cannot be served has a problem in place of options."""

    options: DeployOptions | None
    stamps: _Stamps
    problem: str = ""


class WatchedFolder:
    def __init__(self, given: DeployOptions) -> None:
        self._given = given
        path = Path(given.model).expanduser().absolute()
        self._ollama_root = ollama.find_root(path)
        self._path = self._ollama_root or path
        # A file that is alone in its folder at the start has the folder's name, and does not sleep.
        self._only_file: Path | None = None
        self._applied: dict[str, _Found] = {}

    @classmethod
    def open(cls, given: DeployOptions) -> Self | None:
        """Gives None unless the options name a folder of models, each of which has the name of its files."""
        if not os.path.isdir(os.path.expanduser(given.model)):
            return None
        folder = cls(given)
        for name in ("served_model_name", "lora_modules"):
            if getattr(given, name) and folder._ollama_root:
                raise invalid(name, f"{given.model} is Ollama's folder, whose models keep their own names")
            if getattr(given, name):
                return None
        paths = [] if folder._ollama_root else list(local_models.find_models(folder._path).values())
        if not paths and not folder._ollama_root:
            return None
        if len(paths) == 1 and paths[0].is_file() and paths[0].parent == folder._path:
            folder._only_file = paths[0]
        folder._look_first()
        return folder

    @property
    def models(self) -> list[DeployOptions]:
        return [found.options for found in self._applied.values() if found.options]

    async def report_problems(self, mesh: "MeshAdmin") -> None:
        """Names the models of the first look that cannot be served."""
        for name, found in self._applied.items():
            if found.problem:
                await self._apply(mesh, name, found)

    async def watch(self, mesh: "MeshAdmin") -> None:
        listing: _Stamps = {}
        seen = dict(self._applied)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            listed_before = listing
            listing = await asyncio.to_thread(_stamps, _files_below(self._path, _DEPTH))
            if listing == listed_before and seen == self._applied:
                continue
            seen_before = seen
            try:
                seen = await asyncio.to_thread(self._look)
            except (OSError, QuantmeshError) as error:
                if listing != listed_before:
                    logger.warning("%s cannot be searched for models: %s", self._path, error)
                continue
            for name in sorted(seen.keys() | self._applied.keys()):
                found = seen.get(name)
                if found == self._applied.get(name) or found != seen_before.get(name):
                    continue
                is_being_written = await asyncio.to_thread(_are_being_written, found.stamps if found else {})
                if not is_being_written:
                    await self._apply(mesh, name, found)

    def _look_first(self) -> None:
        found = self._look()
        being_written = _files_being_written()
        for name, model in found.items():
            if being_written.isdisjoint(map(os.path.realpath, model.stamps)):
                self._applied[name] = model
            else:
                logger.warning("Note: %s is still being written, and is served once that has ended", name)
        if not self.models:
            reasons = [f"\n{name}: {model.problem or 'it is still being written'}" for name, model in found.items()]
            raise InvalidArgumentError(f"{self._given.model} has no model that can be served{''.join(reasons)}")

    def _look(self) -> dict[str, _Found]:
        if root := self._ollama_root:
            return {
                name: self._look_at_manifest(name, root, path) for name, path in ollama.find_manifests(root).items()
            }
        found = {}
        for name, path in local_models.find_models(self._path).items():
            if path == self._only_file:
                options = self._given.model_copy(update={"model": str(path), "served_model_name": self._given.name})
            else:
                options = options_for(self._given, name, path)
            found[options.name] = _Found(options, _stamps(_files_of(path)))
        return found

    def _look_at_manifest(self, name: str, root: Path, manifest: Path) -> _Found:
        # Other folders are served sooner without this import, which brings the gateway's.
        from quantmesh.mesh.ollama_models import options_of

        try:
            options = options_of(self._given, name, root, manifest)
        except (OSError, QuantmeshError) as error:
            return _Found(None, {}, str(error))
        return _Found(options, _stamps(map(Path, filter(None, [options.model, options.mmproj]))))

    async def _apply(self, mesh: "MeshAdmin", name: str, found: _Found | None) -> None:
        if found:
            self._applied[name] = found
        else:
            del self._applied[name]
        # The controller logs why a deploy fails, and `status` keeps the cause.
        with contextlib.suppress(QuantmeshError):
            if found and found.options:
                await mesh.deploy(found.options, is_watched=False)
            elif found:
                logger.warning("Warning: %s is left out: %s", name, found.problem)
                await mesh.undeploy(name, cause=found.problem)
            else:
                await mesh.undeploy(name)


def _files_of(model: Path) -> list[Path]:
    """Lists a checkpoint's files, or a GGUF file's parts and its companions."""
    if model.is_dir():
        return [
            *small_files_in(model, code=True),
            *(path for path in model.iterdir() if selection.may_hold_weights(path.name)),
        ]
    stem = selection.gguf_stem(model.name)
    parts = [path for path in model.parent.glob("*.gguf") if selection.gguf_stem(path.name) == stem]
    return [*parts, *filter(None, [local_models.projector_beside(model), local_models.prediction_head_beside(model)])]


def _files_below(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if not path.is_dir():
                yield path
            elif depth and not path.name.startswith("."):
                yield from _files_below(path, depth - 1)


def _stamps(files: Iterable[Path]) -> _Stamps:
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            stat = file.stat()
            stamps[str(file)] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return stamps


def _are_being_written(stamps: _Stamps) -> bool:
    return not _files_being_written().isdisjoint(map(os.path.realpath, stamps))


def _files_being_written() -> set[str]:
    """Lists what the visible processes have open for writing. A download may give a file its whole size at once."""
    processes = psutil.process_iter(["open_files"], ad_value=())
    return {file.path for process in processes for file in process.info["open_files"] if file.mode != "r"}
