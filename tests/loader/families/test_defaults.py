"""A key that config.json leaves out has the value that transformers gives it."""

import copy
import functools
import json
import operator
from contextlib import suppress

import pytest
from huggingface_hub.errors import StrictDataclassError

from quantmesh import QuantmeshError
from quantmesh_loader.readers.hf.config import read_config
from tests.support import tiny
from tests.support.cases import slow_except
from tests.support.families import FIRST_MODELS, MODELS


def key_paths(config):
    for key, value in config.items():
        if key not in ("model_type", "vision_config"):
            yield (key,)
            yield from ((key, *rest) for rest in (key_paths(value) if isinstance(value, dict) else ()))


def without(config, path):
    trimmed = copy.deepcopy(config)
    del functools.reduce(operator.getitem, path[:-1], trimmed)[path[-1]]
    return trimmed


def spec_of(folder, text):
    (folder / "config.json").write_text(text)
    family, config = read_config(folder, trust_remote_code=False)
    spec = family.make_spec(config)
    spec.ClearField("tied_embedding")  # Whether a head is stored decides that.
    return spec


@pytest.mark.parametrize("name", slow_except(MODELS, *FIRST_MODELS))
def test_a_missing_key_is_refused_or_has_its_default_in_transformers(tmp_path, name):
    config = tiny.make_config(**MODELS[name])
    full = json.loads(config.to_json_string(use_diff=False))
    agrees = {}
    for path in key_paths(full):
        # An error means that quantmesh or transformers needs the key.
        with suppress(QuantmeshError, StrictDataclassError, KeyError):
            spec = spec_of(tmp_path, json.dumps(without(full, path)))
            completed = type(config).from_pretrained(tmp_path).to_json_string(use_diff=False)
            agrees[".".join(path)] = spec == spec_of(tmp_path, completed)
    assert len(agrees) > 15
    assert [key for key, same in agrees.items() if not same] == []
