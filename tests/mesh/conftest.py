import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """It can stream for as long as a test needs."""
    return tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)
