"""Parses a command line as `quantmesh` does, and runs nothing."""

import re
import shlex

from quantmesh.cli import app as cli


def parse(arguments):
    """The values that the line gives its command, by name."""
    each, line = cli.prepare(arguments)
    assert not line.refusals
    rest = list(line.arguments)
    while hasattr(each, "commands"):
        each = each.commands[rest.pop(0)]
    context = each.make_context("quantmesh", rest)
    is_given = {name for name in context.params if context.get_parameter_source(name).name == "COMMANDLINE"}
    return {name: value for name, value in context.params.items() if name in is_given}


def blocks(language, texts):
    """The code blocks of Markdown texts."""
    return [block for text in texts for block in re.findall(f"```{language}\n(.*?)```", text, re.S)]


def commands(block):
    """The arguments of each `quantmesh` command."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [
        words[len(words) - words[::-1].index("quantmesh") :]
        for words in lines
        if "quantmesh" in words and words[0] != "vllm"
    ]
