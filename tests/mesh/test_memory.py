"""A mesh in a container whose control group is a folder that the test writes."""

import pytest

from tests.support import tiny
from tests.support.cluster import has_namespaces
from tests.support.server import launch_command, wait_until
from tests.support.traffic import LONG, disturbed, text

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making namespaces needs root")

MB = 1 << 20
CONTEXT = 1 << 20
# A token has keys and values in each of 2 layers, and each of those is 64 floats.
TOKEN_BYTES = 2 * 2 * 64 * 4
PAGE_TOKENS = 16


def write_group(folder, used, oom_kills=0):
    """Writes the files of both cgroup versions, since this machine decides which are read. The limit is 4,096 MB."""
    counters = "".join(f"{prefix}{kind}active_file 0\n" for prefix in ("", "total_") for kind in ("", "in"))
    files = {
        ("memory.max", "memory/memory.limit_in_bytes"): 4096 * MB,
        ("memory.current", "memory/memory.usage_in_bytes"): used * MB,
        ("memory.stat", "memory/memory.stat"): counters.strip(),
        ("memory.events", "memory/memory.oom_control"): f"oom_kill {oom_kills}",
    }
    (folder / "memory").mkdir(exist_ok=True)
    for names, content in files.items():
        for name in names:
            (folder / "new").write_text(f"{content}\n")
            (folder / "new").rename(folder / name)


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cgroup")
    write_group(folder, used=1024)
    return folder


@pytest.fixture(scope="module")
def server(group, tmp_path_factory):
    model = tiny.save(tmp_path_factory.mktemp("vast"), max_position_embeddings=CONTEXT)
    contained = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /sys/fs/cgroup && exec "$@"', group]
    with launch_command("serve", model, "--served-model-name", "m", "--threads", 1, wrapper=contained) as launched:
        yield launched.wait()


def context(server):
    return server.get("/v1/models/m").json()["max_model_len"]


def budget(server):
    """Gives the size of all the replicas' KV caches together, in MB."""
    pages = sum(server.load_of(worker).total_pages for worker in server.workers())
    return pages * PAGE_TOKENS * TOKEN_BYTES // MB


def test_replicas_share_half_of_what_the_container_has_left(server):
    wait_until(lambda: budget(server) == 1536)
    assert context(server) == CONTEXT
    server.cli("scale", "m", "--replicas", 2)
    wait_until(lambda: budget(server) == 1536)
    assert context(server) == 768 * MB // TOKEN_BYTES
    assert "is cut, for lack of memory, from 1,048,576 to 786,432 tokens" in server.output
    server.cli("scale", "m", "--replicas", 1)
    assert context(server) == CONTEXT


def test_a_context_that_a_restart_had_to_cut_is_announced_and_comes_back(server, group):
    whole = text(server.url, LONG)
    victim = server.worker

    def run_out_of_memory():
        # The kernel counts a kill only once the process can no longer answer.
        victim.suspend()
        write_group(group, used=3596, oom_kills=1)
        victim.kill()

    assert disturbed(server.url, LONG, run_out_of_memory) == whole
    assert context(server) == 256_000
    assert "from 1,048,576 to 256,000 tokens" in server.output
    refused = server.post("/v1/completions", json={"model": "m", "prompt": [5] * 256_000})
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    cause = f"rank 0 (pid {victim.pid}) was killed for lack of memory"
    wait_until(lambda: server.replicas()[0]["last_restart_cause"] == cause and cause in server.output)

    write_group(group, used=1024, oom_kills=1)
    wait_until(lambda: context(server) == CONTEXT)
    assert "has grown from 256,000 to 1,048,576 tokens" in server.output
