"""Messages to and from a child process, and each way in which it can end."""

import os
import select
import signal
import textwrap

import pytest

from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, Output

PREAMBLE = """
import os, signal, subprocess, sys, threading, time
from quantmesh_protos.runtime.child_process import ParentConnection
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a child whose module is the given code."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def start(code, *arguments, output=Output.CAPTURE):
        (tmp_path / "child_under_test.py").write_text(PREAMBLE + textwrap.dedent(code))
        return ChildProcess("child_under_test", *arguments, output=output)

    return start


def test_messages_of_any_size_arrive_whole_and_in_order_whatever_the_child_prints(start):
    code = """
        print("noise" * 100_000, flush=True)
        parent = ParentConnection()
        parent.send(sys.argv[1].encode())
        for message in parent:
            parent.send(message[::-1])
    """
    with start(code, "argument") as child:
        assert child.receive() == b"argument"
        for message in (b"", b"a\nb\0", os.urandom(3 << 20)):
            child.send(message)
            assert child.receive() == message[::-1]


def test_a_child_that_stops_inside_a_message_times_out_and_may_finish_it_later(start):
    code = """
        os.write(0, (0).to_bytes(8, "little") + (4).to_bytes(8, "little") + b"ha")
        os.read(0, 100)
        os.write(0, b"lf")
    """
    with start(code) as child:
        assert child.receive() == b""
        with pytest.raises(TimeoutError):
            child.receive(0.05)
        child.send(b"go on")
        assert child.receive() == b"half"


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("sys.exit(3)", 3, "ended with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "was ended by signal 9 (Killed)"),
    ],
)
def test_a_dead_child_gives_its_last_message_and_then_how_it_died(start, ending, status, cause):
    code = f"""
        ParentConnection().send(b"last")
        print("out", flush=True)
        print("err", file=sys.stderr)
        {ending}
    """
    with start(code) as child:
        assert child.wait() == status
        child.send(b"too late")
        assert child.receive() == b"last"
        with pytest.raises(ChildDiedError) as raised:
            child.receive()
    assert (raised.value.status, str(raised.value), raised.value.output) == (status, cause, b"out\nerr\n")


@pytest.mark.parametrize(
    ("output", "shown", "kept"),
    [
        (Output.INHERIT, ("out\n", "err\n"), b""),
        (Output.DISCARD, ("", ""), b""),
        (Output.CAPTURE, ("", ""), b"out\nerr\n"),
        (Output.CAPTURE_AND_ECHO, ("", "out\nerr\n"), b"out\nerr\n"),
    ],
)
def test_the_output_goes_where_it_is_asked_to(start, capfd, output, shown, kept):
    with start(r"os.write(1, b'out\n'); os.write(2, b'err\n')", output=output) as child, pytest.raises(ChildDiedError):
        child.receive()
    assert (tuple(capfd.readouterr()), child.output_tail) == (shown, kept)


def test_a_frozen_child_is_woken_to_clean_up_when_it_is_closed(start):
    code = """
        parent = ParentConnection()
        parent.on_hang_up(lambda: os._exit(7))
        parent.send(b"ready")
        threading.Event().wait()
    """
    child = start(code)
    child.receive()
    os.kill(child.pid, signal.SIGSTOP)
    child.close(grace_seconds=60)
    assert child.wait(0) == 7


def test_closing_kills_a_stubborn_child_and_what_it_started(start, tmp_path):
    # The grandchild is the only writer of this pipe, so the pipe ends when the grandchild does.
    os.mkfifo(pipe := tmp_path / "pipe")
    code = """
        with open(sys.argv[1], "w") as pipe:
            subprocess.Popen(["sleep", "600"], stdout=pipe)
        ParentConnection().send(b"started")
        time.sleep(600)
    """
    child = start(code, str(pipe))
    with pipe.open() as reader:
        child.receive()
        assert not select.select([reader], [], [], 0)[0]
        child.close(grace_seconds=0.05)
        assert child.wait(0) == -signal.SIGKILL
        assert select.select([reader], [], [], 60)[0]


def test_a_child_can_tell_that_its_parent_has_stopped_reading(start):
    code = """
        parent = ParentConnection()
        while parent.can_send():
            parent.send(b"progress")
    """
    with start(code) as child:
        assert child.wait(60) == 0
        assert child.receive() == b"progress"


def test_a_file_in_the_working_folder_shadows_no_module(start, tmp_path, monkeypatch):
    (working := tmp_path / "working").mkdir()
    (working / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(working)
    with start("import json; ParentConnection().send(json.dumps([1]).encode())") as child:
        assert child.receive() == b"[1]"
