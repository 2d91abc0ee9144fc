import pytest

from quantmesh import QuantmeshError
from quantmesh.cli.flags import pick
from quantmesh.mesh.guard_checks import mesh_options
from quantmesh_protos.options import DeployOptions, MeshOptions
from tests.support.command_line import parse


@pytest.mark.parametrize(
    ("line", "names", "keys"),
    [
        ("serve a/b --served-model-name x y --api-key k l", ["x", "y"], ["k", "l"]),
        ("serve --served-model-name x --api-key k a/b", ["x"], ["k"]),
        ("serve --served-model-name x y a/b --api-key k l", ["x", "y"], ["k", "l"]),
        ("serve --api-key k,l=m a/b", ["a/b"], ["k,l=m"]),
        ("-m a/b -a x,y --api-key k --api-key l", ["x", "y"], ["k", "l"]),
    ],
)
def test_names_and_keys_may_follow_one_flag(line, names, keys):
    values = parse(line.split())
    options = pick(DeployOptions, values)
    assert (options.model, options.names) == ("a/b", names)
    assert list(mesh_options(values).api_key.values()) == keys


def test_keys_have_labels_in_a_variable(monkeypatch):
    monkeypatch.setenv("QUANTMESH_API_KEY", '{"ann": "k", "batch": "l"}')
    assert mesh_options({}).api_key == {"ann": "k", "batch": "l"}


@pytest.mark.parametrize(
    "given",
    ["secret phrase", [], {}, ["secret", "secret"], {"a b": "secret"}, {"a": None}, ["secret", ""], '{"a": secret}'],
)
def test_a_wrong_form_is_refused_without_showing_a_key(given):
    with pytest.raises(QuantmeshError, match="api_key") as refusal:
        MeshOptions(api_key=given)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("config", ["temprature=1", "temperature=-1", "num_beams=4", "do_sample=maybe"])
def test_a_generation_config_that_cannot_be_honoured_is_refused(config):
    with pytest.raises(QuantmeshError, match="override_generation_config"):
        DeployOptions(model="m", override_generation_config=config)
