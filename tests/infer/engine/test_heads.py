"""By default a model drafts with the head that it brings, or with Gemma 4's assistant, and only where that pays."""

import shutil

import numpy as np
import pytest

from quantmesh import LLM, QuantmeshError, SamplingParams
from quantmesh_infer.engine.speculation import prediction_head, speculator
from quantmesh_infer.engine.speculation.planning import StepCost
from quantmesh_infer.engine.speculation.sampled import SampledDrafter
from quantmesh_loader.sources.companions import prediction_head_of
from quantmesh_loader.sources.model_root import check_within
from quantmesh_protos.entry import has_head
from quantmesh_protos.options import ModelOptions
from tests.support import converter, loading, tiny
from tests.support.assistant import assistant_logits, save_assistant
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.drafting import FEW_TOKENS, finish, note_launches, reply, start, step_until
from tests.support.families import MODELS
from tests.support.hub import mock_hub, use_hub
from tests.support.prediction_head import add_head, centred, centred_head_logits

NONE = {"speculative_config": "method=none"}
PROMPT = tiny.TOKENS[:37]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def qwen_and_guess(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("qwen"), **MODELS["qwen3_5"])
    return folder, add_head(folder)


@pytest.fixture
def qwen(qwen_and_guess):
    return qwen_and_guess[0]


@pytest.fixture(scope="module")
def qwen_files(qwen_and_guess, tmp_path_factory):
    """A folder in which llama.cpp's converter has written the model and its head apart."""
    folder = tmp_path_factory.mktemp("files")
    converter.convert(qwen_and_guess[0], folder / "tiny-F32.gguf", flags=["--no-mtp"])
    converter.convert(qwen_and_guess[0], folder / "mtp-tiny-F32.gguf", flags=["--mtp"])
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("gemma"), **MODELS["gemma4_e2b"])


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return save_assistant(tmp_path_factory.mktemp("assistant"), MODELS["gemma4_e2b"])


@pytest.fixture
def free_guesses(monkeypatch):
    """Makes rows and the head's runs seem nearly free, so that it guesses in every step."""
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    monkeypatch.setattr(speculator, "CPU_EXPONENTS", (0.02,))
    monkeypatch.setattr(SampledDrafter, "expected_chance", lambda *_: 0.9)


@pytest.fixture
def no_drafts(monkeypatch):
    monkeypatch.setattr(speculator.Speculator, "_may_draft", lambda *_: False)


def head_logits(engine, request):
    assert engine._speculator._head.prepare(request)
    return centred_head_logits(engine, request, 7)


def uses_head(model, **options):
    with loading.entry(model, **options) as entry:
        return has_head(entry.manifest.spec)


def test_the_default_head_reads_the_reply_as_transformers_does(qwen_and_guess, no_drafts, monkeypatch):
    monkeypatch.setattr(prediction_head, "_MAX_BACKLOG", 20)
    model, guess = qwen_and_guess
    engine = loading.engine(model, **EXACT)
    start(engine, PROMPT, max_tokens=90)
    # It catches up twice, and then has fallen so far behind that it begins anew.
    for length, first in [(42, 36), (60, 36), (90, 69)]:
        request = step_until(engine, length)
        assert relative_error(head_logits(engine, request), centred(guess(request.tokens, 7, first))) < MATCH


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_head_changes_no_output_even_with_preemption(request, assistant, free_guesses, monkeypatch, name):
    model = request.getfixturevalue(name)
    config = {"model": str(assistant)} if name == "gemma" else None
    replies = []
    for options in (NONE, {"speculative_config": config}):
        engine = loading.engine(model, max_model_len=96, **options)
        engine.cache.pool.limit = 10
        launches = note_launches(engine, monkeypatch)
        by_request = {index: [] for index in range(3)}
        for index in by_request:
            start(engine, PROMPT[index:], index, logit_bias=FEW_TOKENS, max_tokens=40, seed=index)
        while engine.busy:
            for request_id, output in engine.step():
                output.ClearField("cached_tokens")
                output.ClearField("preemptions")
                by_request[request_id].append(output)
        finish(engine)
        replies.append(by_request)
    assert replies[0] == replies[1]
    assert engine.load().preemptions
    assert sum(is_head for _, is_head in launches) > 20


def test_a_head_does_not_run_for_prompts_or_for_many_clients(qwen, monkeypatch):
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    engine = loading.engine(qwen)
    launches = note_launches(engine, monkeypatch)
    for index in range(16):
        start(engine, [*PROMPT[index : index + 8]], index, max_tokens=6)
    finish(engine)
    assert launches
    assert not any(is_head for _, is_head in launches)


def test_a_head_that_is_always_wrong_seldom_runs(qwen, monkeypatch):
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    engine = loading.engine(qwen)
    launches = note_launches(engine, monkeypatch)
    reply(engine, PROMPT, temperature=0, max_tokens=150)
    assert 0 < sum(is_head for _, is_head in launches) < 30


def test_a_head_leaves_the_models_quantization_alone(qwen):
    with loading.entry(qwen, quantization="auto", quant_kwargs="bits_per_weight=16", **NONE) as roomy:
        # This budget holds the model in 8 bits, and would not if the head counted too.
        budget = {"max_bytes": roomy.manifest.shards[0].size}
    for options in ({"quantization": "int4"}, {"quantization": "auto", "quant_kwargs": budget}):
        assert uses_head(qwen, **options)
        assert np.array_equal(loading.logits(qwen, **options), loading.logits(qwen, **options, **NONE))


def test_an_entry_without_a_head_is_shared_only_if_the_checkpoint_has_none(llama, qwen, tmp_path):
    for model, first, second in [(llama, NONE, {}), (shutil.copytree(llama, tmp_path / "copy"), {}, NONE)]:
        with (
            loading.entry(model, tmp_path / "store", **first) as one,
            loading.entry(model, tmp_path / "store", **second) as other,
        ):
            assert one.path == other.path
    assert not uses_head(qwen, store=tmp_path / "store", **NONE)
    assert uses_head(qwen, store=tmp_path / "store")


def test_a_damaged_head_is_left_out_unless_it_is_asked_for(qwen, tmp_path):
    damaged = shutil.copytree(qwen, tmp_path / "damaged")
    tiny.edit_tensors(damaged, {"mtp.norm.weight": None})
    assert "The prediction head is not used" in loading.notices(damaged)
    assert np.array_equal(loading.logits(damaged), loading.logits(qwen, **NONE))
    with pytest.raises(QuantmeshError, match=r"speculative_config: .*mtp\.norm\.weight is missing"):
        loading.entry(damaged, speculative_config="method=mtp")


def test_a_head_comes_from_a_companion_file(qwen_and_guess, qwen_files, no_drafts, tmp_path):
    engine = loading.engine(qwen_files, **EXACT)
    start(engine, PROMPT)
    request = step_until(engine, 42)
    assert relative_error(head_logits(engine, request), centred(qwen_and_guess[1](request.tokens, 7, 36))) < MATCH

    alone = shutil.copy(qwen_files / "tiny-F32.gguf", tmp_path)
    assert not uses_head(alone)
    assert uses_head(alone, speculative_config={"model": str(qwen_files / "mtp-tiny-F32.gguf")})
    companion = tmp_path / "MTP" / "tiny-Q8_0.gguf"
    companion.parent.mkdir()
    companion.write_bytes(b"no GGUF file")
    assert "The prediction head is not used" in loading.notices(alone)
    companion.unlink()
    companion.symlink_to(qwen_files / "mtp-tiny-F32.gguf")
    assert uses_head(alone)
    for named in (alone, tmp_path):
        with pytest.raises(QuantmeshError, match="leads outside"):
            check_within(ModelOptions(model=named), str(tmp_path))


def test_a_companion_is_downloaded_only_if_it_is_wanted(qwen_files, tmp_path, monkeypatch):
    with mock_hub({"owner/tiny": qwen_files}) as (address, downloaded):
        use_hub(monkeypatch, address, tmp_path)
        assert not uses_head("owner/tiny", **NONE)
        assert downloaded == ["tiny-F32.gguf"]
        assert uses_head("owner/tiny")


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("Qwen3.5-4B-Q4_K_M.gguf", "mtp-Qwen3.5-4B-Q8_0.gguf"),
        ("BF16/Qwen3.5-4B-BF16-00001-of-00002.gguf", "mtp-Qwen3.5-4B-BF16.gguf"),
        ("gemma-4-12b-it-UD-Q4_K_XL.gguf", "MTP/gemma-4-12b-it-F16-MTP.gguf"),
        ("Qwen3.5-9B-Q8_0.gguf", None),
        ("Qwen3.5-4B-Base-Q8_0.gguf", None),
    ],
)
def test_a_companion_is_matched_by_its_models_name(model, head):
    files = ["mtp-Qwen3.5-4B-BF16.gguf", "mtp-Qwen3.5-4B-Q8_0.gguf", "MTP/gemma-4-12b-it-F16-MTP.gguf", model]
    assert prediction_head_of(model, files) == head


@pytest.mark.parametrize(
    ("name", "as_gguf"),
    [
        ("gemma4_e2b", False),
        ("gemma4_a4b", True),
        pytest.param("gemma4_e2b", True, marks=SLOW),
        pytest.param("gemma4_12b", False, marks=SLOW),
    ],
)
def test_an_assistants_logits_equal_transformers(tmp_path, no_drafts, name, as_gguf):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    assistant = save_assistant(tmp_path / "assistant", MODELS[name])
    if as_gguf:
        converter.convert(assistant, tmp_path / "mtp-tiny.gguf")
        engine = loading.engine(converter.convert(model, tmp_path / "tiny.gguf"), **EXACT)
    else:
        engine = loading.engine(model, speculative_config={"model": str(assistant)}, **EXACT)
    start(engine, PROMPT[:9], max_tokens=60)
    # The window is first not full, and in the end has left pages behind.
    for length in (10, 49):
        request = step_until(engine, length)
        expected = assistant_logits(model, assistant, request.tokens, 7)
        assert relative_error(head_logits(engine, request), centred(expected)) < MATCH


def test_an_assistant_with_clusters_scores_the_tokens_of_those_as_transformers_does(gemma, tmp_path, no_drafts):
    assistant = save_assistant(tmp_path, MODELS["gemma4_e2b"], clusters=True)
    engine = loading.engine(gemma, speculative_config={"method": "mtp", "model": str(assistant)}, **EXACT)
    start(engine, PROMPT)
    request = step_until(engine, 38)
    expected = assistant_logits(gemma, assistant, request.tokens, 7)
    # Every token outside the chosen clusters has the lowest value.
    is_scored = expected > expected.min(axis=1, keepdims=True)
    actual = head_logits(engine, request)[is_scored].reshape(2, -1)
    assert relative_error(centred(actual), centred(expected[is_scored].reshape(2, -1))) < MATCH


def test_an_assistant_guesses_the_same_on_two_ranks(gemma, assistant):
    config = {"method": "mtp", "model": str(assistant), "num_speculative_tokens": 2}
    with LLM(gemma, speculative_config=config, tensor_parallel_size=2, **EXACT) as llm:
        [result] = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
        with llm._driver.idle_engine() as engine:
            assert engine.load().draft_tokens
            start(engine, PROMPT, temperature=0)
            request = step_until(engine, 38)
            actual = head_logits(engine, request)
            engine.abort(0)
    assert result.outputs[0].token_ids[0] == request.tokens[-1]
    assert relative_error(actual, centred(assistant_logits(gemma, assistant, request.tokens, 7))) < MATCH


def test_an_assistant_for_another_model_is_refused(llama, gemma, assistant, tmp_path):
    other = save_assistant(tmp_path, MODELS["gemma4_e2b"], sliding_window=32)
    for model, config, message in [
        (llama, {"model": str(assistant)}, "cannot draft for a llama model"),
        (gemma, {"model": str(other)}, "no cache with the window"),
        (gemma, {"method": "mtp", "model": str(llama)}, "neither a prediction head nor an assistant"),
    ]:
        with pytest.raises(QuantmeshError, match=f"speculative_config: .*{message}"):
            loading.entry(model, speculative_config=config)
    assert uses_head(gemma, speculative_config={"model": str(assistant), "quantization": "int8"})
