"""Resolve, read, quantize, pack, publish: from a model's name to its entry in the store."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from quantmesh_loader.entries.store import KEY_LENGTH, Store
from quantmesh_loader.load_options import LoadOptions, Target, resolve
from quantmesh_loader.progress import Report
from quantmesh_loader.sources.source import Source, find_model
from quantmesh_loader.sources.version import digesting
from quantmesh_protos.entry import LAYOUT_VERSION, Entry
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError
from quantmesh_protos.options import ModelOptions, WeightOptions
from quantmesh_protos.v1.loader_pb2 import Loaded
from quantmesh_protos.v1.model_pb2 import Manifest, WeightSummary

if TYPE_CHECKING:
    from quantmesh_loader.entries.shard import Plan

# It is told an entry's manifest before the weights are converted.
Announce = Callable[[Manifest], None]


@dataclass(frozen=True)
class _Found:
    """A model's files, as they were when the load began."""

    source: Source
    identity: object
    other_parts: list[str | None]  # whatever else goes into its entry


def load(
    given: ModelOptions, store: Store, report: Report, version: str = "", announce: Announce | None = None
) -> tuple[Entry, Loaded]:
    """Gives the model's entry, and what the caller is told of it. With a `version`, any other checkpoint is refused."""
    from quantmesh_loader.readers import text

    options = resolve(given)
    try:
        found = _find(options, report)
    except (NotFoundError, InvalidArgumentError, FileNotFoundError) as error:
        if version:
            raise _changed(options.source.model, str(error)) from None
        raise
    entry, reused = _open_or_build(found, options, store, report, version, announce)
    with contextlib.ExitStack() as on_failure:
        manifest = on_failure.enter_context(entry).manifest
        _check_version(manifest.version, version, found.source)
        loaded = Loaded(
            path=str(entry.path),
            reused=reused,
            text=None if version else text.for_serving(manifest.text, options, manifest.spec, report),
            weights=WeightSummary(bytes=sum(shard.size for shard in manifest.shards), layers=manifest.layers),
            notices=manifest.notices,
            version=manifest.version,
            revision=found.source.commit,
            passed_through=manifest.passed_through,
            quant_kwargs=json.dumps(options.weights.quant_kwargs),
        )
        on_failure.pop_all()
    return entry, loaded


def ensure_entry(given: ModelOptions, store: Store, report: Report) -> tuple[Entry, bool]:
    """Gives the model's entry, and whether the store already had it."""
    options = resolve(given)
    return _open_or_build(_find(options, report), options, store, report, version="")


def version_of_files(given: ModelOptions, store: Store, report: Report) -> str:
    """Gives the part of a version that the model's files decide, as they are now. Nothing is converted."""
    options = resolve(given)
    found = _find(options, report)
    if entry := store.open(_key(found, options.weights, options.target)):
        with entry:
            return entry.manifest.version.partition("+")[0]
    with digesting(found.source, found.other_parts, report) as digest:
        return digest()


def _find(options: LoadOptions, report: Report) -> _Found:
    source = find_model(options.source, report)
    parts: list[str | None] = []
    if options.weights.calibration:
        from quantmesh_loader.quant.calibration import digest_file

        parts.append(digest_file(options.weights.calibration))
    if options.target.engine == "vllm":
        from quantmesh_loader.entries import vllm_entry

        parts += vllm_entry.key_parts(options.text, options.target, report)
    return _Found(source, source.identity(), parts)


def _key(found: _Found, weights: WeightOptions, target: Target, statistics: str = "") -> str:
    """Hashes everything that changes what is stored."""
    files = [found.identity, found.source.trust_remote_code, *found.other_parts, statistics]
    parts = [LAYOUT_VERSION, files, weights.model_dump(), asdict(target)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:KEY_LENGTH]


def _open_or_build(
    found: _Found, options: LoadOptions, store: Store, report: Report, version: str, announce: Announce | None = None
) -> tuple[Entry, bool]:
    key = _key(found, options.weights, options.target)
    of_files, _, statistics = version.partition("+")
    entry = store.open(key)
    if entry and statistics and not entry.manifest.version.endswith(statistics):  # this node calibrated on its own
        entry.close()
        entry = store.open(key := _key(found, options.weights, options.target, statistics))
    if entry:
        return entry, True
    with digesting(found.source, found.other_parts, report) as own_version:
        if version:
            _check_version(own_version(), of_files, found.source)
        plan = _plan(found.source, options, report, statistics, check_text=not version)
        if version:
            _check_version(own_version() + plan.manifest.version, version, found.source)
        with store.building(key, report):
            if entry := store.open(key):  # built by whoever held the lock
                return entry, True
            return _publish(found, plan, key, store, report, own_version, announce), False


def _check_version(found: str, wanted: str, source: Source) -> None:
    if wanted and found != wanted:
        raise _changed(source.name, "its weights, config, tokenizer, template or calibration differ")


def _changed(name: str, cause: str) -> QuantmeshError:
    return QuantmeshError(
        f"the checkpoint {name} has changed since it was deployed ({cause}); restore it, or deploy it again"
    )


def _plan(source: Source, options: LoadOptions, report: Report, statistics: str, check_text: bool) -> "Plan":
    """Reads the checkpoint's headers, and works out what its entry will hold."""
    # Imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader.entries import native_entry, vllm_entry
    from quantmesh_loader.readers import reading, text

    own_text = text.read_text(source.path, source.trust_remote_code)
    read = functools.partial(reading.read_model, source, options, report, statistics)
    if options.target.engine == "vllm":
        # --chat-template is the gateway's alone: another deployment, or a user's own vLLM, may share this entry.
        shared = options.text.model_copy(update={"chat_template": None})
        read_text = functools.partial(text.apply_overrides, own_text, shared, lambda *_: None)
        plan = vllm_entry.plan(source, options.weights, options.target, read, read_text)
    else:
        plan = native_entry.plan(read(), options.target)
    if check_text:
        text.apply_overrides(own_text, options.text, report)  # fails now, rather than after the conversion
    plan.manifest.text.CopyFrom(own_text)
    return plan


def _publish(
    found: _Found,
    plan: "Plan",
    key: str,
    store: Store,
    report: Report,
    own_version: Callable[[], str],
    announce: Announce | None,
) -> Entry:
    """Converts the weights into a new entry."""
    from quantmesh_loader.entries import shard

    source = found.source
    manifest = Manifest(layout_version=LAYOUT_VERSION, source=source.name)
    manifest.MergeFrom(plan.manifest)
    manifest.shards.extend(shard.plan_shard(f"rank-{rank}.bin", contents) for rank, contents in enumerate(plan.ranks))
    if announce:
        announce(Manifest(spec=manifest.spec, dtype=manifest.dtype, shards=manifest.shards))

    def write(descriptor: int, rank: int) -> None:
        sizes = [planned.size for planned in manifest.shards]
        before, total = sum(sizes[:rank]), sum(sizes)
        shard.write_shard(
            descriptor, manifest.shards[rank], plan.ranks[rank], lambda done: report("convert", before + done, total)
        )
        manifest.version = own_version() + plan.manifest.version
        if source.identity() != found.identity:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return store.publish(key, manifest, plan.files, write)
