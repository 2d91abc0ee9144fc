"""`ray job submit`, on two Ray nodes with separate stores. Each test goes on from the one before."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from quantmesh import LLM, SamplingParams
from tests.support import tiny
from tests.support.cluster import ADDRESSES, HEAD, has_namespaces, two_nodes
from tests.support.server import wait_until

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making network namespaces needs root and iproute2")


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as nodes:
        nodes.start(0, cpus=3)
        yield nodes


@pytest.fixture(scope="module")
def expected(llama):
    with LLM(llama, tensor_parallel_size=2) as llm:
        return llm.generate("The", SamplingParams(seed=1))[0].outputs[0].token_ids


def deploy(cluster, model, *more):
    return cluster.submit(
        "deploy", model, "--served-model-name", "m", "--replicas", 2, "--tensor-parallel-size", 2, *more
    )


def undeploy_all(cluster):
    for each in json.loads(cluster.run("quantmesh", "status", "--json").stdout or '{"models": []}')["models"]:
        cluster.run("quantmesh", "undeploy", each["name"])


def nodes_of(replicas):
    return sorted(
        sorted(rank["node"] for rank in replica["ranks"]) for replica in replicas if replica["state"] == "ready"
    )


def test_m7_a_placement_that_cannot_be_met_fails_the_job_with_the_reason(cluster, llama):
    result = deploy(cluster, llama, "--placement-timeout", 2)
    assert result.returncode != 0
    assert "it wants 2 x 1 CPU, and 1 of the cluster's 3 are free" in result.stdout, result.stdout + result.stderr


def test_m7_a_node_that_joins_in_time_gets_a_rank_and_the_model_outlives_the_job(cluster, llama, expected):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(deploy, cluster, llama)
        wait_until(
            lambda: "pending placement groups" in cluster.run("ray", "status", "--address", HEAD).stdout or job.done()
        )
        cluster.start(1, cpus=1)
        assert job.result().returncode == 0, job.result().stdout
    assert nodes_of(cluster.replicas()) == [ADDRESSES[:1] * 2, ADDRESSES]
    assert [len(list(cluster.store(node).iterdir())) for node in (0, 1)] == [1, 1]
    assert cluster.complete() == expected


def test_a_job_scales_it(cluster):
    assert cluster.submit("scale", "m", "--replicas", 1).returncode == 0
    assert len(cluster.replicas()) == 1


def test_a_replica_across_nodes_answers_and_is_placed_again_when_a_node_is_lost(cluster, llama, expected):
    # Two CPUs for each rank: the head has room for only one.
    assert cluster.run("quantmesh", "undeploy", "m").returncode == 0
    cluster.stop(1)
    cluster.start(1, cpus=2)
    result = cluster.run("quantmesh", "deploy", llama, "--tensor-parallel-size", 2, "--threads", 2)
    assert result.returncode == 0, result.stderr
    assert (nodes_of(cluster.replicas()), cluster.complete()) == ([ADDRESSES], expected)

    cluster.stop(1)
    cluster.start(1, cpus=2)
    assert cluster.complete() == expected
    [replica] = cluster.replicas()
    assert (nodes_of([replica]), replica["restarts"]) == ([ADDRESSES], 1)


def test_workers_have_the_usual_priority_and_an_idle_node_holds_no_actor(cluster, llama):
    [replica] = cluster.replicas()
    assert {psutil.Process(rank["pid"]).nice() for rank in replica["ranks"]} == {psutil.Process().nice()}
    assert cluster.actors(1)
    assert cluster.run("quantmesh", "scale", llama, "--replicas", 0).returncode == 0
    wait_until(lambda: not cluster.actors(1))
    assert cluster.run("quantmesh", "scale", llama, "--replicas", 1).returncode == 0


def test_admin_needs_its_own_key_from_another_machine(cluster):
    def status(*flags):
        return cluster.run("quantmesh", "status", "--address", f"{ADDRESSES[0]}:50060", *flags, node=1)

    gateway = ["quantmesh", "gateway", "--ray-address", HEAD, "--host", ADDRESSES[0], "--port", 0, "--grpc-port", 50060]
    with cluster.launch(*gateway, "--api-key", "user", "--admin-key", "admin") as process:
        try:
            assert process.stdout.readline()
            assert "admin key is missing or wrong" in status("--admin-key", "user").stderr
            assert "ready" in status("--admin-key", "admin").stdout
        finally:
            process.terminate()
            process.communicate()


def test_an_option_that_the_running_gateway_lacks_is_not_dropped_in_silence(cluster, llama):
    given = ["--api-key", "k", "--port", 8001, "--grpc-port", 50051, "--max-queue-length", 9]
    result = cluster.run("quantmesh", "deploy", llama, "--ray-address", HEAD, *given)
    assert "started without this --port, --api-key, --max-queue-length, and" in result.stderr


def test_a_running_controller_cannot_be_made_to_trust_remote_code(cluster):
    assert cluster.run("quantmesh", "controller", "--ray-address", HEAD).stdout.startswith(
        f"Controller: {ADDRESSES[0]}:"
    )
    assert (
        "was started without --trust-remote-code"
        in cluster.run("quantmesh", "controller", "--ray-address", HEAD, "--trust-remote-code").stderr
    )


def test_serve_on_a_cluster_takes_its_model_along_when_it_stops(cluster, llama):
    command = [
        "quantmesh",
        "serve",
        llama,
        "--served-model-name",
        "own",
        "--ray-address",
        HEAD,
        "--port",
        0,
        "--grpc-port",
        0,
    ]
    with cluster.launch(*command) as process:
        assert any(line.startswith("Serving own") for line in process.stdout)
        assert "own " in cluster.run("quantmesh", "status").stdout
        process.terminate()
        process.communicate()
    assert process.returncode == 0
    assert "own " not in cluster.run("quantmesh", "status").stdout


@pytest.mark.slow
def test_one_node_calibrates_for_all(cluster, tmp_path):
    model = tiny.save(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    undeploy_all(cluster)
    if 1 not in cluster._nodes:
        cluster.start(1, cpus=1)
    result = deploy(cluster, model, "--quantization", "int4", "--quant-kwargs", "calibration=self")
    assert result.returncode == 0, result.stdout
    assert {node for nodes in nodes_of(cluster.replicas()) for node in nodes} == set(ADDRESSES)
    caches = [cluster.folder / f"cache-{node}/quantmesh/calibration" for node in (0, 1)]
    # Both nodes have the statistics, but only the one that gathered them has a link to them.
    assert sorted(sum(path.is_symlink() for path in cache.iterdir()) for cache in caches) == [0, 1]
    first, second = (max(cluster.store(node).glob("*/rank-1.bin"), key=os.path.getmtime) for node in (0, 1))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_a_job_applies_a_file_and_a_queue_reaches_rays_autoscaler(cluster, long_model):
    model = {"model": str(long_model), "served_model_name": "m", "max_replicas": 3, "max_num_seqs": 1, "threads": 2}
    (file := cluster.folder / "mesh.yaml").write_text(json.dumps({"models": [model]}))
    undeploy_all(cluster)
    assert "deploy m" in cluster.submit("apply", file).stdout
    ask = "from quantmesh import *; Client().generate('a', SamplingParams(n=3, max_tokens=90_000, ignore_eos=True))"
    with cluster.launch("python", "-c", ask) as client:
        try:
            wait_until(lambda: "pending placement groups" in cluster.run("ray", "status", "--address", HEAD).stdout)
            assert len(cluster.replicas()) == 3
        finally:
            client.terminate()
