"""`quantmesh run`, through pipes and on a terminal."""

import contextlib
import os
import pty
import select
import stat
import subprocess

import psutil
import pytest
import transformers

from tests.support import command_line
from tests.support.server import command, wait_until

SETTINGS = ("--temperature", 0, "--dtype", "float32")
# The chat template runs in this child process, and there is no other.
SANDBOX = "quantmesh_gateway.text.sandbox_child"


@pytest.fixture(scope="module")
def expected(smol):
    """Gives transformers' greedy reply to a conversation."""
    pipeline = transformers.pipeline("text-generation", smol, dtype="float32")
    return lambda messages: pipeline(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]


def test_it_remembers_until_it_is_cleared(smol, expected):
    lines = ["What is the capital of France?", "And of Italy?", "/clear", "And of Italy?"]
    flags = (*SETTINGS, "--max-tokens", 12, "--system-prompt", "Be brief.")
    done = command_line.run("run", smol, *flags, stdin="\n".join(lines))
    assert done.returncode == 0, done.stderr
    system = {"role": "system", "content": "Be brief."}
    first = {"role": "user", "content": lines[0]}
    second = {"role": "user", "content": lines[1]}
    replies = [expected([system, first])]
    replies += [expected([system, first, replies[0], second]), expected([system, second])]
    assert replies[1] != replies[2]
    assert done.stdout == "".join(f"{reply['content']}\n" for reply in replies)
    assert done.stderr.count(" tokens/s") == 3


def test_a_prompt_is_answered_once_with_what_is_piped_in(smol, expected):
    arguments = command("run", smol, "Which city is this about?", *SETTINGS, "--max-tokens", 12)
    printed = subprocess.check_output(arguments, input="I love\nRome.", text=True)
    reply = expected([{"role": "user", "content": "Which city is this about?\n\nI love\nRome."}])
    assert printed == reply["content"] + "\n"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor = descriptor
        self.process = process
        self._unread = ""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def until(self, text):
        """Returns what is shown up to the next occurrence of a text."""

        def has_come():
            if select.select([self._descriptor], [], [], 0)[0]:
                self._unread += os.read(self._descriptor, 4096).decode(errors="replace")
            return text in self._unread

        wait_until(has_come)
        shown, _, self._unread = self._unread.partition(text)
        return shown


@contextlib.contextmanager
def terminal(*arguments):
    keyboard, device = pty.openpty()
    line = ["setsid", "--ctty", *command(*arguments)]
    with subprocess.Popen(
        line, stdin=device, stdout=device, stderr=device, env=os.environ | {"TERM": "xterm"}
    ) as process:
        try:
            yield Terminal(keyboard, process)
        finally:
            process.kill()
            os.close(device)
            os.close(keyboard)


def test_a_terminal_has_editing_history_and_ctrl_c(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with terminal("run", smol, *SETTINGS) as first:
        first.until("> ")
        assert [child.cmdline()[3] for child in psutil.Process(first.process.pid).children()] == [SANDBOX]
        first.type("a long story about a llama.\x01Write \n")  # Ctrl-A goes to the line's start.
        first.until("\n")
        story = first.until(",")
        first.type("\x03")
        assert int(first.until(" tokens,").rpartition("[")[2]) < 200
        first.until("> ")
        first.type("\x04")
        assert first.process.wait(60) == 0
    history = tmp_path / "quantmesh/history"
    assert (history.read_text(), stat.S_IMODE(history.stat().st_mode)) == ("Write a long story about a llama.\n", 0o600)
    with terminal("run", smol, *SETTINGS) as second:
        second.until("> ")
        second.type("\x1b[A\n")  # This is the up arrow.
        second.until("\n")
        assert second.until(",") == story
