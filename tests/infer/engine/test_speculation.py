"""Speculation changes no token and no log-probability, whatever is guessed."""

import functools
import json
import re
import shutil

import pytest
from tokenizers import Tokenizer, models

from quantmesh import LLM, QuantmeshError, SamplingParams
from quantmesh_infer.engine.draft import Draft
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.speculation import speculator
from quantmesh_infer.engine.speculation.planning import StepCost
from quantmesh_loader.sources.model_root import check_within
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit
from tests.support import converter, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.prediction_head import add_head, centred, centred_head_logits
from tests.support.server import launch
from tests.support.stored_llm import stored_llm
from tests.support.traffic import disturbed, text

# With so few tokens to choose from, any source of guesses is right often, and wrong often.
FEW = {"logit_bias": {40: 30, 41: 29, 42: 28}, "ignore_eos": True, "max_tokens": 70, "logprobs": 1}
SCHEMA = {
    "type": "object",
    "properties": {"a rather long name": {"type": "boolean"}, "and another one": {"enum": ["first", "second"]}},
    "required": ["a rather long name", "and another one"],
    "additionalProperties": False,
}
PARAMS = [
    SamplingParams(temperature=0, **FEW),
    SamplingParams(seed=1, **FEW),
    SamplingParams(seed=2, temperature=0.5, top_p=0.9, frequency_penalty=0.1, repetition_penalty=1.01, **FEW),
    SamplingParams(seed=3, temperature=0.3, max_tokens=60, ignore_eos=True, n=2, prompt_logprobs=0),
    SamplingParams(seed=4, max_tokens=100, structured_outputs={"json": SCHEMA}),
]
PROMPTS = [tiny.TOKENS[:length] for length in (70, 33, 48, 17, 5)]


def answers(llm, prompts=PROMPTS, params=PARAMS):
    together = llm.generate(prompts, params)
    alone = [llm.generate([prompt], prompt_params)[0] for prompt, prompt_params in zip(prompts, params, strict=True)]
    return [
        (output.token_ids, output.text, output.cumulative_logprob, output.finish_reason, result.prompt_logprobs)
        for result in (*together, *alone)
        for output in result.outputs
    ]


def counts(llm):
    """Gives the engine's `Load`, and checks that it holds no page or state slot."""
    with llm._driver.idle_engine() as engine:
        assert engine.cache.pool.used == 0
        assert not engine.cache.states or engine.cache.states.pool.used == 0
        return engine.load()


@functools.cache
def answers_without_speculation(model, **options):
    with stored_llm(model, speculative_config="method=none", **options) as plain:
        expected = answers(plain)
        assert counts(plain).draft_tokens == 0
    return expected


def assert_same_answers(model, config, **options):
    expected = answers_without_speculation(model, **options)
    with stored_llm(model, speculative_config=config, **options) as llm:
        assert answers(llm) == expected
        load = counts(llm)
    assert 0 < load.accepted_tokens < load.draft_tokens
    return load


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("qwen"), **MODELS["qwen3_5"])
    add_head(folder)
    return folder


@pytest.fixture
def branch_hits(monkeypatch):
    """Makes rows nearly free, and lists for each accepted guess whether it was off its tree's trunk."""
    hits = []
    accepted = Draft.accepted

    def noted(draft, sampled):
        path = accepted(draft, sampled)
        hits.extend(guess >= draft.trunk_length for guess in path)
        return path

    monkeypatch.setattr(Draft, "accepted", noted)
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    monkeypatch.setattr(speculator, "CPU_EXPONENTS", (0.02,))
    return hits


def test_the_default_changes_nothing(llama):
    assert_same_answers(llama, None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama2", {"kv_cache_memory_bytes": 1_000_000}),
        ("gemma4_e2b", {}),
        pytest.param("gemma3", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in ("deepseek_v3", "gpt_oss", "phi3_128k", "ministral3")
        ),
    ],
)
def test_trees_change_nothing(tmp_path, branch_hits, name, options):
    assert_same_answers(tiny.save(tmp_path, **MODELS[name]), None, **options)
    assert set(branch_hits) == {False, True}


def test_a_draft_models_trees_change_nothing(llama, branch_hits):
    assert_same_answers(llama, {"method": "draft_model", "model": str(llama), "quantization": "rtn"})
    assert set(branch_hits) == {False, True}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "lfm3", "qwen4_exp", "deepseek_v4", "inkling2_loop"])
def test_a_draft_model_changes_nothing_and_shares_the_noise(tmp_path, name):
    model = tiny.save(tmp_path, **MODELS[name])
    config = {"method": "draft_model", "model": str(model), "quantization": "int8", "num_speculative_tokens": 4}
    assert_same_answers(model, config)
    # As its own draft model, the model is always right.
    with stored_llm(model, speculative_config=config | {"quantization": None}) as llm:
        llm.generate([tiny.TOKENS * 9], SamplingParams(seed=1, max_tokens=100, ignore_eos=True))
        load = counts(llm)
    assert load.accepted_tokens == load.draft_tokens > 60


def test_ranks_and_recurrent_layers_change_nothing(qwen):
    assert_same_answers(qwen, "method=ngram,num_speculative_tokens=7", tensor_parallel_size=2)


def test_preemption_changes_nothing(llama):
    assert assert_same_answers(
        llama, "method=ngram,num_speculative_tokens=7", kv_cache_memory_bytes=400_000
    ).preemptions


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_prediction_head_changes_nothing(qwen, ranks):
    assert_same_answers(qwen, "method=mtp,num_speculative_tokens=3", tensor_parallel_size=ranks)


@pytest.mark.parametrize(("name", "as_gguf"), [("qwen3_5", False), ("qwen3_5_moe", True), ("qwen3_next", False)])
def test_a_prediction_heads_logits_equal_transformers(tmp_path, name, as_gguf):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    guess = add_head(model)
    if as_gguf:
        model = converter.convert(model, tmp_path / "model.gguf")
    engine = loading.engine(model, speculative_config="method=mtp,num_speculative_tokens=2", **EXACT)
    # The second time, the head's keys and values come from the prefix cache.
    for cached in (0, 624):
        group = Group(prompts=[{"ids": tiny.TOKENS * 9 + [5] * 4}], sampling=to_message(SamplingParams(temperature=0)))
        engine.add(0, RequestGroup(group, engine.vocab_size), Submit())
        while not (results := engine.step()):
            pass
        assert results[0].output.cached_tokens == cached
        [request] = engine.scheduler.running
        actual = centred_head_logits(engine, request, 7)
        assert relative_error(actual, centred(guess(request.tokens, 7))) < MATCH
        engine.abort(0)


def test_a_stop_string_within_a_draft_ends_the_text_there(llama):
    with stored_llm(llama, speculative_config="method=none") as plain:
        whole = plain.generate([[5]], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True))[0].outputs[0]
        stop = re.findall(r"[a-z]+", whole.text)[-1]
        params = [SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, stop=stop)] * 2
        expected = answers(plain, [[5]] * 2, params)
    config = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 15}
    with stored_llm(llama, speculative_config=config) as llm:
        assert answers(llm, [[5]] * 2, params) == expected
        assert counts(llm).accepted_tokens
    assert expected[0][3] == "stop"


def test_a_grammars_forced_tokens_are_drafts(llama):
    with stored_llm(llama, speculative_config="method=ngram,num_speculative_tokens=15") as llm:
        [result] = llm.generate([[5]], SamplingParams(seed=1, max_tokens=100, structured_outputs={"json": SCHEMA}))
        assert json.loads(result.outputs[0].text).keys() == SCHEMA["properties"].keys()
        assert counts(llm).accepted_tokens > len(result.outputs[0].token_ids) / 3


def test_a_served_draft_model_survives_a_failover_and_shows_in_the_metrics(llama):
    config = json.dumps({"model": str(llama), "method": "draft_model", "num_speculative_tokens": 3})
    with launch(llama, "--served-model-name", "m", "--speculative-config", config) as server:
        whole = text(server.wait().url, 900)
        metrics = server.metrics()
        assert metrics["spec_decode_num_draft_tokens_total"] >= metrics["spec_decode_num_accepted_tokens_total"] > 300
        assert disturbed(server.url, 900, server.worker.kill) == whole
        server.admin("deploy", llama, "--served-model-name", "m", "--speculative-config", "method=none")
        assert text(server.url, 900) == whole


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("method=eagle", "method: input should be 'auto', 'none'"),
        ("method=draft_model", "needs a model"),
        ("method=ngram,model=x", "takes no model"),
        ("num_speculative_token=3", "did you mean 'num_speculative_tokens'"),
        ("num_speculative_tokens=99", "less than or equal to 15"),
        ("method=mtp", "no prediction head is known for llama"),
        ("model=./absent", "absent"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(llama, config, message):
    with pytest.raises(QuantmeshError, match=f"speculative_config: .*{message}"):
        LLM(llama, speculative_config=config)


def test_a_missing_head_and_another_vocabulary_are_refused(llama, tmp_path):
    with pytest.raises(QuantmeshError, match="saved without its prediction head"):
        loading.entry(tiny.save(tmp_path / "qwen", **MODELS["qwen3_5"]), speculative_config="method=mtp")
    other = shutil.copytree(llama, tmp_path / "other")
    Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a")).save(str(other / "tokenizer.json"))
    with pytest.raises(QuantmeshError, match="needs the same vocabulary"):
        LLM(llama, speculative_config={"model": str(other)})
    with pytest.raises(QuantmeshError, match=r"speculative_config: .* leads outside"):
        check_within(ModelOptions(model=other, speculative_config={"model": str(llama)}), str(tmp_path))


def test_vllm_refuses_what_is_asked_for():
    asked = {"model": "m", "speculative_config": "method=ngram"}
    with pytest.raises(QuantmeshError, match="--engine-kwargs"):
        ModelOptions(**asked, engine="vllm")
