import shutil

import pytest

from quantmesh_protos.runtime.channels import open_channel
from tests.support import scripted, tiny, weather
from tests.support.server import launch
from tests.support.traffic import connect


@pytest.fixture(scope="package")
def llama_with_defaults(llama, tmp_path_factory):
    """The tiny Llama, with sampling defaults in its generation config."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("defaults") / "model")
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.3, top_k=3, do_sample=True)
    return folder


@pytest.fixture(scope="package")
def scripted_model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def mesh(llama_with_defaults):
    with launch(llama_with_defaults, "--served-model-name", "m", "--threads", 1) as server:
        yield server.wait()


@pytest.fixture(scope="package")
def served_scripted(mesh, scripted_model):
    mesh.cli("deploy", scripted_model, "--served-model-name", weather.MODEL, "--threads", 1)


@pytest.fixture(scope="package")
def served_with_parser(mesh, scripted_model):
    mesh.cli("deploy", scripted_model, "--served-model-name", weather.MODEL_WITH_PARSER, "--reasoning-parser", "qwen3")


@pytest.fixture
def client(mesh):
    """OpenAI's client, for the shared mesh."""
    with connect(mesh.url) as opened:
        yield opened


@pytest.fixture
def channel(mesh):
    with open_channel(mesh.grpc_address) as opened:
        yield opened
