"""Finds the files that a model's name stands for."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantmesh_loader.progress import Report
from quantmesh_loader.sources import companions, local_models, selection
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError
from quantmesh_protos.options import ImageOptions, SourceOptions

if TYPE_CHECKING:
    from quantmesh_loader.sources.hub import Repository

QUANTIZATION_FILES = ("quant_config.json", "quantize_config.json")
MODELOPT_FILE = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"

# These say how images are prepared. The first is the image processor's, and the second may nest that.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# sentence-transformers writes these two.
MODULES_FILE = "modules.json"
POOLING_FILE = "1_Pooling/config.json"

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
    *PROCESSOR_FILES,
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
    # If this is set, the weights' values must not be read, and may not be there.
    headers_only: bool = False
    # Only a model from the Hub has a commit.
    commit: str = ""
    # This is the model's name as the user gave it.
    name: str = ""
    trust_remote_code: bool = False
    # This companion of a GGUF file holds its prediction head. It is no part of the model's identity or version.
    head_file: Path | None = None
    # This mmproj file holds a GGUF model's vision tower.
    projector: Path | None = None

    @property
    def is_gguf(self) -> bool:
        return not self.path.is_dir()

    @property
    def has_processor(self) -> bool:
        """Whether it is a folder that may hold a vision tower which can be used."""
        return any(file.name in PROCESSOR_FILES for file in self.side_files(code=False))

    def side_files(self, code: bool) -> list[Path]:
        """Lists the files beside the weights that a reader may open, with or without the checkpoint's Python code."""
        return [] if self.is_gguf else small_files_in(self.path, code)

    def identity(self) -> list[tuple[str, str, int, int, int, int]]:
        """Describes the files in a way that changes whenever any that a reader may open does."""
        described = []
        for file in (*self.weights, *self.side_files(code=True), *filter(None, [self.projector])):
            stat = file.stat()
            resolved = str(file.resolve())
            described.append((file.name, resolved, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return described


def small_files(names: list[str], code: bool) -> list[str]:
    """Picks the configs, the tokenizer's files and the templates, and with `code` the Python files too."""
    return [name for name in names if name in _SMALL_FILES or (code and re.fullmatch(r"[^/.][^/]*\.py", name))]


def small_files_in(folder: Path, code: bool) -> list[Path]:
    nested = [name for name in (*TEMPLATE_FILES, POOLING_FILE) if os.path.lexists(folder / name)]
    names = sorted({*os.listdir(folder), *nested})
    return [folder / name for name in small_files(names, code)]


def find_model(
    options: SourceOptions,
    report: Report,
    scratch: Path | None = None,
    with_head: bool = False,
    images: ImageOptions | None = None,
) -> Source:
    """Finds a model's files, and downloads them if need be.

    `with_head` also looks for a `head_file`, and `images` for a `projector`.
    With a `scratch` folder, only the headers of a Hub model's weights are downloaded, into that.
    """
    name = options.model
    path = local_path(name, options.revision)
    if path is not None and path.is_dir():
        path = local_models.find_one_model(name, path)
    if path is None:
        return _download_model(options, report, scratch, with_head, images)

    if path.is_dir():
        files = selection.choose(name, local_models.without_companions(path), None, options.load_format, path.joinpath)
        source = _make_source(options, path, files, scratch)
    elif options.load_format in ("auto", "gguf"):
        parts = selection.parts_of(name, path.name, os.listdir(path.parent))
        weights = tuple(path.parent / part for part in parts)
        source = Source(weights[0], weights, scratch is not None, "", name, options.trust_remote_code)
    else:
        raise InvalidArgumentError(f"load_format: {options.load_format} needs a folder, and {name} is a file")
    if with_head and source.is_gguf:
        source = replace(source, head_file=local_models.prediction_head_beside(source.path))
    if images and images.mmproj:
        return _with_named_projector(source, images.mmproj)
    if images and images.max_images and source.is_gguf:
        return replace(source, projector=local_models.projector_beside(source.path))
    return source


def _download_model(
    options: SourceOptions, report: Report, scratch: Path | None, with_head: bool, images: ImageOptions | None
) -> Source:
    repository, tag = open_repository(options.model, options.revision, report)
    files = repository.choose(options.model, tag, options.load_format)
    is_gguf = files[0].endswith(".gguf")
    side_files = [] if is_gguf else small_files(repository.files, options.trust_remote_code)
    head = companions.prediction_head_of(files[0], repository.files) if with_head and is_gguf else None
    projector = None
    if images and images.max_images and is_gguf and not local_path(images.mmproj or "", None):
        projector = images.mmproj or companions.projector_of(files[0], repository.files)
        if projector and projector not in repository.files:
            raise NotFoundError(f"mmproj: {projector} is neither a local file nor one of {options.model}")
    weights = [*files, *filter(None, [head, projector])]
    if scratch:
        folder = repository.download_headers(side_files, weights, scratch)
    else:
        folder = repository.download([*side_files, *weights])
    source = _make_source(options, folder, files, scratch)
    source = replace(source, commit=repository.commit, head_file=folder / head if head else None)
    if projector:
        return replace(source, projector=folder / projector)
    return _with_named_projector(source, images.mmproj) if images and images.mmproj else source


def _with_named_projector(source: Source, name: str) -> Source:
    if not source.is_gguf:
        raise InvalidArgumentError(f"mmproj: only a GGUF model takes one, and {source.name} is a folder; leave it out")
    path = local_path(name, None)
    if path is None or not path.is_file():
        raise NotFoundError(f"mmproj: {name} is no file")
    return replace(source, projector=path)


def _make_source(options: SourceOptions, folder: Path, files: list[str], scratch: Path | None) -> Source:
    """`files` are the names that `selection.choose` chose in the folder."""
    weights = tuple(folder / file for file in files if not file.endswith(".json"))
    path = weights[0] if files[0].endswith(".gguf") else folder
    return Source(path, weights, scratch is not None, "", options.model, options.trust_remote_code)


def find_adapter(name: str, revision: str | None, report: Report) -> Source:
    """Finds the files of a PEFT adapter or a GGUF one, and downloads them if need be."""
    commit = ""
    path = local_path(name, None)
    if path is None:
        repository, tag = open_repository(name, revision, report)
        files = repository.choose_adapter(name, tag)
        commit = repository.commit
        side_files = small_files(repository.files, code=False) if ADAPTER_CONFIG in files else []
        folder = repository.download(sorted({*files, *side_files}))
    elif path.is_dir():
        folder = path
        files = selection.choose_adapter(name, sorted(os.listdir(path)), None)
    else:
        folder = path.parent
        files = [path.name]
    weights = folder / files[0]
    return Source(folder if ADAPTER_CONFIG in files else weights, (weights,), commit=commit, name=name)


def find_text_files(name: str, report: Report, code: bool) -> Path:
    """Finds the files of a tokenizer.

    A local path is returned as it is. From the Hub, the result is a folder without the weights, or a GGUF file.
    """
    if path := local_path(name, None):
        return path
    repository, tag = open_repository(name, None, report)
    if tag or not any(file.startswith("tokenizer") for file in repository.files):
        first_part = repository.choose(name, tag, "gguf")[0]
        return repository.download_one(first_part)
    return repository.download(small_files(repository.files, code))


def open_repository(name: str, revision: str | None, report: Report) -> tuple["Repository", str | None]:
    """Lists the repository that a Hub id names. Also returns the tag after the id's colon, if it has one."""
    # The Hub's client is slow to import, and a local model has no need of it.
    from quantmesh_loader.sources.hub import Repository

    repo_id, tag = _parse_hub_id(name)
    return Repository(repo_id, revision, report), tag


def local_path(name: str, revision: str | None) -> Path | None:
    """Returns the file or folder that a name stands for, or None if there is none."""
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
        _parse_hub_id(name)


def _parse_hub_id(name: str) -> tuple[str, str | None]:
    match = HUB_ID.fullmatch(name)
    if not match or match[1].endswith((".gguf", ".json", ".safetensors")):
        raise NotFoundError(f"{name}: no such file or folder; give a path, or a Hub id such as owner/model")
    return match[1], match[2]
