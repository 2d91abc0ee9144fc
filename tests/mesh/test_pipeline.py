"""A pipeline on a Ray cluster of two nodes, which a slow link joins."""

import json

import psutil
import pytest

from quantmesh import LLM, LoRARequest, SamplingParams
from tests.support import adapters, tiny
from tests.support.cluster import ADDRESSES, has_namespaces, nodes_of, two_nodes

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making network namespaces needs root and iproute2")

PARAMS = {"seed": 1, "max_tokens": 1200, "ignore_eos": True}
# It prints a line after its first piece, and then the whole text.
STREAM = f"""if True:
    import json, sys
    from tests.support.traffic import stream
    pieces = stream("http://127.0.0.1:8000", {PARAMS["max_tokens"]}, sys.argv[1])
    first = next(pieces)
    print(flush=True)
    print(json.dumps(first + "".join(pieces)))"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return adapters.save(model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def expected(model, adapter):
    with LLM(model) as llm:
        results = llm.generate(["The"] * 2, SamplingParams(**PARAMS), lora_request=[None, LoRARequest("a", 1, adapter)])
    return dict(zip("ma", (result.outputs[0].text for result in results), strict=True))


@pytest.fixture(scope="module")
def cluster(model):
    with two_nodes() as cluster:
        cluster.limit_link("1gbit")
        cluster.start(0, cpus=1)
        cluster.start(1, cpus=1)
        job = cluster.submit("deploy", model, "--served-model-name", "m", "--pipeline-parallel-size", 2)
        assert job.returncode == 0, job.stdout
        yield cluster


def disturbed_text(cluster, name, disturb):
    with cluster.launch("python", "-c", STREAM, name) as client:
        client.stdout.readline()
        disturb()
        return json.loads(client.stdout.read())


def test_each_node_stores_and_runs_one_stage(cluster, model, expected):
    assert nodes_of(cluster.replicas()) == [ADDRESSES]
    for node in (0, 1):
        [shard] = cluster.store(node).glob("*/rank-*")
        assert shard.stat().st_size < 0.6 * (model / "model.safetensors").stat().st_size
    assert disturbed_text(cluster, "m", lambda: None) == expected["m"]


def test_a_stream_under_an_adapter_outlives_a_stage(cluster, adapter, expected):
    loaded = cluster.run("quantmesh", "load-adapter", "m", "a", adapter)
    assert loaded.returncode == 0, loaded.stderr
    [replica] = cluster.replicas()
    assert disturbed_text(cluster, "a", psutil.Process(replica["ranks"][1]["pid"]).kill) == expected["a"]
    assert cluster.replicas()[0]["restarts"] == replica["restarts"] + 1


def test_a_stream_outlives_a_node(cluster, expected):
    def replace_node():
        cluster.stop(1)
        cluster.start(1, cpus=1, QUANTMESH_STORE=str(cluster.folder / "new-store"))

    restarts = cluster.replicas()[0]["restarts"]
    assert disturbed_text(cluster, "m", replace_node) == expected["m"]
    assert cluster.replicas()[0]["restarts"] > restarts
    assert any((cluster.folder / "new-store").glob("*/rank-*"))


def test_apply_finds_the_files_unchanged(cluster, model):
    file = cluster.folder / "mesh.yaml"
    file.write_text(
        json.dumps({"models": [{"model": str(model), "served_model_name": "m", "pipeline_parallel_size": 2}]})
    )
    before = cluster.replicas()
    applied = cluster.run("quantmesh", "apply", file)
    assert applied.returncode == 0, applied.stderr
    assert cluster.replicas() == before
