"""Sliding-window layers free their old pages, on a model with Gemma 3's five sliding layers in six."""

import json
import subprocess

import psutil
import pytest

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.cache import planning
from quantmesh_infer.engine.cache.layout import CacheLayout, longest_sequence, pages_needed, plan_layout
from quantmesh_kernels.ops import KvCache, Placement
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.server import command
from tests.support.stored_llm import stored_llm

WINDOW = 32
TOKENS = (tiny.TOKENS * 8)[: 16 * WINDOW]
# The factors are keys and values, layers, KV heads, the head size and float32's size.
TOKEN_BYTES = 2 * 6 * 2 * 64 * 4
A_THIRD = {"max_model_len": len(TOKENS), "kv_cache_memory_bytes": len(TOKENS) * TOKEN_BYTES // 3}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("gemma"), **MODELS["gemma3"] | {"sliding_window": WINDOW})


def caches(layers, period, window):
    return [KvCache(layer, 4, 256, window if (layer + 1) % period else 0) for layer in range(layers)]


@pytest.mark.parametrize(("layers", "window"), [(18, 512), (26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_each_published_gemma_3_needs_under_a_third_at_16_windows(layers, window):
    declared = caches(layers, 6, window)
    context = 16 * window
    layout = plan_layout(declared, context, "bfloat16")
    unfreed = context * layers * 2 * 4 * 256 * 2
    assert pages_needed(layout.windows, context) * layout.page_bytes(declared, "bfloat16") < unfreed / 4
    assert len(layout.windows) <= 7
    assert len(set(layout.placements.values())) == layers
    assert all(layout.windows[layout.placements[cache.layer].group] == cache.window for cache in declared)


@pytest.mark.parametrize("context", [300, 512, 540])
def test_a_context_near_the_window_pays_for_no_padding(context):
    assert plan_layout(caches(26, 6, 512), context, "float16").windows == (0,)


def test_the_longest_sequence_is_the_inverse_of_the_pages_needed():
    assert [longest_sequence((0, 32), pages, 1000) for pages in (1, 2, 6, 7, 500)] == [0, 16, 48, 64, 1000]


def test_inspect_gives_the_least_memory_for_a_context(gemma):
    found = json.loads(subprocess.check_output(command("inspect", gemma, "--max-model-len", 512, "--json")))
    assert loading.engine(gemma, kv_cache_memory_bytes=found["kv_bytes_per_context"]).max_model_len == 512


@pytest.mark.parametrize("ranks", [1, 2])
def test_in_a_third_of_the_memory_the_logits_match_transformers(gemma, ranks):
    with stored_llm(gemma, tensor_parallel_size=ranks, **EXACT, **A_THIRD) as llm:
        assert relative_error(llm.logits(TOKENS), tiny.logits(gemma, TOKENS)) < MATCH


def test_the_logits_have_the_bits_of_a_cache_that_frees_nothing(gemma, monkeypatch):
    freed = loading.engine(gemma, **A_THIRD).logits(TOKENS)
    single = CacheLayout((0,), {layer: Placement(0, layer) for layer in range(6)})
    monkeypatch.setattr(planning, "plan_layout", lambda *_: single)
    with pytest.raises(QuantmeshError, match="need a KV cache of"):
        loading.engine(gemma, **A_THIRD)
    assert loading.engine(gemma).logits(TOKENS).tobytes() == freed.tobytes()


@pytest.mark.parametrize("options", [{}, A_THIRD], ids=["roomy", "a third"])
def test_reused_prefixes_and_preemption_change_no_logprob(gemma, options):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=0)

    def run(llm, prompts):
        results = llm.generate(prompts, params)
        return [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results], results

    with stored_llm(gemma, enable_prefix_caching=False) as plain, stored_llm(gemma, **options) as llm:
        [(reply, _)], _ = run(llm, [TOKENS[:300]])
        later = [[*TOKENS[:300], *reply, 5], TOKENS[:300], [*TOKENS[:150], *[7] * 100], [*TOKENS[:150], 8], TOKENS[:20]]
        cached = []
        for prompt in later:
            texts, [result] = run(llm, [prompt])
            assert texts == run(plain, [prompt])[0]
            cached.append(result.num_cached_tokens)
        assert run(llm, later)[0] == run(plain, later)[0]
    assert cached[0] == 336
    assert options or cached[1:4] == [288, 0, 144]


def test_a_long_prompt_takes_under_a_third_of_the_memory_by_default(tmp_path):
    sizes = {"sliding_window": 512, "max_position_embeddings": 32768, "num_attention_heads": 2}
    with stored_llm(tiny.save(tmp_path, **MODELS["gemma3"] | sizes)) as llm:
        # This touches the buffers of a step, and the pages of 512 tokens.
        llm.logits([5] * 512)
        before = psutil.Process().memory_info().rss - 512 * TOKEN_BYTES
        llm.generate([(TOKENS * 16)[:8160]], SamplingParams(max_tokens=32, ignore_eos=True))
        assert psutil.Process().memory_info().rss - before < 16 * 512 * TOKEN_BYTES / 3
