import anthropic
import openai
import pytest

from tests.support import scripted
from tests.support.local_gateway import local_mesh
from tests.support.server import NO_CERTIFICATES


@pytest.fixture(scope="package")
def scripted_folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def mesh(scripted_folder):
    """Two gateways in front of one worker. Their API keys are `first` and `second`."""
    with local_mesh(scripted_folder, ["first", "second"], max_model_len=2048) as served:
        yield served


def _openai(gateway, key):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, timeout=60, http_client=http)


@pytest.fixture(scope="package")
def gpt(mesh):
    with _openai(mesh.gateways[0], "first") as client:
        yield client


@pytest.fixture(scope="package")
def stranger(mesh):
    with _openai(mesh.gateways[1], "second") as client:
        yield client


@pytest.fixture(scope="package")
def claude(mesh):
    with anthropic.Anthropic(base_url=mesh.gateways[0].url, api_key="first", max_retries=0, timeout=60) as client:
        yield client
