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


def _device(options: ModelOptions) -> str:
    """Whoever places the model settles "auto"."""
    return "cuda" if options.device == "cuda" else "cpu"


def _key(source: Source, options: ModelOptions) -> str:
    parts = [LAYOUT_VERSION, source.identity(), options.model_dump(include=_KEYED_OPTIONS), _device(options)]
    if options.engine == "vllm":  # its entry holds the tokenizer that it is to use
        from quantmesh_loader.text import find_text

        tokenizer = options.tokenizer and find_text(options.tokenizer, trust_remote_code=options.trust_remote_code)
        parts += [tokenizer and tokenizer.tokenizer_json, (options.engine_kwargs or {}).get("quantization")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:KEY_LENGTH]


def _build(source: Source, options: ModelOptions, key: str, store: Store, report: Report) -> Entry:
    # Imported here, so that finding an entry does not pay for the readers' libraries.
    from quantmesh_loader import reading, shard, sharding, text, vllm_entry

    own_text = text.read_text(source.path, options.trust_remote_code)
    manifest = Manifest(layout_version=LAYOUT_VERSION, source=options.model, text=own_text)
    if options.engine == "vllm" and (reason := vllm_entry.passing_reason(source, options)):
        manifest.MergeFrom(Manifest(passed_through=True, notices=[f"vLLM reads the checkpoint itself: {reason}"]))
        manifest.quantization = json.dumps({"quant_method": options.quantization})
        checkpoint = None
    else:
        checkpoint = reading.read_model(source, options)
        settings, notices = json.dumps(checkpoint.quantization.values), checkpoint.notices
        manifest.MergeFrom(
            Manifest(spec=checkpoint.spec, dtype=checkpoint.dtype, quantization=settings, notices=notices)
        )
    words = text.apply_overrides(own_text, options, report)  # fails now, rather than after the conversion

    ranks: list[shard.Contents] = [{}]
    files: dict[str, str] = {}
    if checkpoint and options.engine == "vllm":
        ranks[0], files, said = vllm_entry.plan(source, checkpoint, options, _device(options), words)
        manifest.notices.extend(said)
    elif checkpoint:
        split = sharding.split(checkpoint.spec, checkpoint.tensors, options.tensor_parallel_size)
        ranks = [shard.for_device(tensors, _device(options)) for tensors in split]
    manifest.shards.extend(shard.plan_shard(f"rank-{rank}.bin", contents) for rank, contents in enumerate(ranks))

    def write(descriptor: int, rank: int) -> None:
        sizes = [planned.size for planned in manifest.shards]
        before, total = sum(sizes[:rank]), sum(sizes)
        shard.write_shard(
            descriptor, manifest.shards[rank], ranks[rank], lambda done: report("convert", before + done, total)
        )
        if _key(source, options) != key:
            raise UnavailableError(f"{source.path} changed while it was being read; try again")

    return store.publish(key, manifest, files, write)
