"""A pipeline whose stages run on GPUs."""

import pytest

from tests.support import prefixes, tiny
from tests.support.cases import slow_except
from tests.support.gpu import SMALL
from tests.support.stages import STAGED_MODELS

PROMPTS = [prefixes.prompt(36), prefixes.prompt(5, seed=1), prefixes.prompt(9, seed=2)]
ON_GPUS = {"device": "cuda", "dtype": "float32", "pipeline_parallel_size": 2}


@pytest.mark.parametrize("name", slow_except(["llama", "qwen3_5", "gemma4_e2b", "nemotron3"], "llama"))
def test_two_stages_give_the_replies_of_a_cpu_also_from_a_stored_prefix(name, tmp_path):
    model = tiny.save(
        tmp_path / "model", **SMALL | {"num_hidden_layers": 2} if name == "llama" else STAGED_MODELS[name]
    )
    with prefixes.engine(model, None, dtype="float32", activations="float") as engine:
        expected = prefixes.replies(engine, PROMPTS, max_tokens=3)
    for has_run in (False, True):
        with prefixes.engine(model, tmp_path, **ON_GPUS) as engine:
            replies = prefixes.replies(engine, PROMPTS, max_tokens=3)
        assert bool(replies[0].cached_tokens) == has_run
        for reply, on_cpu in zip(replies, expected, strict=True):
            assert reply.token_ids == on_cpu.token_ids
            assert [value for _, value in reply.tokens] == pytest.approx(
                [value for _, value in on_cpu.tokens], abs=1e-3
            )
