"""Prompts with images give the same reply however the engine runs them, and no image is encoded twice."""

import peft
import pytest

from quantmesh import LLM, LoRARequest, QuantmeshError, SamplingParams
from tests.support import adapters, prefixes, tiny, vision
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH
from tests.support.vision import CHAT, Opened, picture, said, worst_error
from tests.support.vision_families import SEEING

# Between them, these have tiles, M-RoPE with deepstack, a recurrent state, and two-way spans under a window.
KINDS = slow_except(SEEING, "idefics3", "qwen3_vl", "qwen3_5", "gemma3")
PLAIN = {"speculative_config": "method=none"}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=5)


def reply(completion):
    return list(completion.logprobs)


def error_of_llm(output, expected):
    positions = zip(output.outputs[0].logprobs, expected[-GREEDY.max_tokens - 1 : -1], strict=True)
    return max(abs(entry.logprob - row[token]) for top, row in positions for token, entry in top.items())


@pytest.mark.parametrize("name", KINDS)
def test_chunks_neighbours_and_reused_prefixes_change_no_bit(seeing, monkeypatch, name):
    other = [said("Look at ", picture(150, 100), " and ", picture(330, 480, seed=5)), *CHAT[1:]]
    chats = [CHAT[:1], CHAT, other, [said("No picture.")]]
    whole = Opened(seeing(name), enable_prefix_caching=False, **PLAIN)
    expected = [reply(whole.chat(chat)) for chat in chats]
    assert expected[1] != expected[2]

    chunked = Opened(seeing(name), **PLAIN)
    monkeypatch.setattr(chunked.engine.scheduler, "_token_budget", 23)
    assert list(map(reply, chunked.chat_all(chats))) == expected

    reusing = Opened(seeing(name), **PLAIN)
    completions = [reusing.chat(chat) for chat in [*chats, *chats]]
    assert list(map(reply, completions)) == expected * 2
    assert completions[5].usage.cached_tokens > len(completions[0].prompt_token_ids) // 2


@pytest.mark.parametrize("name", KINDS)
def test_guesses_change_no_token_after_an_image(seeing, name):
    params = {"max_tokens": 60, "logprobs": None}
    expected = Opened(seeing(name), **PLAIN).chat(CHAT, **params).token_ids
    model = Opened(seeing(name), speculative_config={"method": "draft_model", "model": str(seeing(name))})
    assert model.chat(CHAT, **params).token_ids == expected
    guessing = Opened(seeing(name))
    assert [guessing.chat(CHAT, **params).token_ids for _ in range(2)] == [expected] * 2


def test_an_image_is_encoded_once_for_each_salt(seeing):
    model = Opened(seeing("qwen3_vl"))
    model.chat([said("Only text.")])
    assert model.encoded_tiles == 0
    model.chat(CHAT, n=3, temperature=1)
    assert model.encoded_tiles == 3
    model.chat([said("Another beginning."), said("Yes.", role="assistant"), *CHAT])
    assert model.encoded_tiles == 3
    model.chat(CHAT, cache_salt="stranger")
    assert model.encoded_tiles == 6


def test_an_image_in_a_stored_prefix_is_not_encoded_after_a_restart(seeing, tmp_path):
    def after_a_start(seed):
        with prefixes.engine(seeing("qwen3_vl"), tmp_path) as engine:
            model = Opened(seeing("qwen3_vl"), engine)
            return reply(model.chat([said(picture(90, 60, seed), tiny.PROSE[:100])])), model.encoded_tiles

    first, second, other = map(after_a_start, [1, 1, 2])
    assert second == (first[0], 0)
    assert first[1] == other[1] == 1


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_preempted_requests_go_on_with_the_same_tokens(seeing, name):
    chats = [[said(picture(64, 64, seed), "Go on.")] for seed in range(6)]
    params = {"max_tokens": 200, "logprobs": None}
    expected = Opened(seeing(name), **PLAIN).chat_all(chats, **params)
    cramped = Opened(seeing(name), max_model_len=512, kv_cache_memory_bytes=1300_000, **PLAIN)
    assert [one.token_ids for one in cramped.chat_all(chats, **params)] == [one.token_ids for one in expected]
    assert cramped.engine.scheduler.preemptions


def test_two_way_spans_work_in_layers_that_share_a_cache(tmp_path):
    folder = vision.save(tmp_path, "gemma4_e2b", use_bidirectional_attention="vision")
    completion = Opened(folder, **EXACT).chat(CHAT, prompt_logprobs=20)
    assert worst_error(completion, vision.expected(folder, "gemma4_e2b", CHAT, completion.token_ids[:])[1]) < MATCH


@pytest.mark.parametrize("name", slow_except(SEEING, "qwen3_vl", "gemma3"))
def test_two_ranks_match_transformers(seeing, name):
    with LLM(seeing(name), tensor_parallel_size=2, **EXACT) as llm:
        [output] = llm.chat(CHAT, GREEDY)
    assert error_of_llm(output, vision.expected(seeing(name), name, CHAT, output.outputs[0].token_ids)[1]) < MATCH


def test_an_adapter_of_the_decoder_matches_peft_and_one_of_the_tower_refuses_images(seeing, tmp_path):
    folder = seeing("idefics3")
    of_decoder = adapters.save(folder, tmp_path / "decoder", target_modules=r".*text_model.*\.(q|up)_proj")
    of_both = adapters.save(folder, tmp_path / "both", target_modules=["q_proj"])
    with LLM(folder, **EXACT) as llm:
        llm.chat(CHAT, GREEDY)
        [output] = llm.chat(CHAT, GREEDY, lora_request=LoRARequest("decoder", 1, of_decoder))
        with pytest.raises(QuantmeshError, match="this adapter changes the vision tower"):
            llm.chat(CHAT, GREEDY, lora_request=LoRARequest("both", 2, of_both))
    adapted = peft.PeftModel.from_pretrained(tiny.load(folder), of_decoder).eval()
    _, expected = vision.expected(folder, "idefics3", CHAT, output.outputs[0].token_ids, adapted)
    assert error_of_llm(output, expected) < MATCH
