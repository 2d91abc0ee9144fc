"""`quantmesh pull`, from a Hub on loopback."""

import json
import subprocess
import sys

import pytest

from tests.support import command_line
from tests.support.hub import mock_hub
from tests.support.server import command, launch
from tests.support.traffic import connect


def pull(*arguments):
    return subprocess.run(command("pull", *arguments), capture_output=True, text=True)


def entries(store):
    return json.loads(command_line.output("store", "ls", "--json", "--store", store))["entries"]


def test_serve_neither_downloads_nor_converts_what_was_pulled(llama, tmp_path, monkeypatch):
    flags = ["owner/tiny", "--quantization", "int8", "--tensor-parallel-size", 2, "--store", tmp_path / "store"]
    with mock_hub({"owner/tiny": llama}) as (address, downloads):
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        first = pull(*flags)
        assert first.stdout.startswith("owner/tiny is now in the store: 1.")
        assert "Downloading: 5 of 5 MB" in first.stderr
        assert "Converting:" in first.stderr
        downloads.clear()
        again = pull(*flags)
        assert (again.stdout, again.stderr) == (first.stdout.replace("now", "already"), "")
        with launch(*flags) as server:
            assert connect(server.wait().url).completions.create(model="owner/tiny", prompt="The").choices
            assert "Converting" not in server.output
    assert (downloads, len(entries(tmp_path / "store"))) == ([], 1)


def test_it_needs_no_ray(llama, tmp_path):
    program = "import sys; sys.modules['ray'] = None; from quantmesh.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", program, "pull", llama, "--store", tmp_path], check=True)
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--store-max-bytes", 1000], "store"), (["--quantization", "int3"], "'int3' is not a method")],
)
def test_a_failure_is_one_line_and_leaves_no_entry(llama, tmp_path, flags, message):
    done = pull(llama, "--store", tmp_path, *flags)
    [line] = done.stderr.splitlines()
    assert (done.returncode, line[:7], message in line, entries(tmp_path)) == (1, "error: ", True, [])
