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
    key = _key(source, options)
    if entry := store.open(key):
        return entry, True
    with store.locked():
        if entry := store.open(key):  # built by whoever held the lock
            return entry, True
        return _build(source, options, key, store, report), False


def _key(source: Source, options: ModelOptions) -> str:
    parts = [LAYOUT_VERSION, source.identity(), options.model_dump(include=_KEYED_OPTIONS)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:KEY_LENGTH]


def _build(source: Source, options: ModelOptions, key: str, store: Store, report: Report) -> Entry:
    # Imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader import reading, shard, sharding, text

    checkpoint = reading.read_model(source, options)
    ranks = sharding.split(checkpoint.spec, checkpoint.tensors, options.tensor_parallel_size)
    manifest = Manifest(
        layout_version=LAYOUT_VERSION,
        source=options.model,
        spec=checkpoint.spec,
        dtype=checkpoint.dtype,
        quantization=json.dumps(checkpoint.quantization.values),
        notices=checkpoint.notices,
        text=text.read_text(source.path, options.trust_remote_code),
        shards=[shard.plan_shard(f"rank-{rank}.bin", tensors) for rank, tensors in enumerate(ranks)],
    )
    text.apply_overrides(manifest.text, options, report)  # fails now, rather than after the conversion

    def write(descriptor: int, rank: int) -> None:
        sizes = [planned.size for planned in manifest.shards]
        before, total = sum(sizes[:rank]), sum(sizes)
        shard.write_shard(
            descriptor, manifest.shards[rank], ranks[rank], lambda done: report("convert", before + done, total)
        )
        if _key(source, options) != key:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return store.publish(key, manifest, write)
