"""The `quantmesh` command in the test's own process, which saves the second that a child takes to start."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
from unittest import mock

from quantmesh.cli import app as cli


def run(*arguments, cwd=".", stdin=""):
    """Runs a command, and gives its status and output as `subprocess.run` would.

    It replaces the standard streams, so only one thread may call it at a time. A command that starts or joins Ray
    needs a process of its own.
    """
    words = [str(argument) for argument in arguments]
    stdout = io.StringIO()
    stderr = io.StringIO()
    status = 0
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        mock.patch.object(sys, "stdin", io.StringIO(stdin)),
    ):
        try:
            cli.run(words)
        except SystemExit as ending:
            status = ending.code or 0
    if isinstance(status, str):
        # Python prints a message that is given to `sys.exit`, and exits with status 1.
        print(status, file=stderr)
        status = 1
    return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def output(*arguments, **options):
    """Runs a command that must succeed, and gives its standard output."""
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def error(*arguments, **options):
    """Runs a command that must fail with status 1, and gives its standard error."""
    result = run(*arguments, **options)
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stderr


def parse(arguments):
    """Gives the values that a line passes to its command, by name, and runs nothing."""
    command, line = cli.prepare(arguments)
    assert not line.refusals
    rest = list(line.arguments)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    context = command.make_context("quantmesh", rest)
    given = {name for name in context.params if context.get_parameter_source(name).name == "COMMANDLINE"}
    return {name: value for name, value in context.params.items() if name in given}


def blocks(language, texts):
    """Gives the code blocks of Markdown texts."""
    return [block for text in texts for block in re.findall(f"```{language}\n(.*?)```", text, re.S)]


def commands(block):
    """Gives the arguments of each `quantmesh` command in a block of shell code."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [
        words[len(words) - words[::-1].index("quantmesh") :]
        for words in lines
        if "quantmesh" in words and words[0] != "vllm"
    ]
