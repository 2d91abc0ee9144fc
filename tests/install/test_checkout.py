"""`make install` in a fresh clone of the last commit, whose kernels then meet other processors."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from quantmesh_kernels import cpu

ROOT = Path(__file__).parents[2]
BEST = cpu.instruction_sets()[0]
ADVICE = "run `make install KERNELS=all`"

pytestmark = pytest.mark.skipif(BEST == "portable", reason="this processor has only one instruction set")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["make", "install"], cwd=folder, check=True)
    yield folder
    shutil.rmtree(folder)


def list_sets(clone, *emulator):
    program = "from quantmesh_kernels import cpu; print(*cpu.instruction_sets())"
    return subprocess.run([*emulator, ".venv/bin/python", "-c", program], cwd=clone, text=True, capture_output=True)


def test_it_compiles_only_the_best_set(clone):
    done = list_sets(clone)
    assert (done.stdout.split(), done.stderr) == (["amx", "avx512"] if BEST == "amx" else [BEST], "")


@pytest.mark.skipif(BEST == "neon" or not shutil.which("qemu-x86_64"), reason="it needs x86-64 and qemu-user")
def test_a_lesser_processor_is_told_what_to_run(clone):
    done = list_sets(clone, "qemu-x86_64", "-cpu", "Nehalem")
    assert done.returncode == 1
    assert f"this one's are portable: {ADVICE}" in done.stderr


def test_a_better_processor_runs_with_a_warning(clone):
    install = [".venv/bin/pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--editable", "."]
    subprocess.run(install, cwd=clone, env=os.environ | {"QUANTMESH_SETS": "portable"}, check=True)
    done = list_sets(clone)
    assert done.stdout.split() == ["portable"]
    assert f"this one's are {BEST.replace('amx', 'avx512')}: {ADVICE}" in done.stderr
