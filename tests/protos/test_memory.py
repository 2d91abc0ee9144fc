"""The files are laid out as the kernel's documentation of each version of cgroups has them."""

import pytest

from quantmesh_protos.runtime import memory

MB = 1 << 20
V2 = {
    "self": "0::/system.slice/own.service\n",
    "system.slice/memory.max": f"{900 * MB}\n",
    "system.slice/memory.current": f"{800 * MB}\n",
    "system.slice/memory.stat": f"file {700 * MB}\nshmem {400 * MB}\nactive_file {100 * MB}\ninactive_file {200 * MB}",
    "system.slice/own.service/memory.max": "max\n",
    "system.slice/own.service/memory.events": "low 0\noom 9\noom_kill 7\n",
}
V1_CONTAINER = {
    "self": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "memory/memory.limit_in_bytes": f"{900 * MB}\n",
    "memory/memory.usage_in_bytes": f"{800 * MB}\n",
    "memory/memory.stat": f"total_shmem {400 * MB}\ntotal_active_file {100 * MB}\ntotal_inactive_file {200 * MB}\n",
    "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 7\n",
}


@pytest.mark.parametrize("files", [V2, V1_CONTAINER])
def test_a_control_group_bounds_the_memory_and_the_store_counts_against_it(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    assert (memory.measure(), memory.oom_kills()) == (memory.Memory(900 * MB, 400 * MB), 7)
