import pytest
import yaml

from tests.support import embedders, scripted
from tests.support.server import launch_command
from tests.support.team import DEFAULTS, KEYS


@pytest.fixture(scope="package")
def document(long_model, tmp_path_factory):
    """A team's mesh file, as a mapping."""
    thinking = scripted.save(tmp_path_factory.mktemp("scripted"))
    models = [
        {"model": str(long_model), "served_model_name": ["m", "default"], "max_num_seqs": 2},
        {"model": str(long_model), "served_model_name": "tuned", "min_replicas": 0, "idle_timeout": 2, **DEFAULTS},
        {"model": str(thinking), "served_model_name": "scripted"},
        {"model": str(embedders.download(embedders.MINILM)), "served_model_name": "embed"},
        {"model": str(embedders.download(embedders.RERANKER)), "served_model_name": "rank"},
    ]
    return {"api_key": KEYS, "models": [model | {"threads": 1} for model in models]}


@pytest.fixture(scope="package")
def mesh_file(document, tmp_path_factory):
    path = tmp_path_factory.mktemp("team") / "mesh.yaml"
    path.write_text(yaml.safe_dump(document))
    return path


@pytest.fixture(scope="package")
def mesh(mesh_file):
    with launch_command("serve", "--config", mesh_file) as launched:
        yield launched.wait()
