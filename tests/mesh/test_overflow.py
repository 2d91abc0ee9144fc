"""With default options, a model that does not fit /dev/shm, or the memory, is served from a disk."""

import json
import os
import subprocess

import pytest

from quantmesh import LLM, SamplingParams
from tests.support import command_line, tiny
from tests.support.cluster import has_namespaces
from tests.support.control_groups import forget_cached, has_control_groups, limited_memory, throttled_reads
from tests.support.server import command, launch_command
from tests.support.traffic import text

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="mounting needs root")


def with_shared_memory(size):
    """Gives a command that runs another with a /dev/shm of its own."""
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def overflow(tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTMESH_STORE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/quantmesh/overflow"


def expected_text(model, tmp_path, tokens=40):
    with LLM(model, store=tmp_path / "named") as llm:
        return llm.generate("The", SamplingParams(seed=1, max_tokens=tokens, ignore_eos=True))[0].outputs[0].text


def run(wrapper, *arguments):
    done = subprocess.run([*wrapper, *command(*arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done


def test_a_model_beyond_shared_memory_is_served_and_converted_once(tmp_path, overflow):
    model = tiny.save(tmp_path / "model", intermediate_size=8192, num_hidden_layers=8)
    small = with_shared_memory("160m")
    assert json.loads(run(small, "inspect", model, "--json").stdout)["residence"] == "cached_disk"
    assert json.loads(run(with_shared_memory("1g"), "inspect", model, "--json").stdout)["residence"] == "memory"

    with launch_command("serve", model, "--served-model-name", "m", wrapper=small) as server:
        assert f"so they are in {overflow}" in server.wait().output
        assert text(server.url) == expected_text(model, tmp_path)
    # Prompts stay in memory.
    [entry] = overflow.iterdir()
    assert "Converting" not in run(small, "run", model, "Hi", "--max-tokens", 1).stderr
    assert list(overflow.iterdir()) == [entry]
    assert entry.name[:12] in run(small, "store", "ls").stdout
    assert "Removed 1 entry" in run(small, "store", "prune").stdout


def test_inspect_counts_the_nodes(tmp_path):
    model = tiny.save(tmp_path / "model", num_hidden_layers=8)

    def inspect(size, *more):
        return command_line.output("inspect", model, "--store", tmp_path / "store", "--node-memory", size, *more)

    # Each layer has 2.2 MB, and a node gives the weights four fifths of its memory.
    assert [json.loads(inspect(size, "--json"))["nodes"] for size in ("1GiB", "12MB", "7MB", "1MB")] == [1, 2, 4, None]
    assert "with --pipeline-parallel-size 4" in inspect("7MB")
    assert "such as 64GiB" in command_line.error("inspect", model, "--node-memory", "much")


@pytest.mark.slow
@pytest.mark.skipif(not has_control_groups(), reason="it needs cgroups v1")
def test_a_model_beyond_the_memory_runs_from_a_disk(tmp_path):
    experts = {"num_local_experts": 32, "num_experts_per_tok": 2, "intermediate_size": 2048, "num_hidden_layers": 4}
    model = tiny.save(tmp_path / "model", model_type="mixtral", **experts)
    forget_cached(model / "model.safetensors")
    arguments = ["run", model, "Hi", "--max-tokens", 20, "--temperature", 0]
    with limited_memory(500 << 20) as limited:
        assert json.loads(run(limited, "inspect", model, "--json").stdout)["residence"] == "paged_disk"
        done = run(limited, *arguments)
    assert "steps read from that disk" in done.stderr
    assert done.stdout == command_line.output(*arguments, "--store", tmp_path / "named")


@pytest.mark.slow
@pytest.mark.skipif(not has_control_groups(), reason="it needs cgroups v1")
def test_a_slow_disk_ends_neither_a_load_nor_a_step(tmp_path, overflow):
    model = tiny.save(tmp_path / "model", intermediate_size=8192, num_hidden_layers=8)
    expected = expected_text(model, tmp_path)
    size = os.path.getsize(model / "model.safetensors")
    forget_cached(model / "model.safetensors")
    # Both the load and the first step take longer than the 60 s for which a load may be idle.
    with (
        throttled_reads(tmp_path, size // 70) as throttled,
        launch_command(
            "serve", model, "--served-model-name", "m", wrapper=[*throttled, *with_shared_memory("160m")]
        ) as server,
    ):
        server.wait()
        forget_cached(next(overflow.glob("*/rank-0.bin")))
        assert text(server.url) == expected
        assert server.replicas()[0]["restarts"] == 0
