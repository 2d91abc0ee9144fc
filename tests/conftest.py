import os
import secrets
import tempfile

import pytest
import torch

from tests.support import extension, tiny

if build := os.environ.get("QUANTMESH_TEST_EXTENSION"):
    extension.substitute(build)
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("QUANTMESH_MESH_SECRET", secrets.token_hex(16))  # so that none is written to the home folder
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads spin, and starve the other worker
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name not in ("test_real_models.py", "test_cluster.py"))


@pytest.fixture(scope="session", autouse=True)
def store():
    """Keeps the tests out of the user's own store."""
    with tempfile.TemporaryDirectory(prefix="quantmesh-test-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTMESH_STORE", folder)
        yield folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama's folder."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct's folder."""
    return str(tiny.download(tiny.SMOL))
