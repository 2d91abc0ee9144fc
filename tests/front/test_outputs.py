"""What `export`, `--save-plan` and calibration write: never over a user's file, and whole or not at all."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess

import pytest

from quantmesh import QuantmeshError
from quantmesh_loader import inspection
from quantmesh_loader.exporter.export import export
from quantmesh_loader.quant import statistics_cache
from quantmesh_protos.options import ModelOptions
from tests.support import command_line, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.server import command


def run_export(model, target, report=lambda *_: None):
    export(ModelOptions(model=model), target, report)


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@contextlib.contextmanager
def files_limited_to(size):
    """Makes the system refuse writes, as a full disk would, without the need for a mount."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("appears_later", [False, True])
def test_a_plan_replaces_no_file(llama, tmp_path, monkeypatch, appears_later):
    plan = tmp_path / "plan.yaml"
    inspect = inspection.inspect

    def inspect_while_the_user_writes(*arguments):
        assert appears_later, "the refusal should come before the work"
        plan.write_text("mine")
        return inspect(*arguments)

    monkeypatch.setattr(inspection, "inspect", inspect_while_the_user_writes)
    if not appears_later:
        plan.write_text("mine")
    error = command_line.error("inspect", llama, "--quantization", "auto", "--save-plan", plan)
    assert re.search(r"plan\.yaml (exists|appeared)", error)
    assert (contents(tmp_path), plan.read_text()) == (["plan.yaml"], "mine")


@pytest.mark.parametrize(
    ("target", "appears", "is_empty_folder"),
    [
        ("a.gguf", "a.gguf", False),
        ("out", "out", False),
        ("out", "out/config.json", False),
        ("out", "out/config.json", True),
    ],
)
def test_what_appears_at_the_target_during_an_export_is_kept(llama, tmp_path, target, appears, is_empty_folder):
    users_file = tmp_path / appears
    if is_empty_folder:
        (tmp_path / target).mkdir()

    def write_meanwhile(stage, *_):
        if stage == "convert":
            users_file.parent.mkdir(exist_ok=True)
            users_file.write_text("mine")

    with pytest.raises(QuantmeshError, match="appeared while"):
        run_export(llama, tmp_path / target, write_meanwhile)
    assert (contents(tmp_path), users_file.read_text()) == (sorted({target, appears}), "mine")


def test_an_empty_folder_is_filled_and_not_replaced(llama, tmp_path):
    (target := tmp_path / "out").mkdir(mode=0o710)
    before = target.stat()
    run_export(llama, target)
    assert (target.stat().st_ino, target.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(target.glob(".*"))
    assert relative_error(loading.logits(target, **EXACT), tiny.logits(llama)) < MATCH


@pytest.mark.parametrize("room", [4000, 1_000_000])
@pytest.mark.parametrize("target", ["new/out", "new/out.gguf"])
def test_an_export_without_room_says_so_and_leaves_nothing(llama, tmp_path, target, room):
    with pytest.raises(QuantmeshError, match=f"{target} cannot be written: File too large"), files_limited_to(room):
        run_export(llama, tmp_path / target)
    assert not contents(tmp_path)


@pytest.mark.parametrize("from_text", [False, True])
def test_calibration_without_room_says_so_and_leaves_nothing(llama, tmp_path, monkeypatch, from_text):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (text := tmp_path / "text.txt").write_text(tiny.PROSE)
    given = {"calibration": str(text) if from_text else "self"}
    message = r"calibration.* cannot be written.*XDG_CACHE_HOME"
    with pytest.raises(QuantmeshError, match=message) as raised, files_limited_to(100_000):
        loading.entry(llama, quantization="int4", quant_kwargs=given)
    assert "--store" not in str(raised.value)
    assert not contents(statistics_cache.root())


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() or not shutil.which("unshare"), reason="needs root, to mount a small file system")
@pytest.mark.parametrize(
    ("room", "arguments"),
    [
        ("4k", ["export", "disk/out.gguf"]),
        ("1m", ["export", "disk/out.gguf"]),
        ("1m", ["export", "disk"]),
        ("1m", ["pull", "--quantization", "int4", "--quant-kwargs", "calibration=self"]),
        ("4m", ["pull", "--quantization", "int4", "--quant-kwargs", "calibration=self"]),
    ],
)
def test_a_really_full_disk_gives_one_sentence(llama, tmp_path, room, arguments):
    shell = f'mkdir disk && mount -t tmpfs -o size={room} none disk && "$@"; find disk -type f -o -name "*.partial"'
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", shell, "sh", *command(arguments[0], llama, *arguments[1:])],
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "disk")},
        capture_output=True,
        text=True,
    )
    [said] = [line for line in done.stderr.splitlines() if not line.startswith(("Converting", "Calibrating"))]
    assert "cannot be written: No space left" in said or "cannot be written: there is no room" in said
    assert not done.stdout


@pytest.mark.slow
def test_an_export_that_is_terminated_leaves_nothing(tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
    (target := tmp_path / "out").mkdir()
    arguments = command("export", model, target, "--quantization", "int4")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Converting")
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not contents(target)
