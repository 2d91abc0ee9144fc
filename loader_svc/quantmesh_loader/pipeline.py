"""Takes a model from its name to its entry in the store.

1. `sources/` finds the files, and downloads them if need be. Their identity, the weight options and the target (engine,
   device, stages and ranks) make the entry's key. If the store has that entry, the load ends here, before any format's
   reader is imported.
2. `readers/` reads the headers into a `Checkpoint`, whose dense weights `quant/` rounds if the user asked for that.
3. `entries/` plans the entry, packs the weights into it, and publishes it.

An entry's version is a digest of the checkpoint's content. If the weights were calibrated, "+" and a digest of the
statistics follow. A deployment keeps the first version that it is given, and every later load refuses any other, so
its nodes cannot serve different weights. A prediction head in a file of its own changes no text, and is not in the
version.

By default an entry has the checkpoint's prediction head. Whether there is one shows only in the headers, so an entry
without a head is shared with loads that want none, and says in its manifest if it has left one out.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from quantmesh_loader.entries.overflow import describe_overflow
from quantmesh_loader.entries.store import KEY_LENGTH, Store
from quantmesh_loader.load_options import LoadOptions, resolve
from quantmesh_loader.progress import Report, ignore_progress
from quantmesh_loader.readers import text
from quantmesh_loader.sources.head import WantedHead, find_model_and_head
from quantmesh_loader.sources.source import Source, local_path
from quantmesh_loader.sources.version import SAMPLED, digesting
from quantmesh_protos.entry import LAYOUT_VERSION, Entry, has_head, stored_shards
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.speculation import SpeculativeConfig
from quantmesh_protos.v1.loader_pb2 import Loaded, Part
from quantmesh_protos.v1.model_pb2 import Manifest, WeightSummary

if TYPE_CHECKING:
    from quantmesh_loader.entries.shard import Plan

# A callback that is given an entry's manifest before the weights are converted.
Announce = Callable[[Manifest], None]


@dataclass(frozen=True)
class _Inputs:
    """Everything that decides what an entry holds, as it was when the load began."""

    options: LoadOptions
    source: Source
    identity: object
    # These are the calibration file's digest, and what only an entry for vLLM depends on.
    extra_parts: list[str | None]
    head: WantedHead | None
    head_parts: list[object]
    # Whether its version covers only a sample of the weights.
    samples: bool

    @property
    def may_lack_head(self) -> bool:
        """Whether it wants a head only if the model's own files have one."""
        return self.head is not None and not self.head.is_required and self.head.source is None

    def without_head(self) -> "_Inputs":
        return replace(self, head=None, head_parts=[])

    def key(self, statistics: str = "") -> str:
        files = [self.identity, self.source.trust_remote_code, *self.extra_parts, statistics, *self.head_parts]
        files.append(self.samples)
        images = self.options.images
        if images.mmproj or (self.source.has_processor and not images.max_images):
            # A named projector must be usable, and a limit of zero leaves a folder's tower out.
            files.append(bool(images.max_images))
        parts = [LAYOUT_VERSION, files, self.options.weights.model_dump(), asdict(self.options.target)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:KEY_LENGTH]


def load(
    given: ModelOptions,
    store: Store,
    report: Report,
    version: str = "",
    announce: Announce | None = None,
    part: Part | None = None,
) -> tuple[Entry, Loaded]:
    """Returns the model's entry, and the reply to the caller. With a `version`, any other checkpoint is refused."""
    options = resolve(given, part)
    try:
        inputs = _find_inputs(options, report, version)
    except (NotFoundError, InvalidArgumentError, FileNotFoundError) as error:
        if version:
            raise _changed_error(options.source.model, str(error)) from None
        raise
    entry, reused = _open_or_build(inputs, store, report, version, announce)
    return entry, _make_reply(entry, inputs, report, version, reused)


def load_if_stored(given: ModelOptions, store: Store, version: str, part: Part) -> tuple[Entry, Loaded] | None:
    """Does what `load` does if the store has the entry, and returns None instead of building one."""
    inputs = _find_inputs(resolve(given, part), ignore_progress, version)
    _, entry = _open_stored(inputs, store, version)
    if entry is None:
        return None
    return entry, _make_reply(entry, inputs, ignore_progress, version, reused=True)


def ensure_entry(given: ModelOptions, store: Store, report: Report) -> tuple[Entry, bool]:
    """Returns the model's entry, and whether the store already had it."""
    return _open_or_build(_find_inputs(resolve(given), report), store, report, version="")


def version_of_files(given: ModelOptions, store: Store, report: Report, earlier: str = "") -> str:
    """Returns the part of a version that the model's files decide, as they are now. Nothing is converted.

    It covers as much of the files as the `earlier` version does.
    """
    options = resolve(given)
    if options.speculation.model and not local_path(options.speculation.model, None):
        # Finding out whether that is a head would download it.
        options = replace(options, speculation=SpeculativeConfig(method="none"))
    inputs = _find_inputs(options, report, earlier)
    _, entry = _open_stored(inputs, store, version="")
    if entry:
        with entry:
            return split_version(entry.manifest.version)[0]
    with digesting(inputs.source, inputs.extra_parts, report, inputs.samples) as files_digest:
        return files_digest()


def split_version(version: str) -> tuple[str, str]:
    """Returns the digest of the files, and that of the calibration statistics if there is one."""
    files, _, statistics = version.partition("+")
    return files, statistics


def _find_inputs(options: LoadOptions, report: Report, version: str = "") -> _Inputs:
    source, head = find_model_and_head(options, report)
    extra_parts: list[str | None] = []
    if options.weights.calibration:
        from quantmesh_loader.quant.calibration import digest_file

        extra_parts.append(digest_file(options.weights.calibration))
    if options.target.engine == "vllm":
        from quantmesh_loader.entries import vllm_entry

        extra_parts += vllm_entry.key_parts(options.text, options.target, report)
    # All of a deployment's versions must be of one kind, so its first load decides.
    samples = version.startswith(SAMPLED) if version else bool(options.target.stored_ranks)
    return _Inputs(options, source, source.identity(), extra_parts, head, head.key_parts() if head else [], samples)


def _open_stored(inputs: _Inputs, store: Store, version: str) -> tuple[str, Entry | None]:
    """Returns the entry's key, and the entry if the store has it."""
    key, entry = _open_exact(inputs, store, version)
    if entry is None and inputs.may_lack_head:
        plain_key, entry = _open_exact(inputs.without_head(), store, version)
        if entry and entry.manifest.omits_prediction_head:
            entry.close()
            return key, None
        return plain_key if entry else key, entry
    return key, entry


def _open_exact(inputs: _Inputs, store: Store, version: str) -> tuple[str, Entry | None]:
    _, statistics = split_version(version)
    key = inputs.key()
    entry = store.open(key)
    if entry and statistics and not entry.manifest.version.endswith(statistics):
        # This node calibrated the model by itself, and got other statistics than the deployment has.
        entry.close()
        key = inputs.key(statistics)
        entry = store.open(key)
    return key, entry


def _open_or_build(
    inputs: _Inputs, store: Store, report: Report, version: str, announce: Announce | None = None
) -> tuple[Entry, bool]:
    key, entry = _open_stored(inputs, store, version)
    if entry:
        return entry, True
    wanted_files_digest, statistics = split_version(version)
    with digesting(inputs.source, inputs.extra_parts, report, inputs.samples) as files_digest:
        if version:
            _check_version(files_digest(), wanted_files_digest, inputs.source)
        plan = _plan(inputs, report, statistics, check_text=not version)
        if inputs.may_lack_head and not (has_head(plan.manifest.spec) or plan.manifest.omits_prediction_head):
            key, entry = _open_exact(inputs.without_head(), store, version)
            if entry:
                return entry, True
        if version:
            _check_version(files_digest() + plan.manifest.version, version, inputs.source)
        manifest = _lay_out(inputs, plan)
        with store.building(key, report):
            # Another load may have built the entry while this one waited for the lock.
            if entry := store.open(key):
                return entry, True
            if announce:
                announce(_without_text(manifest))
            write = _shard_writer(inputs, plan, manifest, report, files_digest)
            return store.publish(key, manifest, plan.files, write, report), False


def _make_reply(entry: Entry, inputs: _Inputs, report: Report, version: str, reused: bool) -> Loaded:
    """Checks the entry's version and describes the entry. If that fails, the entry is closed."""
    with contextlib.ExitStack() as on_failure:
        manifest = on_failure.enter_context(entry).manifest
        _check_version(manifest.version, version, inputs.source)
        stored = stored_shards(manifest).values()
        loaded = Loaded(
            path=str(entry.path),
            reused=reused,
            text=None if version else text.for_serving(manifest.text, inputs.options, manifest.spec, report),
            weights=WeightSummary(
                bytes=manifest.total_bytes,
                layers=manifest.layers,
                architecture=manifest.spec.architecture,
                parameters=manifest.parameters,
                is_from_gguf=inputs.source.is_gguf,
            ),
            notices=[*manifest.notices, *filter(None, [describe_overflow(entry)])],
            version=manifest.version,
            checksums=[shard.checksum for shard in stored if inputs.samples],
            revision=inputs.source.commit,
            passed_through=manifest.passed_through,
            quant_kwargs=json.dumps(inputs.options.weights.quant_kwargs),
        )
        on_failure.pop_all()
    return loaded


def _check_version(found: str, wanted: str, source: Source) -> None:
    if wanted and found != wanted:
        raise _changed_error(source.name, "its weights, config, tokenizer, template or calibration differ")


def _changed_error(name: str, cause: str) -> QuantmeshError:
    return QuantmeshError(
        f"the checkpoint {name} has changed since it was deployed ({cause}); restore it, or deploy it again"
    )


def _plan(inputs: _Inputs, report: Report, statistics: str, check_text: bool) -> "Plan":
    """Reads the checkpoint's headers, and works out what its entry will hold."""
    # These are imported here, so that finding a stored entry does not pay for the readers' libraries.
    from quantmesh_loader.entries import vllm_entry
    from quantmesh_loader.entries.head import plan_with_head
    from quantmesh_loader.entries.stages import plan_with_stages
    from quantmesh_loader.entries.tower import plan_with_tower
    from quantmesh_loader.readers import reading

    source = inputs.source
    options = inputs.options
    checkpoint_text = text.read_text(source.path, source.trust_remote_code)
    read_model = functools.partial(reading.read_model, source, options, report, statistics)
    if options.target.engine == "vllm":
        # --chat-template is the gateway's alone: another deployment, or a user's own vLLM, may share this entry.
        without_template = options.text.model_copy(update={"chat_template": None})
        read_text = functools.partial(text.apply_overrides, checkpoint_text, without_template, ignore_progress)
        plan = vllm_entry.plan(source, options.weights, options.target, read_model, read_text)
    else:
        checkpoint = read_model()
        plan = plan_with_head(checkpoint, source, inputs.head, options, report)
        plan = plan_with_tower(plan, checkpoint, source, options)
        plan = plan_with_stages(plan, options.target.stage_shares)
    if check_text:
        # A bad tokenizer or template should fail now, rather than after the conversion.
        text.apply_overrides(checkpoint_text, options.text, report)
    plan.manifest.text.MergeFrom(checkpoint_text)
    return plan


def _lay_out(inputs: _Inputs, plan: "Plan") -> Manifest:
    """Gives the entry's manifest, which lacks only its version."""
    from quantmesh_loader.entries import shard

    manifest = Manifest(layout_version=LAYOUT_VERSION, source=inputs.source.name)
    manifest.MergeFrom(plan.manifest)
    shard.plan_shards(manifest, plan.ranks, inputs.options.target.stored_ranks)
    manifest.total_bytes = manifest.total_bytes or sum(planned.size for planned in manifest.shards)
    return manifest


def _without_text(manifest: Manifest) -> Manifest:
    return Manifest(spec=manifest.spec, dtype=manifest.dtype, shards=manifest.shards, layer_cuts=manifest.layer_cuts)


def _shard_writer(
    inputs: _Inputs, plan: "Plan", manifest: Manifest, report: Report, files_digest: Callable[[], str]
) -> Callable[[int, int], None]:
    """Gives the function that converts one rank's weights into a file."""
    from quantmesh_loader.entries import shard

    source = inputs.source
    sizes = [planned.size if planned.file else 0 for planned in manifest.shards]

    def write_rank(descriptor: int, rank: int) -> None:
        def report_bytes(done: int) -> None:
            report("convert", sum(sizes[:rank]) + done, sum(sizes))

        shard.write_shard(descriptor, manifest.shards[rank], plan.ranks[rank], report_bytes, inputs.samples)
        manifest.version = files_digest() + plan.manifest.version
        if source.identity() != inputs.identity:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return write_rank
