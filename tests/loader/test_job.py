"""A load's process that freezes, hangs or dies."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from quantmesh_loader import job as job_module
from quantmesh_loader import progress, watchdog
from quantmesh_loader.entries.store import Store
from quantmesh_loader.job import LoadJob
from quantmesh_protos.errors import InternalError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from tests.support import loading, tiny


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Options whose conversion lasts long enough to be interrupted."""
    model = tiny.save(tmp_path_factory.mktemp("slow"), hidden_size=1024, intermediate_size=4096)
    return ModelOptions(model=model, quantization="int4")


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(job_module, "_POLL_SECONDS", 0.05)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a job and gives it with its process, which first runs `code`."""
    others = set(psutil.Process().children())

    def start(options, code=""):
        with monkeypatch.context() as patch:
            if code:
                (tmp_path / "sitecustomize.py").write_text(code)
                patch.setenv("PYTHONPATH", str(tmp_path))
            job = LoadJob(options, str(tmp_path / "store"))
        [child] = set(psutil.Process().children()) - others
        return job, child

    return start


def assert_loads(model, store):
    with loading.entry(model, store) as entry:
        assert entry.path.parent == store
    assert not list(store.glob("*.partial"))


def test_a_frozen_load_is_killed_and_blocks_no_other(slow, llama, start, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_STOPPED_SECONDS", 0.1)
    job, child = start(slow)
    with job:
        next(job.events())
        child.suspend()
        with pytest.raises(InternalError, match="was frozen"):
            list(job.events())
        assert_loads(llama, tmp_path / "store")


def test_a_frozen_load_can_be_cancelled_and_leaves_nothing(slow, start, tmp_path):
    job, child = start(slow)
    with job:
        next(job.events())
        child.suspend()
    assert (child.is_running(), list((tmp_path / "store").iterdir())) == (False, [])


@pytest.mark.parametrize("kills", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_a_load_that_is_killed_or_cancelled_midway_leaks_nothing(slow, tmp_path, kills):
    (tmp_path / "notes").write_text("mine")
    other_children = set(psutil.Process().children())
    # One entry takes over half of this, so one leaked partial entry would leave no room for the next.
    limit = 25_000_000
    for is_killed in [True] * kills + [False]:
        with LoadJob(slow, str(tmp_path), limit) as job:
            assert next(job.events()).progress.total_bytes > limit / 2
            [child] = set(psutil.Process().children()) - other_children
            if is_killed:
                child.kill()
        assert [path.suffix for path in tmp_path.iterdir() if path.is_dir()] == [".partial"] * is_killed
    with LoadJob(slow, str(tmp_path), limit) as job:
        assert list(job.events())[-1].HasField("loaded")
    assert (len(list(tmp_path.iterdir())), (tmp_path / "notes").read_text()) == (2, "mine")


def test_a_load_that_ignores_its_cancellation_is_killed(slow, start, monkeypatch):
    monkeypatch.setattr(job_module, "_EXIT_SECONDS", 0.1)
    job, child = start(slow, "while True: pass")
    job.close()
    assert not child.is_running()


def test_a_frozen_load_whose_parent_is_killed_lets_go_of_the_store(slow, llama, tmp_path):
    script = f"""
from quantmesh_loader.job import LoadJob, ModelOptions
job = LoadJob(ModelOptions(model={slow.model!r}, quantization="int4"), {str(tmp_path)!r})
print(next(job.events()).progress.stage, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"convert\n"
        [child] = psutil.Process(parent.pid).children()
        child.suspend()
        parent.kill()
    assert_loads(llama, tmp_path)


@pytest.mark.parametrize(
    ("code", "limit"), [("import time; time.sleep(600)", "_IDLE_SECONDS"), ("while True: pass", "_BUSY_SECONDS")]
)
def test_a_load_that_makes_no_progress_is_killed(slow, start, monkeypatch, code, limit):
    monkeypatch.setattr(watchdog, limit, 0.2)
    job, _ = start(slow, code)
    with job, pytest.raises(InternalError, match="made no progress"):
        list(job.events())


def test_time_in_which_the_parent_was_stopped_is_no_hang(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watching = watchdog.Watchdog(child.pid)
        later = time.monotonic() + 3600
        monkeypatch.setattr(time, "monotonic", lambda: later)
        assert watching.check() is None


def test_waiting_behind_a_working_load_is_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.01)
    store = Store(str(tmp_path))
    heartbeats = threading.Semaphore(0)

    def wait_for_lock():
        with store.locked(lambda *_: heartbeats.release()):
            pass

    waiter = threading.Thread(target=wait_for_lock)
    with store.locked():
        (partial := tmp_path / f"{'a' * 32}.partial").mkdir()
        (partial / "rank-0.bin").touch()
        waiter.start()
        assert heartbeats.acquire(timeout=30)
        assert not heartbeats.acquire(timeout=0.2)
        os.utime(partial / "rank-0.bin", (1, 1))
        assert heartbeats.acquire(timeout=30)
    waiter.join()


def test_a_load_that_dies_has_its_last_output_in_the_error(slow, start):
    job, _ = start(slow, r"import os; os.write(2, b'noise\n' * 50_000 + b'libfoo.so is missing\n'); os._exit(3)")
    with job, pytest.raises(InternalError, match=r"status 3\. Its last output:\n(noise\n){7}libfoo.so is missing$"):
        list(job.events())


@pytest.mark.parametrize(("kills", "cause"), [(0, r"was ended by signal 9 \(Killed\)$"), (1, "for lack of memory$")])
def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(slow, start, monkeypatch, kills, cause):
    monkeypatch.setattr(memory, "oom_kills", iter([5, 5 + kills]).__next__)
    job, child = start(slow)
    child.send_signal(signal.SIGKILL)
    with job, pytest.raises(InternalError, match=cause):
        list(job.events())
