import pytest
import yaml

from quantmesh import LLM, LoRARequest, SamplingParams
from tests.support import adapters
from tests.support.server import launch_command
from tests.support.traffic import LONG


@pytest.fixture(scope="package")
def files(long_model, tmp_path_factory):
    """A folder with two adapters, `a` and `b`."""
    folder = tmp_path_factory.mktemp("shared")
    for seed, name in enumerate("ab"):
        adapters.save(long_model, folder / name, seed)
    return folder


@pytest.fixture(scope="package")
def mesh_file(long_model, files):
    busy = {"served_model_name": "m", "threads": 1, "lora_modules": {"a": str(files / "a")}}
    rare = {"served_model_name": "rare", "min_replicas": 0, "idle_timeout": 1, "max_num_seqs": 1}
    path = files / "mesh.yaml"
    path.write_text(yaml.safe_dump({"models": [{"model": str(long_model), **options} for options in (busy, rare)]}))
    return path


@pytest.fixture(scope="package")
def mesh(mesh_file):
    with launch_command("serve", "--config", mesh_file) as launched:
        yield launched.wait()


@pytest.fixture
def server(mesh):
    """The mesh, for one test. The models and adapters that the test adds are removed afterwards."""
    before = mesh.listed()
    yield mesh
    for name, base in mesh.listed().items():
        if name not in before:
            mesh.cli("unload-adapter" if base else "undeploy", name)


@pytest.fixture
def restore_options(server, mesh_file):
    """Applies the mesh's file after a test that changes the models in it."""
    yield
    server.cli("apply", mesh_file, "--prune")


@pytest.fixture(scope="package")
def texts(long_model, files):
    """The long text that `LLM` gives without an adapter, as `m`, and under each adapter."""
    params = SamplingParams(max_tokens=LONG, seed=1, ignore_eos=True)
    requests = [None, *(LoRARequest(name, 1, files / name) for name in "ab")]
    with LLM(long_model, threads=1) as llm:
        results = llm.generate(["The"] * 3, params, lora_request=requests)
    return {name: result.outputs[0].text for name, result in zip("mab", results, strict=True)}
