"""LongRoPE takes its factors from each sequence's length. The tiny Phi-3's original context is 32 tokens."""

import numpy as np
import pytest

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.vllm_settings import engine_arguments
from quantmesh_protos.options import ModelOptions
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.stored_llm import stored_llm

TOKENS = tiny.TOKENS * 16
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("phi"), **MODELS["phi3_128k"])


def continuation(folder, prompt):
    """Each token and its log-probability come from a pass of transformers over the whole sequence."""
    tokens = list(prompt)
    total = 0.0
    for _ in range(GREEDY.max_tokens):
        logits = tiny.logits(folder, tokens)[-1].astype(np.float64)
        tokens.append(int(logits.argmax()))
        total += logits.max() - np.logaddexp.reduce(logits)
    return tokens[len(prompt) :], pytest.approx(total, abs=2e-3)


@pytest.mark.parametrize("length", [5, 32, 33, 600])
def test_logits_match_transformers_at_every_length(phi, length):
    tokens = TOKENS[:length]
    assert relative_error(loading.logits(phi, tokens, **EXACT), tiny.logits(phi, tokens)) < MATCH


def test_a_reply_that_crosses_the_original_context_is_computed_again(phi):
    # The prompts share their first block, whose keys differ between the short ones and the long ones.
    prompts = [TOKENS[:18], TOKENS[:40], [*TOKENS[:16], *[7, 8] * 6], TOKENS[:32], TOKENS[:17]]
    expected = [continuation(phi, prompt) for prompt in prompts]
    with stored_llm(phi, **EXACT) as llm:
        in_turn = [llm.generate([prompt], GREEDY)[0] for prompt in prompts]
        together = llm.generate(prompts, GREEDY)
    for results in (in_turn, together):
        assert [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results] == expected


def test_no_draft_reaches_across_the_original_context(phi):
    prompt = TOKENS[:20] + [7] * 8
    params = GREEDY.model_copy(update={"logit_bias": {7: 100}})  # Every guess is right.
    rows = [tiny.logits(phi, prompt + [7] * count)[-1].astype(np.float64) for count in range(params.max_tokens)]
    expected = sum(row[7] - np.logaddexp.reduce(row) for row in rows)
    with stored_llm(phi, speculative_config={"method": "ngram", "num_speculative_tokens": 6}, **EXACT) as llm:
        [result] = llm.generate([prompt], params)
    assert result.outputs[0].cumulative_logprob == pytest.approx(expected, abs=2e-3)


def test_vllm_gets_only_the_context_in_which_its_factors_are_right(phi):
    with loading.entry(phi) as entry:
        assert engine_arguments(entry, ModelOptions(model=phi))["max_model_len"] == 32
        with pytest.raises(QuantmeshError, match="long factors"):
            engine_arguments(entry, ModelOptions(model=phi, max_model_len=33))
