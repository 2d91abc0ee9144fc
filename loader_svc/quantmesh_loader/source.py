"""Finds the files that a model's name stands for."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantmesh_protos.errors import InvalidArgumentError, NotFoundError

# Told the stage, the bytes done and the bytes in all.
Report = Callable[[str, int, int], None]

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WEIGHT_FILES = ("model.safetensors.index.json", "*.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """A GGUF file, or a folder in the Hugging Face layout."""

    path: Path

    @property
    def is_gguf(self) -> bool:
        return not self.path.is_dir()

    def identity(self) -> list[tuple[str, str, int, int, int, int]]:
        """Changes whenever any file that a reader may open does."""
        patterns = (*TEXT_FILES, *_WEIGHT_FILES)
        files = [self.path] if self.is_gguf else sorted({f for p in patterns for f in self.path.glob(p)})
        return [
            (file.name, str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file in files
            for stat in [file.stat()]
        ]


def find_model(name: str, revision: str | None, report: Report) -> Source:
    path = locate(name, revision, (*TEXT_FILES, *_WEIGHT_FILES), report)
    if path.is_dir() and not (path / "config.json").exists():
        choices = sorted(file.name for file in path.glob("*.gguf"))
        way_out = f"name one of its files: {', '.join(choices)}" if choices else "give a model's folder or a .gguf file"
        raise InvalidArgumentError(f"{name} has no config.json; {way_out}")
    return Source(path)


def locate(name: str, revision: str | None, patterns: Sequence[str], report: Report) -> Path:
    """A local path as it is, or a Hub repository's folder with the files that match the patterns."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        if revision is not None:
            raise InvalidArgumentError(f"revision applies to Hub models, and {name} is local; leave it out")
        if not (path.is_file() or path.is_dir()):
            raise InvalidArgumentError(f"{name} is neither a file nor a folder")
        return path.absolute()
    if not _HUB_ID.fullmatch(name) or path.suffix in (".gguf", ".json", ".safetensors"):
        raise NotFoundError(f"{name}: no such file or folder; give a path, or a Hub id such as owner/model")
    from quantmesh_loader import hub  # slow to import, and a local model has no need of it

    return hub.download(name, revision, patterns, report)
