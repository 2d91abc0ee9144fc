"""The blocks that only the CPU back end has, beyond what every family is tested for."""

import numpy as np
import pytest
import torch

from quantmesh import QuantmeshError
from quantmesh_loader import pipeline
from quantmesh_loader.entries import store
from quantmesh_loader.progress import ignore_progress
from quantmesh_protos.options import ModelOptions
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import MODELS

LONG = np.random.default_rng(1).integers(len(tiny.SPECIALS), tiny.VOCABULARY, 800).tolist()
# With these, a token chooses more positions or entries than the kernels take at a time.
WIDE = {
    "qwen4": {"indexer_budget": 600},
    "deepseek_v4": {"index_topk": 150},
    "inkling2_loop": {"rel_extent": 600, "sliding_window_size": 40},
}


def token_errors(model, expected, tokens=tiny.TOKENS, **options):
    return np.array(list(map(relative_error, loading.logits(model, tokens, **options), expected)))


@pytest.mark.parametrize("name", WIDE)
def test_a_long_prompt_matches_transformers_at_every_token(tmp_path, name):
    folder = tiny.save(tmp_path, **MODELS[name] | WIDE[name])
    expected = tiny.logits(folder, LONG)
    assert token_errors(folder, expected, LONG, **EXACT).max() < MATCH
    # Rounding may change the experts or the groups of some tokens, so the median token is judged.
    assert np.median(token_errors(folder, expected, LONG, activations="float")) < MATCH_INT8


def test_ngrams_begin_anew_after_the_first_end_token_in_each_of_two_tables(tmp_path):
    settings = {"eos_token_id": [tiny.TOKENS[28], tiny.TOKENS[40]], "ple_layer_ids": [1, 3]}
    folder = tiny.save(tmp_path, **MODELS["qwen4_exp"] | settings)
    assert token_errors(folder, tiny.logits(folder), **EXACT).max() < MATCH


def test_hash_constants_that_contradict_the_config_are_refused(tmp_path):
    folder = tiny.save(tmp_path, **MODELS["qwen4_exp"])
    name = "model.language_model.layers.2.ple.ple_embedding.layer_multipliers"
    tiny.edit_tensors(folder, {name: torch.tensor([1, 3, 5])})
    with pytest.raises(QuantmeshError, match="layer_multipliers does not have the values"):
        loading.entry(folder)


def test_a_model_with_a_table_of_ngrams_goes_to_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "default_store", lambda: tmp_path / "memory")
    monkeypatch.setattr(store, "overflow_store", lambda: tmp_path / "disk")
    for name, place in (("qwen4_exp", "disk"), ("qwen4_moe", "memory")):
        options = ModelOptions(model=tiny.save(tmp_path / name, **MODELS[name]))
        entry, _ = pipeline.ensure_entry(options, store.Store(None), ignore_progress)
        with entry:
            assert entry.path.parent == tmp_path / place


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "deepseek_v4 models; use --device cpu"),
        ({"quantization": "int4", "quant_kwargs": "calibration=self"}, "cannot run a deepseek_v4"),
    ],
)
def test_a_gpu_and_calibration_are_refused_by_name(tmp_path, options, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(tiny.save(tmp_path, **MODELS["deepseek_v4"]), **options)
