"""The examples in the docs. Those that need a cluster, a GPU or a download are parsed, and the rest are run."""

import re
from pathlib import Path

import pytest

from quantmesh import LLM
from quantmesh.mesh.mesh_file import open_mesh_file
from tests.support import command_line, tiny
from tests.support.command_line import commands, parse
from tests.support.server import launch

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(language, pages=PAGES):
    return command_line.blocks(language, [page.read_text() for page in pages])


@pytest.mark.parametrize("block", blocks("python"), ids=lambda block: block.split("(")[0][-20:])
def test_python_examples_run(block, capsys):
    exec(block, {})
    assert capsys.readouterr().out.strip()


def test_every_command_parses():
    found = [arguments for block in blocks("sh") for arguments in commands(block)]
    assert len(found) > 15
    for arguments in found:
        parse(arguments)


def test_the_tools_of_the_formats_page_run(llama, tmp_path):
    (tmp_path / "sample.txt").write_text(tiny.PROSE)
    for arguments in commands(blocks("sh", [ROOT / "docs/formats.md"])[0]):
        local_arguments = [llama if word in ("MODEL", "owner/repo:Q4_K_M") else word for word in arguments]
        assert command_line.output(*local_arguments, cwd=tmp_path)


def test_the_first_steps_of_the_deploy_page_run(llama):
    serve, *others = commands(blocks("sh", [ROOT / "docs/deploy.md"])[0])
    assert open_mesh_file(ROOT / serve[-1], {}).models
    with launch(llama) as server:
        for arguments in others:
            assert server.wait().cli(*(llama if word == "model.gguf" else word for word in arguments))


def test_yaml_examples_load(llama, tmp_path):
    for block in blocks("yaml"):
        (file := tmp_path / "example.yaml").write_text(block)
        if "models:" in block:
            assert open_mesh_file(file, {}).models
        else:
            LLM(llama, quantization="rtn", quant_kwargs=file).close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall("^#+ (.*)", target.read_text(), re.M)
            ]
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
