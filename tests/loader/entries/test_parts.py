"""A node stores only its own ranks, and reads only what they need."""

import subprocess

import numpy as np
import pytest

from quantmesh import QuantmeshError
from quantmesh_infer.control.parts import share_stages
from quantmesh_infer.model.shard import map_shard
from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import ignore_progress
from quantmesh_protos.entry import stage_layers
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import Part
from tests.support import embedders, loading, tiny
from tests.support.control_groups import forget_cached


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=12, intermediate_size=4096)


def load(model, store, part, version="", **options):
    return pipeline.load(ModelOptions(model=model, **options), Store(str(store)), ignore_progress, version, part=part)


def cached_bytes(file):
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", file]))


@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_a_node_has_exactly_its_own_shard(deep, tmp_path, sizes):
    with loading.entry(deep, **sizes) as whole:
        versions = set()
        for rank in range(2):
            entry, loaded = load(deep, tmp_path, Part(ranks=[rank]), **sizes)
            with entry:
                [file] = entry.path.glob("rank-*")
                assert file.read_bytes() == (whole.path / f"rank-{rank}.bin").read_bytes()
                assert file.stat().st_size < 0.51 * whole.manifest.total_bytes
                versions.add(loaded.version)
    assert len(versions) == 1


def test_a_stage_reads_little_more_than_its_own_layers(tmp_path):
    model = tiny.save(tmp_path / "model", num_hidden_layers=8, hidden_size=1024, intermediate_size=4096)
    weights = model / "model.safetensors"
    forget_cached(weights)
    if cached_bytes(weights):
        pytest.skip("this file system keeps its files in memory")
    load(model, tmp_path / "store", Part(ranks=[2]), pipeline_parallel_size=4)[0].close()
    assert 0.2 < cached_bytes(weights) / weights.stat().st_size < 0.45


@pytest.mark.parametrize(("memories", "layers"), [([8, 8], [6, 6]), ([24, 8], [9, 3]), ([8, 16, 8], [3, 6, 3])])
def test_layers_are_divided_by_memory(deep, tmp_path, memories, layers):
    shares = share_stages([str(node) for node in range(len(memories))], memories, len(memories), uses_gpu=False)
    entry, _ = load(deep, tmp_path, Part(ranks=[0], stage_shares=shares), pipeline_parallel_size=len(memories))
    with entry:
        assert [len(stage_layers(entry.manifest, 0))] == layers[:1]
        assert list(np.diff([0, *entry.manifest.layer_cuts, 12])) == [*layers[1:], layers[0]]
        assert "head" in map_shard(entry).matrices
        assert "embedding" not in map_shard(entry).matrices


def test_a_change_outside_the_sample_shows_in_the_shards_checksum(deep, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.load(deep))

    def identity(**changes):
        tiny.edit_tensors(model, changes)
        entry, loaded = load(model, tmp_path / "store", Part(ranks=[0]), pipeline_parallel_size=2)
        entry.close()
        return loaded.version, list(loaded.checksums)

    first = identity()
    assert identity() == first
    assert identity(**{"model.norm.weight": tiny.load(deep).model.norm.weight.data + 1})[1] != first[1]
    name = "model.layers.3.mlp.up_proj.weight"
    assert identity(**{name: tiny.load(deep).get_parameter(name).data * 2})[0] != first[0]


def test_what_cannot_have_stages_is_refused(llama, tmp_path):
    with pytest.raises(QuantmeshError, match="pipeline_parallel_size: stages need the native engine"):
        ModelOptions(model=llama, engine="vllm", pipeline_parallel_size=2)
    embedder = embedders.save_bert(tmp_path)
    embedders.add_modules(embedder, "mean_tokens")
    with pytest.raises(QuantmeshError, match="pipeline_parallel_size: only a model that generates text"):
        loading.entry(embedder, pipeline_parallel_size=2)
