import pytest

from tests.support import tiny
from tests.support.gpu import SMALL
from tests.support.quick_interpreter import speed_up_interpreter

speed_up_interpreter()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A Llama that is small enough for the interpreter."""
    return tiny.save(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _private_cache_home(cache_home, monkeypatch):
    """Keeps the records of self-checks out of the user's own cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
