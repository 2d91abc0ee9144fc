"""Whatever happens to the prefix cache's files ends in a miss, and never in a wrong token or a failed request."""

import fcntl
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantmesh_protos.options import StoreOptions
from quantmesh_protos.runtime import memory, prefix_files
from tests.support import loading, prefixes, tiny
from tests.support.families import MODELS

PROMPT = prefixes.prompt(150)
# The factors are keys and values, layers, the KV width, positions and float32's size.
FILE_BYTES = prefix_files.file_bytes(2 * 2 * 64 * 16 * 4)


@pytest.fixture(scope="module")
def expected(llama):
    return prefixes.ask(llama, None, PROMPT).tokens


def in_order(folder):
    """Lists one prompt's files from its first block to its last, which counts as used first."""
    return sorted(prefixes.block_files(folder), key=lambda file: -file.stat().st_mtime_ns)


def flip(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 1
    return changed


DAMAGES = {
    "a bit of its label": lambda data, _: flip(data, 0),
    "a bit of its values": lambda data, _: flip(data, 5000),
    "a bit of its checksum": lambda data, _: flip(data, -1),
    "cut": lambda data, _: data[:-100],
    "empty": lambda *_: b"",
    "zeros": lambda data, _: bytes(len(data)),
    "longer": lambda data, _: data + b"\0",
    "another block": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_written_again(llama, tmp_path, expected, damage):
    prefixes.ask(llama, tmp_path, PROMPT)
    files = in_order(tmp_path)
    files[4].write_bytes(DAMAGES[damage](files[4].read_bytes(), files[5].read_bytes()))
    assert prefixes.ask(llama, tmp_path, PROMPT) == (64, expected)
    assert prefixes.ask(llama, tmp_path, PROMPT) == (144, expected)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_the_loss_of_any_one_window_or_snapshot_changes_no_token(name, tmp_path):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    expected = prefixes.ask(model, tmp_path / "whole", PROMPT).tokens
    lengths = set()
    for index, file in enumerate(prefixes.block_files(tmp_path / "whole")):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        (folder / file.relative_to(tmp_path / "whole")).write_bytes(flip(file.read_bytes(), 1000))
        reply = prefixes.ask(model, folder, PROMPT)
        assert reply.tokens == expected
        lengths.add(reply.cached_tokens)
    assert len(lengths) > 1


def test_a_running_engine_mends_a_folder_that_was_removed(llama, tmp_path, expected):
    with prefixes.engine(llama, tmp_path) as engine:
        prefixes.reply(engine, PROMPT)
        engine.finish_saving()
        shutil.rmtree(tmp_path / "quantmesh-prefixes")
        prefixes.reply(engine, PROMPT)
    assert prefixes.ask(llama, tmp_path, PROMPT) == (144, expected)


def test_a_write_that_stops_halfway_leaves_nothing(llama, tmp_path, expected, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with prefixes.engine(llama, tmp_path) as engine:
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES // 2, limits[1]))
        try:
            reply = prefixes.reply(engine, PROMPT)
            engine.finish_saving()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert reply == (0, expected)
    assert list((tmp_path / "quantmesh-prefixes").iterdir()) == []
    assert caplog.text.count("cannot be written") == 1


def test_a_full_disk_costs_only_the_hits(llama, tmp_path, expected):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        with prefixes.engine(llama, tmp_path) as engine:
            prefixes.reply(engine, PROMPT[:40], max_tokens=1)
            engine.finish_saving()
            (tmp_path / "other").write_bytes(bytes(shutil.disk_usage(tmp_path).free))
            assert prefixes.reply(engine, PROMPT).tokens == expected
        cached_tokens, tokens = prefixes.ask(llama, tmp_path, PROMPT)
        assert cached_tokens <= 32
        assert tokens == expected
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_folder_that_cannot_be_used_gives_a_warning_and_fails_nothing(llama, tmp_path, expected):
    (tmp_path / "file").touch()
    with prefixes.engine(llama, tmp_path / "file") as engine:
        assert "the prefix cache cannot be kept in" in engine.notices[0]
        assert prefixes.reply(engine, PROMPT) == (0, expected)


def test_a_writer_that_hangs_holds_up_no_step_and_no_page_is_saved_under_an_old_key(llama, tmp_path):
    prompts = [prefixes.prompt(150, seed) for seed in range(5)]
    with prefixes.engine(llama, tmp_path, max_model_len=192) as engine:
        engine.limit_cache(12)
        descriptor = os.open(tmp_path / "quantmesh-prefixes", os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Each prompt overwrites the pages of the one before, while those still wait to be written.
        expected = [prefixes.reply(engine, tokens).tokens for tokens in prompts]
        prefixes.add(engine, "short", [5] * 9, max_tokens=2)
        engine.step()
        os.close(descriptor)
    replies = [prefixes.ask(llama, tmp_path, tokens) for tokens in prompts]
    assert [reply.tokens for reply in replies] == expected
    assert replies[-1].cached_tokens == 144


def test_writers_of_the_same_blocks_leave_one_whole_copy(llama, tmp_path, expected):
    loading.entry(llama).close()
    barrier = threading.Barrier(4)

    def write(_):
        with prefixes.engine(llama, tmp_path) as engine:
            barrier.wait()
            return prefixes.reply(engine, PROMPT).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(4))) == [expected] * 4
    assert prefixes.stored_bytes(tmp_path) == prefix_files.PrefixFolder(tmp_path).used_bytes() == 10 * FILE_BYTES
    assert prefixes.ask(llama, tmp_path, PROMPT) == (144, expected)


@pytest.mark.parametrize("kills", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_workers_that_are_killed_while_they_write_leave_no_wrong_block(name, tmp_path, kills):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    with loading.entry(model) as entry:
        command = [sys.executable, "-m", "tests.support.killed_writers", entry.path, tmp_path, str(kills)]
        statuses = json.loads(subprocess.check_output(command))
    assert statuses == [-signal.SIGKILL] * kills
    hits = set()
    with prefixes.engine(model, tmp_path) as restored, prefixes.engine(model, None) as cold:
        for seed in range(kills):
            tokens = prefixes.prompt(300, seed)
            reply = prefixes.reply(restored, tokens)
            assert reply.tokens == prefixes.reply(cold, tokens).tokens
            hits.add(reply.cached_tokens)
    assert len(hits) > 1


def test_only_the_owner_can_read_it(llama, tmp_path):
    (tmp_path / "quantmesh-prefixes").mkdir(mode=0o777)
    umask = os.umask(0)
    try:
        prefixes.ask(llama, tmp_path, PROMPT)
    finally:
        os.umask(umask)
    modes = {path.is_dir(): stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {True: 0o700, False: 0o600}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
def test_another_users_blocks_are_not_believed_and_their_folder_gets_none(llama, tmp_path):
    prefixes.ask(llama, tmp_path, PROMPT)
    for path in tmp_path.rglob("*"):
        os.chown(path, 12345, 12345)
    with prefixes.engine(llama, tmp_path) as engine:
        assert "it belongs to another user" in engine.notices[0]
        assert prefixes.reply(engine, PROMPT).cached_tokens == 0
    assert all(file.stat().st_uid == 12345 for file in tmp_path.rglob("*"))


def test_the_bound_holds_and_the_conversation_that_was_used_last_stays(llama, tmp_path):
    prompts = [prefixes.prompt(150, seed) for seed in range(3)]
    for index in (0, 1, 0, 2):
        prefixes.ask(llama, tmp_path, prompts[index], max_bytes=24 * FILE_BYTES)
        assert prefixes.stored_bytes(tmp_path) <= 24 * FILE_BYTES
    cached = [prefixes.ask(llama, tmp_path, tokens).cached_tokens for tokens in prompts]
    assert cached[0] == cached[2] == 144
    assert 0 < cached[1] <= 64


def test_a_prompt_beyond_the_bound_keeps_its_start(llama, tmp_path, expected):
    prefixes.ask(llama, tmp_path, PROMPT, max_bytes=5 * FILE_BYTES)
    assert prefixes.ask(llama, tmp_path, PROMPT) == (80, expected)


def test_a_bound_of_zero_keeps_nothing_and_reads_nothing(llama, tmp_path):
    prefixes.ask(llama, tmp_path, PROMPT, max_bytes=0)
    assert list(tmp_path.iterdir()) == []
    prefixes.ask(llama, tmp_path, PROMPT)
    assert prefixes.ask(llama, tmp_path, PROMPT, max_bytes=0).cached_tokens == 0


def test_in_memory_it_takes_a_quarter_of_the_room_and_gives_way_to_others(llama, tmp_path, monkeypatch):
    room = 32 * FILE_BYTES
    monkeypatch.setattr(memory, "is_tmpfs", lambda _: True)
    monkeypatch.setattr(memory, "measure", lambda: memory.Memory(room, room - prefixes.stored_bytes(tmp_path)))
    prefixes.ask(llama, tmp_path, PROMPT, kv_cache_memory_bytes=1 << 20)
    assert prefixes.stored_bytes(tmp_path) == 8 * FILE_BYTES
    room = 16 * FILE_BYTES
    assert prefix_files.WritableFolder(tmp_path, StoreOptions()).give_way() == prefixes.stored_bytes(tmp_path)
    assert prefixes.stored_bytes(tmp_path) == 3 * FILE_BYTES
