"""Each family's tokens and log-probabilities for chats with pictures, beside those of transformers."""

import functools

import pytest

from tests.support import vision
from tests.support.compare import EXACT, MATCH
from tests.support.vision import CHAT, Opened, worst_error
from tests.support.vision_families import SEEING


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: vision.save(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", SEEING)
def test_safetensors_and_gguf_match_transformers(saved, tmp_path, name):
    folder = saved(name)
    scored = Opened(folder, **EXACT).chat(CHAT, prompt_logprobs=20)
    prompt, expected = vision.expected(folder, name, CHAT, scored.token_ids[:])
    assert scored.prompt_token_ids == prompt
    assert len(scored.prompt_logprobs) == len(prompt) - 1
    assert worst_error(scored, expected) < MATCH

    from_gguf = Opened(vision.to_gguf(folder, tmp_path), tokenizer=str(folder), **EXACT).chat(CHAT)
    assert (from_gguf.prompt_token_ids, from_gguf.token_ids) == (prompt, scored.token_ids)
    assert worst_error(from_gguf, expected) < MATCH
