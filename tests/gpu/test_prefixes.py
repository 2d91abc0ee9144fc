"""The prefix cache of a GPU goes to the store, and comes back."""

import pytest

from tests.support import prefixes, tiny
from tests.support.cases import slow_except
from tests.support.families import MODELS
from tests.support.gpu import SMALL

ON_GPU = {"device": "cuda", "dtype": "float32"}
PROMPT = prefixes.prompt(44)
SHORT = {"max_tokens": 6}


@pytest.mark.parametrize("name", slow_except(["llama", "qwen3_5", "gemma3"], "llama", "qwen3_5"))
def test_a_restored_prefix_gives_the_reply_of_a_cpu(name, tmp_path):
    model = tiny.save(tmp_path / "model", **SMALL if name == "llama" else MODELS[name])
    first = prefixes.ask(model, tmp_path, PROMPT, SHORT, **ON_GPU)
    next_turn = [*PROMPT, *first.token_ids, 7]
    restored = prefixes.ask(model, tmp_path, next_turn, SHORT, **ON_GPU)
    on_cpu = prefixes.ask(model, tmp_path, next_turn, SHORT, dtype="float32", activations="float")
    assert (restored.cached_tokens, on_cpu.cached_tokens) == (48, 0)
    assert restored.token_ids == on_cpu.token_ids
    assert [logprob for _, logprob in restored.tokens] == pytest.approx([lp for _, lp in on_cpu.tokens], abs=1e-3)
