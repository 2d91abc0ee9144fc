"""Prediction heads and assistants on a GPU."""

import pytest

from quantmesh_infer.engine.speculation import speculator
from quantmesh_infer.engine.speculation.sampled import SampledDrafter
from tests.support import loading, tiny
from tests.support.assistant import assistant_logits, save_assistant
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.drafting import finish, note_launches, reply, start, step_until
from tests.support.families import MODELS
from tests.support.gpu import SMALL
from tests.support.prediction_head import add_head, centred, centred_head_logits

IN_FLOAT32 = {"device": "cuda", "dtype": "float32", "max_model_len": 64, "max_num_seqs": 2}
QWEN = MODELS["qwen3_5"] | SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 2}
QWEN |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
QWEN |= {"linear_key_head_dim": 12, "linear_value_head_dim": 16}
GEMMA = MODELS["gemma4_12b"] | SMALL | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def test_a_head_that_promises_nothing_lets_steps_be_launched_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(SampledDrafter, "expected_chance", lambda *_: 0.0)
    monkeypatch.setattr(speculator.Speculator, "_plan", lambda *_: [])
    model = tiny.save(tmp_path, **QWEN)
    guess = add_head(model)
    engine = loading.engine(model, **IN_FLOAT32)
    launches = note_launches(engine, monkeypatch)
    start(engine, [5, 6, 7], max_tokens=9)
    step_until(engine, 5)
    assert launches == [(3, False), (1, False), (1, False)]

    # Once a draft is wanted, the head catches up on the steps that ran without it.
    monkeypatch.setattr(SampledDrafter, "expected_chance", lambda *_: 1.0)
    monkeypatch.setattr(speculator.Speculator, "wants_to_draft", lambda *_: True)
    request = step_until(engine, 6)
    assert relative_error(centred_head_logits(engine, request, 7), centred(guess(request.tokens, 7, 2))) < MATCH


@pytest.mark.slow
def test_wrong_guesses_on_a_recurrent_model_give_the_cpus_text(tmp_path):
    model = tiny.save(tmp_path, **QWEN)
    params = {"logit_bias": {40: 30, 41: 29}, "max_tokens": 14}
    expected = reply(loading.engine(model, **EXACT), [40, 41, 40, 40], **params)
    engine = loading.engine(model, speculative_config="method=ngram,num_speculative_tokens=3", **IN_FLOAT32)
    start(engine, [40, 41, 40, 40], **params)
    outputs = finish(engine)
    assert [output.token_id for output in outputs] == [output.token_id for output in expected]
    assert [output.logprobs.chosen.logprob for output in outputs] == pytest.approx(
        [output.logprobs.chosen.logprob for output in expected], abs=1e-4
    )
    assert 0 < engine.load().accepted_tokens < engine.load().draft_tokens


@pytest.mark.slow
def test_an_assistants_logits_equal_transformers(tmp_path):
    model = tiny.save(tmp_path / "model", **GEMMA)
    assistant = save_assistant(tmp_path / "assistant", GEMMA)
    config = {"method": "mtp", "model": str(assistant), "num_speculative_tokens": 2}
    engine = loading.engine(model, speculative_config=config, **IN_FLOAT32)
    start(engine, tiny.TOKENS[:19])
    request = step_until(engine, 21)
    expected = assistant_logits(model, assistant, request.tokens, 7)
    assert relative_error(centred_head_logits(engine, request, 7), centred(expected)) < MATCH
