"""Resolve, read, quantize, pack, publish: from a model's name to its entry in the store."""

import hashlib
import json

from quantmesh_loader.source import Report, Source, find_model
from quantmesh_loader.store import KEY_LENGTH, Store
from quantmesh_protos.entry import LAYOUT_VERSION, Entry
from quantmesh_protos.errors import UnavailableError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest

# The options that change what is stored.
_KEYED_OPTIONS = {"quantization", "quant_kwargs", "dtype", "tensor_parallel_size", "trust_remote_code"}


def ensure_entry(options: ModelOptions, store: Store, report: Report) -> tuple[Entry, bool]:
    """The model's entry, and whether the store already had it."""
    source = find_model(options, report)
    identity = source.identity()
    key = _key(identity, options)
    if entry := store.open(key):
        return entry, True
    with store.locked():
        if entry := store.open(key):  # built by whoever held the lock
            return entry, True
        return _build(source, identity, options, key, store, report), False


def _device(options: ModelOptions) -> str:
    """Whoever places the model settles "auto"."""
    return "cuda" if options.device == "cuda" else "cpu"


def _key(identity: object, options: ModelOptions) -> str:
    parts = [LAYOUT_VERSION, identity, options.model_dump(include=_KEYED_OPTIONS), _device(options)]
    if options.engine == "vllm":
        from quantmesh_loader import vllm_entry

        parts += vllm_entry.key_parts(options)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:KEY_LENGTH]


def _build(source: Source, identity: object, options: ModelOptions, key: str, store: Store, report: Report) -> Entry:
    # Imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader import native_entry, shard, text, vllm_entry

    own_text = text.read_text(source.path, options.trust_remote_code)
    plan = (vllm_entry if options.engine == "vllm" else native_entry).plan(source, options, _device(options), own_text)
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
        if source.identity() != identity:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return store.publish(key, manifest, plan.files, write)
