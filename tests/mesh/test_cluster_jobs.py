"""Commands that run as Ray jobs, on a head with three CPUs and a second node with one."""

import json
import os

import pytest

from quantmesh import LLM, SamplingParams
from tests.support import tiny
from tests.support.cluster import ADDRESSES, has_namespaces, nodes_of, two_nodes
from tests.support.server import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_namespaces(), reason="it needs root and iproute2")]


@pytest.fixture(scope="module")
def running_cluster():
    with two_nodes() as cluster:
        cluster.start(0, cpus=3)
        cluster.start(1, cpus=1)
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """The cluster, for one test. What the test deploys is removed afterwards."""
    yield running_cluster
    for model in running_cluster.models():
        running_cluster.run("quantmesh", "undeploy", model["name"])


def deploy(cluster, model, *more, replicas=2):
    options = ["--served-model-name", "m", "--replicas", replicas, "--tensor-parallel-size", 2]
    return cluster.submit("deploy", model, *options, *more)


def test_a_placement_that_cannot_be_met_in_full_fails_the_job_with_the_reason(cluster, llama):
    result = deploy(cluster, llama, "--placement-timeout", 2, replicas=3)
    assert result.returncode != 0
    assert "it wants 2 x 1 CPU, and 0 of the cluster's 4 are free" in result.stdout, result.stdout + result.stderr


def test_a_replica_spans_nodes_only_if_it_must_and_a_job_scales_the_model(cluster, llama):
    result = deploy(cluster, llama)
    assert result.returncode == 0, result.stdout
    assert nodes_of(cluster.replicas()) == [ADDRESSES[:1] * 2, ADDRESSES]
    with LLM(llama, tensor_parallel_size=2) as llm:
        assert cluster.complete() == llm.generate("The", SamplingParams(seed=1))[0].outputs[0].token_ids
    assert cluster.submit("scale", "m", "--replicas", 1).returncode == 0
    assert len(cluster.replicas()) == 1


def test_one_node_calibrates_for_all(cluster, tmp_path):
    model = tiny.save(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    result = deploy(cluster, model, "--quantization", "int4", "--quant-kwargs", "calibration=self")
    assert result.returncode == 0, result.stdout
    assert {node for nodes in nodes_of(cluster.replicas()) for node in nodes} == set(ADDRESSES)
    caches = [cluster.folder / f"cache-{node}/quantmesh/calibration" for node in (0, 1)]
    # Both nodes have the statistics, but only the one that gathered them has a link to them.
    assert sorted(sum(path.is_symlink() for path in cache.iterdir()) for cache in caches) == [0, 1]
    first, second = (max(cluster.store(node).glob("*/rank-1.bin"), key=os.path.getmtime) for node in (0, 1))
    assert first.read_bytes() == second.read_bytes()


def test_a_job_applies_a_file_and_a_queue_reaches_rays_autoscaler(cluster, long_model):
    model = {"model": str(long_model), "served_model_name": "m", "max_replicas": 3, "max_num_seqs": 1, "threads": 2}
    file = cluster.folder / "mesh.yaml"
    file.write_text(json.dumps({"models": [model]}))
    assert "deploy m" in cluster.submit("apply", file).stdout
    ask = "from quantmesh import *; Client().generate('a', SamplingParams(n=3, max_tokens=90_000, ignore_eos=True))"
    with cluster.launch("python", "-c", ask) as client:
        try:
            wait_until(lambda: "pending placement groups" in cluster.ray_status())
            assert len(cluster.replicas()) == 3
        finally:
            client.terminate()
