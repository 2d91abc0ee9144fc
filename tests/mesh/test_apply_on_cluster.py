"""`apply` on a Ray cluster: beside a `serve` that runs the gateway, and then with the cluster's own gateway."""

import json
import signal

import pytest

from tests.support.cluster import HEAD, has_namespaces, two_nodes
from tests.support.server import wait_until

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making network namespaces needs root and iproute2")


@pytest.mark.slow
def test_a_changed_mesh_option_is_named_whoever_runs_the_gateway(llama):
    with two_nodes() as cluster:
        cluster.start(0, cpus=2)
        file = cluster.folder / "mesh.yaml"

        def write(model=llama, **mesh_options):
            file.write_text(json.dumps({"ray_address": HEAD, **mesh_options, "models": [str(model)]}))
            return file

        def refusal(*arguments):
            result = cluster.run("quantmesh", "apply", *arguments)
            assert result.returncode == 1, result.stdout
            return result.stderr

        assert "no such file" in refusal(write("absent.gguf"), "--dry-run")
        with cluster.launch("quantmesh", "serve", "--config", write()) as serve:
            try:
                assert any("curl" in line for line in serve.stdout)
                assert cluster.run("quantmesh", "apply", file).stdout == "Nothing to change\n"
                assert "another max_queue_length than" in refusal(write(max_queue_length=5))
                assert "send that SIGTERM" in cluster.run("quantmesh", "stop", "--ray-address", HEAD).stderr
            finally:
                serve.send_signal(signal.SIGINT)

        assert f"deploy {llama}" in cluster.run("quantmesh", "apply", write(api_key="a")).stdout
        assert "another api_key than" in refusal(write())

        def status_for(key):
            code = (
                f"import httpx; print(httpx.get('http://127.0.0.1:8000/v1/models', headers={{'x-api-key': '{key}'}}))"
            )
            return cluster.run("python", "-c", code).stdout.split("[")[-1][:3]

        assert "add the API key new" in cluster.run("quantmesh", "apply", write(api_key={"new": "b"})).stdout
        assert [status_for("a"), status_for("b")] == ["401", "200"]

        assert cluster.submit("stop").returncode == 0
        wait_until(lambda: not cluster.actors(0))
        assert "no mesh runs" in cluster.run("quantmesh", "status", "--ray-address", HEAD).stderr
        # The next mesh knows nothing of this one's options, keys and models.
        assert cluster.submit("deploy", llama, "--served-model-name", "next", "--max-queue-length", 5).returncode == 0
        assert [model["name"] for model in cluster.models()] == ["next"]
        assert status_for("any") == "200"
