"""Fits an adapter's modules to the matrices of a base model's entry, splits them as those are, and stores them."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantmesh_kernels.adapters import pack_adapter
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.weight import Array
from quantmesh_loader.adapters.reading import LowRank, changes_tower, read_adapter
from quantmesh_loader.adapters.text import read_adapter_text
from quantmesh_loader.checkpoint import StoredArray, Tensor
from quantmesh_loader.entries import shard
from quantmesh_loader.entries.sharding import ORDER_SUFFIX
from quantmesh_loader.entries.store import KEY_LENGTH, Store
from quantmesh_loader.families import all_families
from quantmesh_loader.progress import Report, heartbeat
from quantmesh_loader.readers.binding import role_by_role, separate_pairs
from quantmesh_loader.sources.source import Source, find_adapter
from quantmesh_loader.sources.version import digesting
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import PREDICTION_LAYER
from quantmesh_loader.spec.splits import ByColumns, ByRows, Units
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.entry import LAYOUT_VERSION, Entry, stage_ranks, stored_shards
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadedAdapter
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec, TextSpec


def check_target(options: ModelOptions) -> None:
    """Refuses an engine that cannot run adapters."""
    if options.engine == "vllm":
        raise InvalidArgumentError("adapters need the native engine; leave out --engine vllm, or merge the adapter")


def ensure_adapter(
    wanted: AdapterSource, base: Entry, store: Store, report: Report, text_options: TextOptions | None = None
) -> tuple[Entry, LoadedAdapter]:
    """Returns an adapter's entry, and the reply to the caller. `text_options` are those of its base."""
    if base.manifest.spec.HasField("pooling"):
        raise InvalidArgumentError("adapters need a model that generates text; merge the adapter into this one")
    source = find_adapter(wanted.path, wanted.revision or None, report)
    with digesting(source, None, report) as digest:
        version = digest()
    if wanted.version not in ("", version):
        raise QuantmeshError(f"the adapter {source.name} has changed since it was loaded; restore it, or load it again")
    text = read_adapter_text(source, base.manifest.text, text_options or TextOptions(), report)
    if base.manifest.spec.HasField("vision") and changes_tower(source):
        text = text or TextSpec()
        text.images.problem = "this adapter changes the vision tower, which is not supported; merge it into its model"
    key = hashlib.sha256(json.dumps([base.path.name, version]).encode()).hexdigest()[:KEY_LENGTH]
    entry = store.open(key)
    if entry is None:
        with store.building(key, report):
            entry = store.open(key) or _build(source, version, base, key, store, report)
    return entry, LoadedAdapter(path=str(entry.path), version=version, revision=source.commit, text=text)


def _build(source: Source, version: str, base: Entry, key: str, store: Store, report: Report) -> Entry:
    model = base.manifest.spec
    family = all_families()[model.architecture]
    naming = family.gguf if source.is_gguf and family.gguf else family
    deltas = _bind(source.name, model, naming, read_adapter(source, family))
    has_interleaved_rope = naming.interleaved_rope if isinstance(naming, Gguf) else base.manifest.interleaved_rope
    if has_interleaved_rope:
        ups = {name: Tensor.of_floats(delta.up) for name, delta in deltas.items()}
        separate_pairs(model, ups)
        deltas = {name: replace(delta, up=ups[name].read_floats()) for name, delta in deltas.items()}
    _apply_folded_permutations(deltas, base)
    stored_ranks = stored_shards(base.manifest)
    ranks = [
        _rank_contents(deltas, base.manifest, rank) if rank in stored_ranks else {}
        for rank in range(len(base.manifest.shards))
    ]
    manifest = Manifest(
        layout_version=LAYOUT_VERSION, source=source.name, version=version, quantization='{"quant_method": "adapter"}'
    )
    shard.plan_shards(manifest, ranks, stored_ranks)

    def write_rank(descriptor: int, rank: int) -> None:
        shard.write_shard(descriptor, manifest.shards[rank], ranks[rank], lambda _: heartbeat(report))

    return store.publish(key, manifest, {}, write_rank, report)


def _bind(origin: str, model: ModelSpec, naming: Family | Gguf, modules: Mapping[str, LowRank]) -> dict[str, LowRank]:
    """Returns the adapter's deltas under the tensor names of model.proto."""
    specs_by_module: dict[str, list[TensorSpec]] = defaultdict(list)
    for spec in tensor_specs(_without_shared_caches(model)):
        adapted = [module for module in spec.modules(naming.names) if module in modules]
        if adapted and not spec.predicts:
            specs_by_module[adapted[0]].append(spec)

    deltas: dict[str, LowRank] = {}
    for module, delta in modules.items():
        if _is_in_prediction_head(module, naming):
            continue
        if module not in specs_by_module:
            raise InvalidArgumentError(f"{origin}: this model has no {module:.200}; is the adapter for another model?")
        deltas |= _split_fused(origin, model, naming, module, delta, specs_by_module[module])

    computed = {spec.name for spec in tensor_specs(model)}
    if computed.isdisjoint(deltas):
        raise InvalidArgumentError(f"{origin} changes no matrix that this model computes with")
    return {name: delta for name, delta in deltas.items() if name in computed}


def _split_fused(
    origin: str, model: ModelSpec, naming: Family | Gguf, module: str, delta: LowRank, parts: list[TensorSpec]
) -> dict[str, LowRank]:
    """Checks one module's delta, and shares its rows out among the matrices that the module holds."""
    up = Tensor.of_floats(delta.up)
    for part in parts:
        is_plain = part.kind in ("linear", "router") and part.expert is None
        if not is_plain or naming.adjust(model, part, up) is not up:
            raise InvalidArgumentError(
                f"{origin}: adapting {module} is not supported; merge the adapter into its model instead"
            )
    heights = [part.shape[0] for part in parts]
    adapter_shape = [len(delta.up), delta.down.shape[1]]
    model_shape = [sum(heights), parts[0].shape[1]]
    if adapter_shape != model_shape:
        raise InvalidArgumentError(
            f"{origin}: it takes {module} for {adapter_shape}, and this model's is {model_shape}; "
            "is it for another model?"
        )
    order = role_by_role(model, parts, heights, naming.for_module(module).interleaving)
    rows = delta.up if order is None else delta.up[order]
    boundaries = list(itertools.accumulate(heights[:-1]))
    return {part.name: replace(delta, up=block) for part, block in zip(parts, np.split(rows, boundaries), strict=True)}


def _without_shared_caches(model: ModelSpec) -> ModelSpec:
    """Returns a copy in which every layer has key and value projections.

    Published checkpoints have them even in layers that read another's cache, so trainers adapt them, without effect.
    """
    copy = ModelSpec()
    copy.CopyFrom(model)
    for layer in copy.layers:
        if layer.attention.HasField("cache_of"):
            layer.attention.ClearField("cache_of")
    return copy


def _is_in_prediction_head(module: str, naming: Family | Gguf) -> bool:
    """A prediction head only proposes tokens, so a change to it cannot change an answer."""
    top_modules = [prefix.partition(".")[0] for prefix in naming.names.get(PREDICTION_LAYER, ())]
    return any(module.startswith(f"{top}.") for top in top_modules)


def _apply_folded_permutations(deltas: dict[str, LowRank], base: Entry) -> None:
    """Reorders an adapter wherever sharding reordered the base."""
    holders = {name: held for held in stored_shards(base.manifest).values() for name in held.tensors}
    for spec in tensor_specs(base.manifest.spec):
        holder = holders.get(spec.name + ORDER_SUFFIX)
        if not isinstance(spec.split, ByColumns) or holder is None:
            continue
        stored = holder.tensors[spec.name + ORDER_SUFFIX].arrays["values"]
        order = np.fromfile(base.path / holder.file, np.float32, stored.shape[0], offset=stored.offset).astype(int)
        if delta := deltas.get(spec.name):
            deltas[spec.name] = replace(delta, down=delta.down[:, order])
        for name in deltas.keys() & map(spec.sibling, spec.split.sources):
            deltas[name] = replace(deltas[name], up=deltas[name].up[order])


def _rank_contents(deltas: Mapping[str, LowRank], base: Manifest, rank: int) -> shard.Contents:
    """Cuts out and packs one rank's part of each delta."""
    arrays: dict[str, Array] = {}
    ranks = stage_ranks(base, rank)
    for spec in tensor_specs(base.spec):
        if spec.name not in deltas or spec.name not in base.shards[rank].tensors:
            continue
        down = deltas[spec.name].down
        up = deltas[spec.name].up
        split = spec.split
        base_rows = PackedWeight(base.shards[rank].tensors[spec.name].layout, {}).shape[0]
        if isinstance(split, ByColumns) and base_rows < spec.shape[0]:
            # The base's matrix is in act-order, and was split by rows instead.
            split = ByRows(Units(spec.shape[0]))
        if isinstance(split, ByRows):
            start, stop = split.axis.ranges(len(ranks))[ranks.index(rank)]
            up = up[start:stop]
        elif isinstance(split, ByColumns):
            start, stop = split.axis.ranges(len(ranks))[ranks.index(rank)]
            down = down[:, start:stop]
        arrays |= pack_adapter(spec.name, down, up)
    return {name: StoredArray(values.dtype, values.shape, opened=values) for name, values in arrays.items()}
