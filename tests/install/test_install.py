"""Installs quantmesh outside the checkout in three ways, and uses each as a user who is not root."""

import json
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest

from quantmesh import LLM, SamplingParams
from tests.support.gguf_export import Type, export

ROOT = Path(__file__).parents[2]
NOBODY = 65534
PACKAGES = ["quantmesh", *(f"quantmesh_{name}" for name in ("protos", "kernels", "loader", "infer", "gateway"))]


@pytest.fixture(scope="module")
def workspace(llama):
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="qm-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        subprocess.run([os.environ["QUANTMESH_TEST_PYTHON"], "-m", "venv", folder / "env"], check=True)
        [torch] = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch==")]
        pip(folder, "install", "build", torch)
        variables = os.environ | {"QUANTMESH_EMULATE_AVX512": "OFF"}
        subprocess.run([folder / "env/bin/python", "-m", "build", "--outdir", folder, ROOT], check=True, env=variables)
        export(llama, folder / "model.gguf", Type.Q4_0)
        shutil.copy(Path(__file__).with_name("use.py"), folder)
        yield folder


def pip(workspace, *arguments):
    subprocess.run([workspace / "env/bin/pip", "--quiet", *arguments], check=True, cwd=workspace)


def test_the_wheel_has_the_protos_the_type_markers_and_the_licence(workspace):
    names = zipfile.ZipFile(next(workspace.glob("*.whl"))).namelist()
    assert {"quantmesh_protos/v1/inference.proto", "quantmesh_protos/v1/admin.proto"} <= set(names)
    assert {f"quantmesh_gateway/api/page/{name}" for name in ("index.html", "app.js", "style.css")} <= set(names)
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == set(PACKAGES)
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("way", ["*.whl", "*.tar.gz", "git"])
def test_an_install_serves_scales_and_generates(workspace, way):
    pip(workspace, "uninstall", "--yes", "quantmesh")
    pip(workspace, "install", "--no-cache-dir", f"git+file://{ROOT}" if way == "git" else next(workspace.glob(way)))
    home = Path(tempfile.mkdtemp(dir=workspace, prefix=""))
    os.chown(home, NOBODY, NOBODY)
    isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env", "-i", "PYTHONUNBUFFERED=1"]
    user += [f"HOME={home}", f"PATH={workspace}/env/bin:/usr/bin:/bin", f"QUANTMESH_STORE={home}/store"]
    printed = subprocess.check_output(
        [*isolated, *user, "python", workspace / "use.py", workspace / "model.gguf"], cwd=home
    )
    with LLM(workspace / "model.gguf") as llm:
        expected = llm.generate("The", SamplingParams(temperature=0))[0].outputs[0].text
    assert json.loads(printed.splitlines()[-1]) == {"texts": [expected] * 5, "states": ["ready"] * 2}


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")
@pytest.mark.parametrize(("processor", "best"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_it_runs_on_a_processor_without_avx512(workspace, processor, best):
    program = (
        "import numpy as np; from quantmesh_kernels import cpu, packing, weight as w;"
        "matrix = w.QuantWeight(np.ones((1, 32), np.uint8), 4, (w.Grouped(np.ones((1, 1), np.float16), 32),));"
        "print(cpu.instruction_sets()[0], cpu.Products(2).compile(packing.pack(matrix))(np.full((1, 32), 127, 'f')))"
    )
    command = ["qemu-x86_64", "-cpu", processor, workspace / "env/bin/python", "-c", program]
    assert subprocess.check_output(command, cwd=workspace, text=True).split() == [best, "[[4064.]]"]
