import functools
import gc
import os
import secrets
import tempfile

import pytest
import torch

from tests.support import extension, schedule, tiny

if build := os.environ.get("QUANTMESH_TEST_EXTENSION"):
    extension.substitute(build)
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Without a secret in the environment, a mesh would write one to the home folder.
os.environ.setdefault("QUANTMESH_MESH_SECRET", secrets.token_hex(16))
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# OpenMP's threads spin, and would starve the other worker.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from scanning the millions of objects that the tests' imports create."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: schedule.position(item.nodeid))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return schedule.GroupScheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(scope="session", autouse=True)
def store():
    """Keeps the tests out of the user's own store."""
    with tempfile.TemporaryDirectory(prefix="quantmesh-test-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTMESH_STORE", folder)
        # An `LLM` that is compared with another must compute for itself. Servers keep the default.
        patch.setenv("QUANTMESH_PREFIX_CACHE_MAX_BYTES", "0")
        yield folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama's folder."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """The folder of a tiny Llama that can stream for as long as a test needs."""
    return tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a tiny model that sees, by its name in `SEEING`."""
    from tests.support import vision

    return functools.cache(lambda name: vision.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct's folder."""
    return str(tiny.download(tiny.SMOL))
