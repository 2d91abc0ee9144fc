"""Finds the files that a model's name stands for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from quantmesh_loader.progress import Report
from quantmesh_loader.sources import local_models, selection
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError
from quantmesh_protos.options import SourceOptions

QUANTIZATION_FILES = ("quant_config.json", "quantize_config.json")
MODELOPT_FILE = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"  # of sentence-transformers
# The templates that a request can reach, with their names. A later file wins.
TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
_SMALL_FILES = (
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    *QUANTIZATION_FILES,
    MODELOPT_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "vocab.txt",
    MODULES_FILE,
    POOLING_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


@dataclass(frozen=True)
class Source:
    """A GGUF file, or a folder in the Hugging Face layout."""

    path: Path
    weights: tuple[Path, ...]
    headers_only: bool = False  # the weights' values are not to be read, and may not be there
    commit: str = ""  # of a Hub model
    name: str = ""  # as the user gave it
    trust_remote_code: bool = False

    @property
    def is_gguf(self) -> bool:
        return not self.path.is_dir()

    def side_files(self, code: bool) -> list[Path]:
        """The files beside the weights that a reader may open, with or without the checkpoint's Python code."""
        return [] if self.is_gguf else small_files_in(self.path, code)

    def identity(self) -> list[tuple[str, str, int, int, int, int]]:
        """Describes the files in a way that changes whenever any that a reader may open does."""
        return [
            (file.name, str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file in (*self.weights, *self.side_files(code=True))
            for stat in [file.stat()]
        ]


def small_files(names: list[str], code: bool) -> list[str]:
    return [name for name in names if name in _SMALL_FILES or (code and re.fullmatch(r"[^/.][^/]*\.py", name))]


def small_files_in(folder: Path, code: bool) -> list[Path]:
    nested = [name for name in (*TEMPLATE_FILES, POOLING_FILE) if os.path.lexists(folder / name)]
    return [folder / name for name in small_files(sorted({*os.listdir(folder), *nested}), code)]


def find_model(options: SourceOptions, report: Report, scratch: Path | None = None) -> Source:
    """Finds a model's files, and downloads them if need be.

    With a `scratch` folder, only the headers of a Hub model's weights are downloaded, into that.
    """
    name, revision, load_format = options.model, options.revision, options.load_format
    commit = ""
    path = local_path(name, revision)
    if path is not None and path.is_dir():
        path = local_models.find_one_model(name, path)
    if path is None:
        from quantmesh_loader.sources import hub  # slow to import, and a local model has no need of it

        repo, tag = hub_id(name)
        remote = hub.Repository(repo, revision, report)
        files = remote.choose(name, tag, load_format)
        commit = remote.commit
        others = [] if files[0].endswith(".gguf") else small_files(remote.files, options.trust_remote_code)
        folder = remote.download_headers(others, files, scratch) if scratch else remote.download([*others, *files])
    elif path.is_dir():
        folder = path
        files = selection.choose(name, local_models.without_companions(path), None, load_format, path.joinpath)
    elif load_format not in ("auto", "gguf"):
        raise InvalidArgumentError(f"load_format: {load_format} needs a folder, and {name} is a file")
    else:
        weights = tuple(path.parent / part for part in selection.parts_of(name, path.name, os.listdir(path.parent)))
        return Source(weights[0], weights, scratch is not None, commit, name, options.trust_remote_code)
    weights = tuple(folder / file for file in files if not file.endswith(".json"))
    path = weights[0] if files[0].endswith(".gguf") else folder
    return Source(path, weights, scratch is not None, commit, name, options.trust_remote_code)


def find_adapter(name: str, revision: str | None, report: Report) -> Source:
    """Finds the files of a PEFT adapter or a GGUF one, and downloads them if need be."""
    commit = ""
    if (folder := local_path(name, None)) is None:
        from quantmesh_loader.sources import hub

        repo, tag = hub_id(name)
        remote = hub.Repository(repo, revision, report)
        files = remote.choose_adapter(name, tag)
        commit = remote.commit
        beside = small_files(remote.files, code=False) if ADAPTER_CONFIG in files else []
        folder = remote.download(sorted({*files, *beside}))
    elif folder.is_dir():
        files = selection.choose_adapter(name, sorted(os.listdir(folder)), None)
    else:
        folder, files = folder.parent, [folder.name]
    weights = folder / files[0]
    return Source(folder if ADAPTER_CONFIG in files else weights, (weights,), commit=commit, name=name)


def find_text_files(name: str, report: Report, code: bool) -> Path:
    """Finds the files of a tokenizer.

    A local path as it is. From the Hub, a folder without the weights, or a GGUF file.
    """
    if path := local_path(name, None):
        return path
    from quantmesh_loader.sources import hub

    repo, tag = hub_id(name)
    remote = hub.Repository(repo, None, report)
    if tag or not any(name.startswith("tokenizer") for name in remote.files):
        first = remote.choose(name, tag, "gguf")[0]
        return remote.download_one(first)
    return remote.download(small_files(remote.files, code))


def local_path(name: str, revision: str | None) -> Path | None:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        return None
    if revision is not None:
        raise InvalidArgumentError(f"revision applies to Hub models, and {name} is local; leave it out")
    if not (path.is_file() or path.is_dir()):
        raise InvalidArgumentError(f"{name} is neither a file nor a folder")
    return path.absolute()


def check_name(name: str) -> None:
    """Refuses what is neither a path nor a Hub id."""
    if local_path(name, None) is None:
        hub_id(name)


def hub_id(name: str) -> tuple[str, str | None]:
    match = HUB_ID.fullmatch(name)
    if not match or match[1].endswith((".gguf", ".json", ".safetensors")):
        raise NotFoundError(f"{name}: no such file or folder; give a path, or a Hub id such as owner/model")
    return match[1], match[2]
