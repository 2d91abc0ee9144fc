"""On a recurrent model, a wrong guess costs only its own row."""

import pytest

from tests.support import loading, tiny
from tests.support.drafting import FEW_TOKENS, note_launches, reply
from tests.support.families import MODELS

DRAFTS = "method=ngram,num_speculative_tokens=7"
PROMPT = tiny.TOKENS[:21]
SLOW = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("lfm2", marks=SLOW), pytest.param("nemotron3", marks=SLOW)])
def test_no_token_is_computed_twice_and_the_next_turn_finds_a_snapshot(tmp_path, monkeypatch, name):
    model = tiny.save(tmp_path, **MODELS[name])
    plain = loading.engine(model, speculative_config="method=none")
    engine = loading.engine(model, speculative_config=DRAFTS)
    launches = note_launches(engine, monkeypatch)
    params = {"logit_bias": FEW_TOKENS, "max_tokens": 90}
    outputs = reply(engine, PROMPT, **params)
    assert outputs == reply(plain, PROMPT, **params)
    load = engine.load()
    wrong_guesses = load.draft_tokens - load.accepted_tokens
    assert min(load.accepted_tokens, wrong_guesses) > 10
    assert sum(tokens for tokens, _ in launches) == len(PROMPT) + len(outputs) - 1 + wrong_guesses

    # Where every guess is right, a step passes the end of a block, and the snapshot comes from a checkpoint.
    repeated = [*PROMPT, 40, 40, 40]
    next_turn = [*repeated, *[40] * 30, 5, 6]
    turns = []
    for each in (engine, plain):
        reply(each, repeated, logit_bias={40: 100}, max_tokens=30)
        turns.append(reply(each, next_turn, max_tokens=3))
    assert turns[0] == turns[1]
    assert turns[0][0].cached_tokens == 48
