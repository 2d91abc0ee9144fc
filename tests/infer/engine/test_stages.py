"""A pipeline gives one rank's results bit for bit, and keeps all of its stages at work."""

import numpy as np
import psutil
import pytest

from quantmesh import LLM, LoRARequest, QuantmeshError, SamplingParams
from quantmesh_infer.engine.speculation import speculator
from quantmesh_infer.engine.speculation.planning import StepCost
from quantmesh_infer.engine.speculation.sampled import SampledDrafter
from tests.support import adapters, drafting, loading, prefixes, tiny, vision
from tests.support.assistant import save_assistant
from tests.support.cases import slow_except
from tests.support.families import FIRST_MODELS
from tests.support.prediction_head import add_head
from tests.support.stages import STAGED_MODELS, pipeline

PLAIN = {"speculative_config": "method=none"}
PROMPTS = [prefixes.prompt(length, seed) for seed, length in enumerate([300, 5, 70, 140, 33, 300, 18])]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, tie_word_embeddings=True)


def tokens_of(engine, prompts=PROMPTS, **request):
    return [reply.tokens for reply in prefixes.replies(engine, prompts, **request)]


@pytest.mark.parametrize("name", slow_except(STAGED_MODELS, *dict.fromkeys([*FIRST_MODELS, "gemma4_e2b"])))
def test_two_stages_give_one_ranks_logits_and_replies(name, tmp_path):
    model = tiny.save(tmp_path, **STAGED_MODELS[name])
    whole = loading.engine(model, threads=1)
    prompts = [prompt[: whole.max_model_len - 20] for prompt in PROMPTS[:4]]
    with pipeline(model, 2) as engine:
        np.testing.assert_array_equal(engine.logits(tiny.TOKENS), whole.logits(tiny.TOKENS))
        assert tokens_of(engine, prompts) == tokens_of(whole, prompts)


@pytest.mark.parametrize("name", ["nemotron3", "qwen3_5", "gemma3", "gemma4_e2b"])
def test_a_model_runs_with_as_many_stages_as_it_allows(name, tmp_path):
    model = tiny.save(tmp_path / "model", **STAGED_MODELS[name])
    with pytest.raises(QuantmeshError, match=r"pipeline_parallel_size: this model has at most \d+ stages") as raised:
        loading.entry(model, pipeline_parallel_size=99)
    most = int(str(raised.value).split("at most ")[1].split()[0])
    expected = tokens_of(loading.engine(model))
    cached = []
    for _ in range(2):
        with pipeline(model, most, tmp_path) as engine:
            replies = prefixes.replies(engine, PROMPTS)
        assert [reply.tokens for reply in replies] == expected
        cached.append(replies[0].cached_tokens)
    assert cached == [0, 288]


def test_stages_of_two_ranks_give_the_results_of_two_ranks(deep):
    with prefixes.engine(deep, None, tensor_parallel_size=2) as engine:
        expected = tokens_of(engine)
    with prefixes.engine(deep, None, tensor_parallel_size=2, pipeline_parallel_size=3) as engine:
        assert tokens_of(engine) == expected


def test_chunks_follow_each_other_and_requests_share_the_stages(deep, monkeypatch):
    with pipeline(deep, 2, **PLAIN) as engine:
        launches = drafting.note_launches(engine, monkeypatch)
        prefixes.add(engine, "long", prefixes.prompt(600), max_tokens=1)
        engine.step()
        assert [tokens for tokens, _ in launches] == [128, 128]
        drafting.finish(engine)

        launches.clear()
        tokens_of(engine, [[5 + index] * 3 for index in range(8)], max_tokens=10)
        assert [tokens for tokens, _ in launches] == [24, *[4] * 18]


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("limits", [{"pages": 2}, {"max_num_seqs": 3}], ids=["pages", "slots"])
def test_requests_that_are_preempted_or_aborted_disturb_no_other(name, limits, tmp_path):
    model = tiny.save(tmp_path, **STAGED_MODELS[name])
    expected = tokens_of(loading.engine(model), max_tokens=60)
    with pipeline(model, 3, max_num_seqs=limits.get("max_num_seqs", 64)) as engine:
        if "pages" in limits:
            engine.limit_cache(12 * len(engine._runner.windows) + 14)
        for name_of_other in ("a", "b"):
            prefixes.add(engine, name_of_other, prefixes.prompt(290, seed=9))
        engine.step()
        engine.abort("a")
        engine.step()
        engine.abort("b")
        assert tokens_of(engine, max_tokens=60) == expected
        assert engine.scheduler.preemptions or "pages" not in limits


def test_a_scored_prompt_has_one_ranks_log_probabilities(deep):
    with pipeline(deep, 3) as engine:
        staged, whole = (
            drafting.reply(one, PROMPTS[0], prompt_logprobs=2, max_tokens=3) for one in (engine, loading.engine(deep))
        )
    assert staged == whole
    assert len(staged[0].prompt_logprobs) == len(PROMPTS[0]) - 1


def noting(observe, drafts):
    def observe_and_note(chunks, *rest):
        drafts.update({(chunk.request.id, chunk.stop): chunk.draft.tokens for chunk in chunks if chunk.draft.tokens})
        observe(chunks, *rest)

    return observe_and_note


@pytest.mark.parametrize("source", ["ngram", "head", "head that reads the prompt", "assistant"])
def test_guesses_are_verified_across_the_stages(source, tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "model", **STAGED_MODELS["gemma4_e2b" if source == "assistant" else "qwen3_5"])
    config = {"method": "ngram" if source == "ngram" else "mtp", "num_speculative_tokens": 3}
    if source == "assistant":
        config["model"] = str(save_assistant(tmp_path / "assistant", STAGED_MODELS["gemma4_e2b"]))
    elif source != "ngram":
        add_head(model)
    if source == "head":
        # By default a head guesses only where that pays, so its guesses are made to seem free.
        config = None
        monkeypatch.setattr(StepCost, "record", lambda *_: None)
        monkeypatch.setattr(speculator, "CPU_EXPONENTS", (0.02,))
        monkeypatch.setattr(SampledDrafter, "expected_chance", lambda *_: 0.9)

    def outputs_of(engine, drafts):
        if engine._speculator:
            monkeypatch.setattr(engine._speculator, "observe", noting(engine._speculator.observe, drafts))
        for index, prompt in enumerate(PROMPTS[:4]):
            drafting.start(engine, prompt, index, max_tokens=40, logit_bias=drafting.FEW_TOKENS)
        results = []
        while engine.busy:
            results += engine.step()
        return [(index, output.logprobs) for index, output in sorted(results, key=lambda result: result.id)]

    staged = {}
    whole = {}
    with pipeline(model, 2, speculative_config=config) as engine:
        assert outputs_of(engine, staged) == outputs_of(loading.engine(model, **PLAIN), {})
    assert len(staged) > 20
    if source in ("assistant", "head that reads the prompt"):
        # Only these guess the same, whatever the earlier steps were.
        outputs_of(loading.engine(model, speculative_config=config), whole)
        assert {staged[place] == whole[place] for place in staged.keys() & whole.keys()} == {True}


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4_e2b"])
def test_images_pass_the_stages(tmp_path, name):
    model = vision.save(tmp_path, name, **STAGED_MODELS[name] if name == "gemma4_e2b" else {})
    with pipeline(model, 2) as engine:
        staged = vision.Opened(model, engine).chat(vision.CHAT)
    assert staged.logprobs == vision.Opened(model).chat(vision.CHAT).logprobs


def test_llm_takes_adapters_and_a_draft_model_and_says_when_a_stage_has_died(deep, tmp_path):
    # The second adapter has nothing for one of the stages.
    folders = [
        adapters.save(deep, tmp_path / "all"),
        adapters.save(deep, tmp_path / "one", layers_to_transform=[0], target_modules=["q_proj"]),
    ]
    requests = [None, *(LoRARequest(folder.name, index + 1, folder) for index, folder in enumerate(folders))]

    def replies(llm):
        params = SamplingParams(seed=1, logprobs=2, ignore_eos=True)
        return [result.outputs[0].logprobs for result in llm.generate([tiny.PROSE] * 3, params, lora_request=requests)]

    with LLM(deep) as llm:
        expected = replies(llm)
    assert expected[0] != expected[1] != expected[2] != expected[0]
    with LLM(deep, pipeline_parallel_size=2, speculative_config={"model": str(deep)}) as llm:
        assert replies(llm) == expected
        [stage] = [
            child for child in psutil.Process().children() if "quantmesh_infer.engine.follower" in child.cmdline()
        ]
        stage.kill()
        with pytest.raises(QuantmeshError, match="ranks has stopped"):
            replies(llm)
