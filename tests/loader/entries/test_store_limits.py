"""A load that finds no room names the limit that it met."""

import errno
import os
import shutil
import tempfile

import psutil
import pytest

from quantmesh_loader.entries.store import Store
from quantmesh_protos.errors import StoreFullError
from quantmesh_protos.runtime import memory
from tests.loader.entries.test_store_neighbours import load


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Store(folder)


def set_quota(monkeypatch, folder, size):
    """As on tmpfs, the quota does not show in the free space. Few kernels let a test mount a real one."""
    allocate = os.posix_fallocate

    def within_quota(descriptor, offset, length):
        if length + sum(file.stat().st_size for file in folder.glob("*/*")) > size:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        allocate(descriptor, offset, length)

    monkeypatch.setattr(os, "posix_fallocate", within_quota)


def test_a_cgroups_memory_limit_is_named(llama, in_memory, tmp_path, monkeypatch):
    files = {"self": "0::/\n", "memory.max": "900000000\n", "memory.current": "898000000\n", "memory.stat": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    with pytest.raises(StoreFullError, match=r"memory limit of 900,000,000 bytes.* 2,000,000 are free") as raised:
        load(llama, in_memory)
    assert "--shm-size" not in str(raised.value)


def test_a_machine_without_free_memory_is_named(llama, in_memory, monkeypatch):
    machine = psutil.virtual_memory()._replace(available=2_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    with pytest.raises(StoreFullError, match="this machine has too little") as raised:
        load(llama, in_memory)
    assert "--shm-size" not in str(raised.value)


def test_a_small_tmpfs_is_named(llama, in_memory, monkeypatch):
    usage = shutil.disk_usage(in_memory.path)._replace(free=2_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StoreFullError, match=r"tmpfs is too small.*--shm-size"):
        load(llama, in_memory)


def test_the_stores_own_bound_is_named(llama, tmp_path):
    with pytest.raises(StoreFullError, match="--store-max-bytes is 2,000,000"):
        load(llama, Store(str(tmp_path), max_bytes=2_000_000))


def test_a_quota_evicts_the_least_recently_used_entry(llama, in_memory, monkeypatch):
    stale = load(llama, in_memory, dtype="float16")
    recent = load(llama, in_memory, quantization="int8")
    os.utime(stale, (1, 1))
    set_quota(monkeypatch, in_memory.path, 8_000_000)
    new = load(llama, in_memory)
    assert set(in_memory.path.iterdir()) == {recent, new}


def test_a_quota_that_no_eviction_can_meet_is_named_and_evicts_nothing(llama, in_memory, monkeypatch):
    small = load(llama, in_memory, quantization="int8")
    set_quota(monkeypatch, in_memory.path, 3_000_000)
    with pytest.raises(StoreFullError, match=r"exceed your quota.*needs 5,\d+,\d+ bytes") as raised:
        load(llama, in_memory)
    assert "write to" not in str(raised.value)
    assert list(in_memory.path.iterdir()) == [small]
