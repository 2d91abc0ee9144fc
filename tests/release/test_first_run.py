"""What make says to a machine that lacks something, and what it chooses to compile. Nothing is installed here."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from scripts import prerequisites

ROOT = Path(__file__).parents[2]
VERSION = "python{}.{}".format(*sys.version_info)
PYTHON = Path(sys.executable).resolve()


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("kernels/csrc", "scripts"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Makefile", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


def make(checkout, *arguments, **variables):
    """Runs make without the variables of the make that runs the tests."""
    environment = {name: os.environ[name] for name in ("PATH", "CXX", "LD_LIBRARY_PATH") if name in os.environ}
    command = ["make", f"PYTHON={PYTHON}", *arguments]
    return subprocess.run(command, cwd=checkout, env=environment | variables, text=True, capture_output=True)


def complaints(checkout, *arguments, **variables):
    done = make(checkout, "serve", *arguments, **variables)
    assert done.returncode != 0
    assert not (checkout / ".venv").exists()
    return [line for line in (done.stdout + done.stderr).splitlines() if not line.startswith("make:")]


def test_a_missing_compiler_gets_one_line(checkout):
    [line] = complaints(checkout, "CXX=no-such-g++")
    assert "no-such-g++ is missing: install g++" in line


def test_a_compiler_without_cxx20_gets_one_line(checkout, tmp_path):
    (compiler := tmp_path / "old-g++").write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -std=c++17\n')
    compiler.chmod(0o755)
    [line] = complaints(checkout, CXX=str(compiler))
    assert "install g++ 11 or later" in line


def test_a_missing_python_gets_one_line(checkout):
    assert complaints(checkout, "PYTHON=no-such-python") == [
        "no-such-python is missing: install python3, or set PYTHON"
    ]


def test_a_python_without_headers_or_ensurepip_gets_a_line_for_each(checkout, tmp_path):
    library = Path(sysconfig.get_path("stdlib"))
    bare_library = tmp_path / "python" / library.relative_to(sys.base_prefix)
    bare_library.mkdir(parents=True)
    for module in library.iterdir():
        if module.name != "ensurepip":
            (bare_library / module.name).symlink_to(module)
    headers, venv = complaints(checkout, PYTHONHOME=str(tmp_path / "python"))
    assert f"install {VERSION}-dev" in headers
    assert f"install {VERSION}-venv" in venv


def test_pip_names_a_missing_compiler_too(checkout):
    for name in ("README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "."]
    variables = os.environ | {"CXX": "no-such-g++", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=checkout, env=variables, text=True, capture_output=True)
    assert done.returncode != 0
    assert "no-such-g++ is missing: install g++" in done.stdout + done.stderr


@pytest.mark.parametrize(("setting", "values"), [("TORCH=gpu", "cpu or unset"), ("KERNELS=avx2", "best or all")])
def test_a_wrong_setting_is_refused(checkout, setting, values):
    [line] = complaints(checkout, setting)
    assert values in line


def test_pip_and_make_take_the_same_pythons():
    oldest = prerequisites.OLDEST[1]
    newest = prerequisites.NEWEST[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">=3.{oldest},<3.{newest + 1}"
    assert f"Python 3.{oldest} to 3.{newest}" in (ROOT / "README.md").read_text()


def compiles(checkout, *arguments, **variables):
    """Returns the patterns of the instruction sets that make would compile, and leaves its stamps as if it had."""
    (checkout / ".venv/llama.cpp").mkdir(parents=True, exist_ok=True)
    plan = make(checkout, "--dry-run", *arguments, **variables)
    assert plan.returncode == 0, plan.stderr
    lines = plan.stdout.splitlines()
    for line in lines:
        if line.startswith(("touch .venv/", "rm -f .venv/")):
            subprocess.run(line, shell=True, cwd=checkout, check=True)
    return [line.split("'")[1] for line in lines if line.startswith("QUANTMESH_SETS=")]


def test_serving_compiles_one_set_and_again_on_another_processor(checkout):
    assert compiles(checkout, "serve") == ["best"]
    assert compiles(checkout, "serve") == []
    assert compiles(checkout, "serve", "PROCESSOR=another") == ["best"]
    assert compiles(checkout, "serve") == ["best"]


def test_the_checks_compile_every_set_once_and_serving_keeps_them(checkout):
    assert compiles(checkout, "install", "lint", "test") == [".*"]
    assert compiles(checkout, "serve", "PROCESSOR=another") == []


@pytest.mark.parametrize(
    ("arguments", "variables"), [(["test"], {}), (["serve", "KERNELS=all"], {}), (["serve"], {"QUANTMESH_ISA": "avx2"})]
)
def test_the_other_sets_are_compiled_when_they_are_wanted(checkout, arguments, variables):
    assert compiles(checkout, "serve") == ["best"]
    assert compiles(checkout, *arguments, **variables) == [".*"]
