"""The examples in the last release's docs still work. They come from the repository's history."""

import functools
import subprocess
from pathlib import Path

import pytest

from quantmesh import LLM
from quantmesh.mesh.mesh_file import open_mesh_file
from tests.support import command_line

RELEASE = "a7afceb"

pytestmark = pytest.mark.slow


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=Path(__file__).parents[2], text=True)


@functools.cache
def blocks(language):
    names = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    pages = [git("show", f"{RELEASE}:{name}") for name in names if name.endswith(".md")]
    found = command_line.blocks(language, pages)
    assert found
    return found


def test_the_python_examples_run(capsys):
    for block in blocks("python"):
        exec(block, {})
        assert capsys.readouterr().out.strip(), block


def test_every_command_parses():
    commands = [arguments for block in blocks("sh") for arguments in command_line.commands(block)]
    assert len(commands) > 15
    for arguments in commands:
        command_line.parse(arguments)


def test_the_yaml_examples_load(llama, tmp_path):
    file = tmp_path / "example.yaml"
    for block in blocks("yaml"):
        file.write_text(block)
        if "models:" in block:
            assert open_mesh_file(file, {}).models
        else:
            LLM(llama, quantization="rtn", quant_kwargs=file).close()
