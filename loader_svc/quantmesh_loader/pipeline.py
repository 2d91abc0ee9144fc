"""Resolve, read, quantize, pack, publish: from a model's name to its entry in the store."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from quantmesh_loader.entries.store import KEY_LENGTH, Store
from quantmesh_loader.progress import Report
from quantmesh_loader.sources.source import Source, find_model
from quantmesh_loader.sources.version import digesting
from quantmesh_protos.entry import LAYOUT_VERSION, Entry
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import Loaded
from quantmesh_protos.v1.model_pb2 import Manifest

# The options that change what is stored.
_KEYED_OPTIONS = {"quantization", "quant_kwargs", "dtype", "tensor_parallel_size", "trust_remote_code"}


@dataclass(frozen=True)
class _Found:
    """A model's files, as they were when the load began."""

    source: Source
    identity: object
    engine_parts: list[str | None]  # whatever else goes into this engine's entry


def load(options: ModelOptions, store: Store, report: Report, version: str = "") -> tuple[Entry, Loaded]:
    """The model's entry, and what the caller is told of it. With a `version`, any other checkpoint is refused."""
    from quantmesh_loader.readers import text

    try:
        found = _find(options, report)
    except (NotFoundError, InvalidArgumentError, FileNotFoundError) as error:
        if version:
            raise _changed(options, str(error)) from None
        raise
    entry, reused = _open_or_build(found, options, store, report, version)
    with contextlib.ExitStack() as on_failure:
        manifest = on_failure.enter_context(entry).manifest
        _check_version(manifest.version, version, options)
        loaded = Loaded(
            path=str(entry.path),
            reused=reused,
            text=None if version else text.apply_overrides(manifest.text, options, report),
            notices=manifest.notices,
            version=manifest.version,
            revision=found.source.commit,
            passed_through=manifest.passed_through,
        )
        on_failure.pop_all()
    return entry, loaded


def ensure_entry(options: ModelOptions, store: Store, report: Report) -> tuple[Entry, bool]:
    """The model's entry, and whether the store already had it."""
    return _open_or_build(_find(options, report), options, store, report, version="")


def _find(options: ModelOptions, report: Report) -> _Found:
    source = find_model(options, report)
    if options.engine != "vllm":
        return _Found(source, source.identity(), [])
    from quantmesh_loader.entries import vllm_entry

    return _Found(source, source.identity(), vllm_entry.key_parts(options, report))


def _open_or_build(
    found: _Found, options: ModelOptions, store: Store, report: Report, version: str
) -> tuple[Entry, bool]:
    parts = [LAYOUT_VERSION, found.identity, options.model_dump(include=_KEYED_OPTIONS), _device(options)]
    key = hashlib.sha256(json.dumps([*parts, *found.engine_parts]).encode()).hexdigest()[:KEY_LENGTH]
    if entry := store.open(key):
        return entry, True
    with digesting(found.source, options.trust_remote_code, found.engine_parts, report) as own_version:
        if version:
            _check_version(own_version(), version, options)
        with store.locked(report):
            if entry := store.open(key):  # built by whoever held the lock
                return entry, True
            return _build(found, options, key, store, report, own_version, check_text=not version), False


def _check_version(found: str, wanted: str, options: ModelOptions) -> None:
    if wanted and found != wanted:
        raise _changed(options, "its weights, config, tokenizer or template differ")


def _changed(options: ModelOptions, cause: str) -> QuantmeshError:
    return QuantmeshError(
        f"the checkpoint {options.model} has changed since it was deployed ({cause}); restore it, or deploy it again"
    )


def _device(options: ModelOptions) -> str:
    """Whoever places the model settles "auto"."""
    return "cuda" if options.device == "cuda" else "cpu"


def _build(
    found: _Found,
    options: ModelOptions,
    key: str,
    store: Store,
    report: Report,
    own_version: Callable[[], str],
    check_text: bool,
) -> Entry:
    # Imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader.entries import native_entry, shard, vllm_entry
    from quantmesh_loader.readers import text

    source = found.source
    own_text = text.read_text(source.path, options.trust_remote_code)
    plan = (vllm_entry if options.engine == "vllm" else native_entry).plan(source, options, _device(options), own_text)
    if check_text:
        text.apply_overrides(own_text, options, report)  # fails now, rather than after the conversion
    manifest = Manifest(layout_version=LAYOUT_VERSION, source=options.model, text=own_text)
    manifest.MergeFrom(plan.manifest)
    manifest.shards.extend(shard.plan_shard(f"rank-{rank}.bin", contents) for rank, contents in enumerate(plan.ranks))

    def write(descriptor: int, rank: int) -> None:
        sizes = [planned.size for planned in manifest.shards]
        before, total = sum(sizes[:rank]), sum(sizes)
        shard.write_shard(
            descriptor, manifest.shards[rank], plan.ranks[rank], lambda done: report("convert", before + done, total)
        )
        manifest.version = own_version()
        if source.identity() != found.identity:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return store.publish(key, manifest, plan.files, write)
