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
from quantmesh_loader.adapters.reading import LowRank, read_adapter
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
from quantmesh_protos.entry import LAYOUT_VERSION, Entry
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadedAdapter
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec


def check_target(options: ModelOptions) -> None:
    if options.engine == "vllm":
        raise InvalidArgumentError("adapters need the native engine; leave out --engine vllm, or merge the adapter")


def ensure_adapter(
    wanted: AdapterSource, base: Entry, store: Store, report: Report, text_options: TextOptions | None = None
) -> tuple[Entry, LoadedAdapter]:
    """Gives an adapter's entry, and what the caller is told of it. `text_options` are those of its base."""
    if base.manifest.spec.HasField("pooling"):
        raise InvalidArgumentError("adapters need a model that generates text; merge the adapter into this one")
    source = find_adapter(wanted.path, wanted.revision or None, report)
    with digesting(source, None, report) as digest:
        version = digest()
    if wanted.version not in ("", version):
        raise QuantmeshError(f"the adapter {source.name} has changed since it was loaded; restore it, or load it again")
    text = read_adapter_text(source, base.manifest.text, text_options or TextOptions(), report)
    key = hashlib.sha256(json.dumps([base.path.name, version]).encode()).hexdigest()[:KEY_LENGTH]
    if not (entry := store.open(key)):
        with store.building(key, report):
            entry = store.open(key) or _build(source, base, key, store, report)
    return entry, LoadedAdapter(path=str(entry.path), version=version, revision=source.commit, text=text)


def _build(source: Source, base: Entry, key: str, store: Store, report: Report) -> Entry:
    model, family = base.manifest.spec, all_families()[base.manifest.spec.architecture]
    form = family.gguf if source.is_gguf and family.gguf else family
    changes = _bind(source.name, model, form, read_adapter(source, family))
    if form.interleaved_rope if isinstance(form, Gguf) else base.manifest.interleaved_rope:
        ups = {name: Tensor.of_floats(change.up) for name, change in changes.items()}
        separate_pairs(model, ups)
        changes = {name: replace(change, up=ups[name].read_floats()) for name, change in changes.items()}
    _follow_folded_orders(changes, base)
    ranks = [_contents(changes, base.manifest, rank) for rank in range(len(base.manifest.shards))]
    manifest = Manifest(layout_version=LAYOUT_VERSION, source=source.name, quantization='{"quant_method": "adapter"}')
    manifest.shards.extend(shard.plan_shard(f"rank-{rank}.bin", contents) for rank, contents in enumerate(ranks))

    def write(descriptor: int, rank: int) -> None:
        shard.write_shard(descriptor, manifest.shards[rank], ranks[rank], lambda _: heartbeat(report))

    return store.publish(key, manifest, {}, write)


def _bind(origin: str, model: ModelSpec, form: Family | Gguf, modules: Mapping[str, LowRank]) -> dict[str, LowRank]:
    """Gives the changes under the names of model.proto. A fused module's rows are shared out among its roles."""
    sharing: dict[str, list[TensorSpec]] = defaultdict(list)
    for spec in tensor_specs(_without_shared_caches(model)):
        if not spec.predicts and (module := next(filter(modules.__contains__, spec.modules(form.names)), None)):
            sharing[module].append(spec)
    changes: dict[str, LowRank] = {}
    for module, change in modules.items():
        if _is_in_prediction_head(module, form):
            continue
        if not (parts := sharing.get(module)):
            raise InvalidArgumentError(f"{origin}: this model has no {module:.200}; is the adapter for another model?")
        whole = Tensor.of_floats(change.up)
        for part in parts:
            is_plain = part.kind in ("linear", "router") and part.expert is None
            if not is_plain or form.adjust(model, part, whole) is not whole:
                raise InvalidArgumentError(
                    f"{origin}: adapting {module} is not supported; merge the adapter into its model instead"
                )
        heights = [part.shape[0] for part in parts]
        if (found := [len(change.up), change.down.shape[1]]) != (wanted := [sum(heights), parts[0].shape[1]]):
            raise InvalidArgumentError(
                f"{origin}: it takes {module} for {found}, and this model's is {wanted}; is it for another model?"
            )
        order = role_by_role(model, parts, heights, form.for_module(module).interleaving)
        ups = np.split(change.up if order is None else change.up[order], list(itertools.accumulate(heights[:-1])))
        changes |= {part.name: replace(change, up=up) for part, up in zip(parts, ups, strict=True)}
    computed = {spec.name for spec in tensor_specs(model)}
    if computed.isdisjoint(changes):
        raise InvalidArgumentError(f"{origin} changes no matrix that this model computes with")
    return {name: change for name, change in changes.items() if name in computed}


def _without_shared_caches(model: ModelSpec) -> ModelSpec:
    """Gives every layer key and value projections.

    Published checkpoints have them even in layers that read another's cache, so trainers adapt them, without effect.
    """
    whole = ModelSpec()
    whole.CopyFrom(model)
    for layer in whole.layers:
        if layer.attention.HasField("cache_of"):
            layer.attention.ClearField("cache_of")
    return whole


def _is_in_prediction_head(module: str, form: Family | Gguf) -> bool:
    """A prediction head only proposes tokens, so a change to it cannot change an answer."""
    return any(module.startswith(prefix.partition(".")[0] + ".") for prefix in form.names.get(PREDICTION_LAYER, ()))


def _follow_folded_orders(changes: dict[str, LowRank], base: Entry) -> None:
    """Reorders an adapter wherever sharding reordered the base."""
    first = base.manifest.shards[0]
    for spec in tensor_specs(base.manifest.spec):
        if isinstance(spec.split, ByColumns) and spec.name + ORDER_SUFFIX in first.tensors:
            stored = first.tensors[spec.name + ORDER_SUFFIX].arrays["values"]
            order = np.fromfile(base.path / first.file, np.float32, stored.shape[0], offset=stored.offset).astype(int)
            if change := changes.get(spec.name):
                changes[spec.name] = replace(change, down=change.down[:, order])
            for name in changes.keys() & map(spec.sibling, spec.split.sources):
                changes[name] = replace(changes[name], up=changes[name].up[order])


def _contents(changes: Mapping[str, LowRank], base: Manifest, rank: int) -> shard.Contents:
    arrays: dict[str, Array] = {}
    ranks = len(base.shards)
    for spec in tensor_specs(base.spec):
        if not (change := changes.get(spec.name)):
            continue
        down, up, way = change.down, change.up, spec.split
        rows = PackedWeight(base.shards[rank].tensors[spec.name].layout, {}).shape[0]
        if isinstance(way, ByColumns) and rows < spec.shape[0]:  # as an act-order matrix is
            way = ByRows(Units(spec.shape[0]))
        if isinstance(way, ByRows):
            up = up[slice(*way.axis.ranges(ranks)[rank])]
        elif isinstance(way, ByColumns):
            down = down[:, slice(*way.axis.ranges(ranks)[rank])]
        arrays |= pack_adapter(spec.name, down, up)
    return {name: StoredArray(values.dtype, values.shape, opened=values) for name, values in arrays.items()}
