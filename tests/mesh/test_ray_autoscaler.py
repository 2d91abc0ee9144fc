"""Ray's own autoscaler, whose nodes are processes in one network namespace. The head has no CPU to give."""

import json

import pytest

from tests.support.cluster import HEAD, has_namespaces, two_nodes
from tests.support.server import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_namespaces(), reason="it needs root and iproute2")]

# Ray's provider expects the head to have this id.
HEAD_ID = "f" * 51 + "00000"
WORKER = {"resources": {"CPU": 1, "TPU": 0, "object_store_memory": 100_000_000}, "node_config": {}, "max_workers": 2}
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "provider": {
        # With the type "fake_multinode", Ray would read a file of defaults that its wheel lacks.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": HEAD,
        "head_node_id": HEAD_ID,
        "launch_multiple": True,
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": WORKER | {"min_workers": 0},
    },
    "head_node_type": "ray.head.default",
    "upscaling_speed": 1,
    "auth": {},
    "docker": {},
    "file_mounts": {},
    **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
    **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
}
VARIABLES = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    **dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], HEAD_ID),
}


def test_nodes_come_with_a_queue_and_go_when_the_model_sleeps(long_model):
    with two_nodes() as cluster:
        file = cluster.folder / "autoscaler.json"
        file.write_text(json.dumps(CONFIG))
        cluster.start(0, 0, f"--autoscaling-config={file}", **VARIABLES)

        def nodes():
            active = cluster.ray_status().partition("Pending:")[0]
            return sum(int(line.split()[0]) for line in active.splitlines() if line.endswith(" worker"))

        options = ["--min-replicas", 0, "--max-replicas", 2, "--idle-timeout", 5, "--max-num-seqs", 1]
        result = cluster.run("quantmesh", "deploy", long_model, "--ray-address", HEAD, *options)
        assert result.returncode == 0, result.stderr
        ask = "from quantmesh import *; Client().generate('a', SamplingParams(n=2, max_tokens=90_000, ignore_eos=True))"
        with cluster.launch("python", "-c", ask) as client:
            try:
                wait_until(lambda: [replica["state"] for replica in cluster.replicas()] == ["ready"] * 2)
                assert nodes() == 2
            finally:
                client.terminate()
        wait_until(lambda: not cluster.replicas() and not nodes())
        assert cluster.complete()
