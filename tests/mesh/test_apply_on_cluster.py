"""`apply` on a Ray cluster: beside a `serve` that runs the gateway, and then with the cluster's own gateway."""

import json
import signal

import pytest

from tests.support.cluster import HEAD, has_namespaces, two_nodes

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
                assert "another api_key than" in refusal(write(api_key="a"))
            finally:
                serve.send_signal(signal.SIGINT)

        assert f"deploy {llama}" in cluster.run("quantmesh", "apply", write(api_key="a")).stdout
        assert "another api_key than" in refusal(write(api_key="b"), "--dry-run")
        assert "another api_key than" in refusal(write())
