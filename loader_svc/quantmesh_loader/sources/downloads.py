"""Lists the models in the Hub's cache, and deletes one. Other programs share that cache, so nothing else goes."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, errors, scan_cache_dir

from quantmesh_loader.sources import selection
from quantmesh_loader.sources.source import HUB_ID
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError

_WEIGHT_SUFFIXES = (".safetensors", ".bin")


@dataclass(frozen=True)
class Download:
    """A checkpoint, or a GGUF file with its parts, in all of the revisions that are cached."""

    # This is what `serve` and `rm` take for it.
    name: str
    repository: CachedRepoInfo
    files: list[CachedFileInfo]

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def modified(self) -> float:
        return max(file.blob_last_modified for file in self.files)


def list_downloads() -> list[Download]:
    return _downloads(_scan())


def remove_download(name: str) -> tuple[str, int]:
    """Deletes the one download that a name stands for. Gives its whole name, and the bytes that were freed."""
    cache = _scan()
    download = _find(name, _downloads(cache))
    assert cache
    revisions = download.repository.revisions
    if len(download.files) == sum(len(revision.files) for revision in revisions):
        # A commit's hash may be in several repositories, so the revisions are looked up in this one alone.
        cache = dataclasses.replace(cache, repos=frozenset([download.repository]))
        strategy = cache.delete_revisions(*(revision.commit_hash for revision in revisions))
    else:
        strategy = cache.delete_files(*download.files)
    strategy.execute()
    # The library only logs a file that it may not delete.
    if left := [file for file in download.files if file.file_path.exists()]:
        raise QuantmeshError(f"{left[0].file_path} could not be deleted")
    return download.name, strategy.expected_freed_size


def _scan() -> HFCacheInfo | None:
    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return None


def _downloads(cache: HFCacheInfo | None) -> list[Download]:
    models = [repository for repository in cache.repos if repository.repo_type == "model"] if cache else []
    return sorted((found for model in models for found in _downloads_of(model)), key=lambda found: found.name)


def _downloads_of(repository: CachedRepoInfo) -> list[Download]:
    files_by_name = defaultdict(list)
    for revision in repository.revisions:
        for file in revision.files:
            path = file.file_path.relative_to(revision.snapshot_path).as_posix()
            tag = f":{selection.gguf_stem(path)}" if path.endswith(".gguf") else ""
            files_by_name[repository.repo_id + tag].append(file)
    return [
        Download(name, repository, files)
        for name, files in files_by_name.items()
        if any(file.file_name.endswith((".gguf", *_WEIGHT_SUFFIXES)) for file in files)
    ]


def _find(name: str, downloads: list[Download]) -> Download:
    """A tag may be shortened as for `serve`, but must then fit only one file."""
    by_name = {download.name: download for download in downloads}
    if name in by_name:
        return by_name[name]
    repository, tag = match.groups() if (match := HUB_ID.fullmatch(name)) else (None, None)
    stems = [download.name.partition(":")[2] for download in downloads if download.name.startswith(f"{repository}:")]
    matches = [f"{repository}:{stem}" for stem in (selection.stems_matching(tag, stems) if tag else stems)]
    if len(matches) > 1:
        raise InvalidArgumentError(f"{name} is ambiguous, so nothing was deleted; name one of {', '.join(matches)}")
    if not matches:
        raise NotFoundError(
            f"{name} is not a downloaded model; quantmesh list shows those, and rm deletes no other file"
        )
    return by_name[matches[0]]
