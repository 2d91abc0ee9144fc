"""A mesh on a user's own Ray cluster: two nodes with separate stores, and a replica that has a rank on each."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from quantmesh import LLM, SamplingParams
from tests.support.cluster import ADDRESSES, HEAD, has_namespaces, nodes_of, two_nodes
from tests.support.server import wait_until

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making network namespaces needs root and iproute2")


@pytest.fixture(scope="module")
def cluster(llama):
    """A Ray job has deployed `m` and ended. The head has CPUs for one rank, and a node joined for the other."""
    options = ["--served-model-name", "m", "--tensor-parallel-size", 2, "--threads", 2]
    with ThreadPoolExecutor() as pool, two_nodes() as cluster:
        cluster.start(0, cpus=3)
        job = pool.submit(cluster.submit, "deploy", llama, *options, "--placement-timeout", 300)
        # `ray status` is slow to start, so it is not asked before the mesh's services are there.
        wait_until(lambda: "ray::GatewayActor" in " ".join(cluster.actors(0)) or job.done(), pause=0.2)
        wait_until(lambda: "pending placement groups" in cluster.ray_status() or job.done())
        assert not job.done(), job.result().stdout
        cluster.start(1, cpus=2)
        assert job.result().returncode == 0, job.result().stdout
        yield cluster


@pytest.fixture(scope="module")
def expected(llama):
    with LLM(llama, tensor_parallel_size=2) as llm:
        return llm.generate("The", SamplingParams(seed=1))[0].outputs[0].token_ids


def test_a_node_that_joins_in_time_gets_a_rank_and_the_model_outlives_the_job(cluster, expected):
    assert nodes_of(cluster.replicas()) == [ADDRESSES]
    assert [len(list(cluster.store(node).iterdir())) for node in (0, 1)] == [1, 1]
    assert cluster.complete() == expected


def test_a_placement_that_cannot_be_met_fails_with_the_reason(cluster, llama):
    options = ["--served-model-name", "n", "--tensor-parallel-size", 2, "--placement-timeout", 1]
    result = cluster.run("quantmesh", "deploy", llama, "--ray-address", HEAD, *options)
    assert result.returncode == 1
    assert "it wants 2 x 1 CPU, and 1 of the cluster's 5 are free" in result.stderr


def test_a_replica_is_placed_again_when_a_node_is_lost(cluster, expected):
    cluster.stop(1)
    cluster.start(1, cpus=2)
    assert cluster.complete() == expected
    [replica] = cluster.replicas()
    assert (nodes_of([replica]), replica["restarts"]) == ([ADDRESSES], 1)


def test_workers_have_the_usual_priority(cluster):
    [replica] = cluster.replicas()
    assert {psutil.Process(rank["pid"]).nice() for rank in replica["ranks"]} == {psutil.Process().nice()}


def test_a_model_is_scaled_through_ray_and_an_idle_node_holds_no_actor(cluster):
    assert cluster.actors(1)
    # This variable is how a command in a Ray job finds its cluster.
    scaled = cluster.run("env", f"RAY_ADDRESS={HEAD}", "quantmesh", "scale", "m", "--replicas", 0)
    assert scaled.returncode == 0, scaled.stderr
    wait_until(lambda: not cluster.actors(1))
    assert cluster.run("quantmesh", "scale", "m", "--replicas", 1).returncode == 0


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
    assert "started without this --port, --max-queue-length, --api-key, and" in result.stderr


def test_a_running_controller_cannot_be_made_to_trust_remote_code(cluster):
    controller = ["quantmesh", "controller", "--ray-address", HEAD]
    assert cluster.run(*controller).stdout.startswith(f"Controller: {ADDRESSES[0]}:")
    assert "was started without --trust-remote-code" in cluster.run(*controller, "--trust-remote-code").stderr


def test_serve_on_a_cluster_takes_its_model_along_when_it_stops(cluster, llama):
    options = ["--served-model-name", "guest", "--ray-address", HEAD, "--port", 0, "--grpc-port", 0]
    with cluster.launch("quantmesh", "serve", llama, *options) as process:
        try:
            assert any(line.startswith("Serving guest") for line in process.stdout)
            assert "guest " in cluster.run("quantmesh", "status").stdout
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0
    assert [model["name"] for model in cluster.models()] == ["m"]
