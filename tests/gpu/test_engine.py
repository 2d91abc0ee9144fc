"""The engine on a GPU: steps that are launched ahead, speculation, adapters, embeddings and memory."""

import gc

import numpy as np
import pytest
import torch
import transformers

from quantmesh import LoRARequest, QuantmeshError, SamplingParams
from quantmesh_infer.engine.backends import devices, gpu_memory
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_kernels.gpu.low_rank import Adapters
from quantmesh_kernels.gpu.step import GpuStep
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit
from tests.support import adapters, embedders, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.gpu import SMALL
from tests.support.prediction_head import add_head
from tests.support.stored_llm import stored_llm

IN_FLOAT32 = {"device": "cuda", "dtype": "float32"}
# With so few tokens to choose from, any source of guesses is right often, and wrong often.
FEW = {"logit_bias": {40: 30, 41: 29}, "ignore_eos": True, "max_tokens": 12, "logprobs": 1}
LISTS = {"regex": r"(ab, |ba, ){3}end"}
needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a real card's memory can be measured")


def generate(llm, prompts, params, **options):
    """Gives the tokens of each reply, and its total log-probability."""
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, **options)]
    return [output.token_ids for output in outputs], [output.cumulative_logprob or 0 for output in outputs]


def assert_as_on_the_cpu(model, prompts, params, cpu_options=None, **options):
    """Compares the replies on both devices, and gives the GPU engine's `Load`."""
    with stored_llm(model, device="cpu", **EXACT, **cpu_options or {}) as cpu:
        expected_tokens, expected_logprobs = generate(cpu, prompts, params)
    with stored_llm(model, **IN_FLOAT32, **options) as gpu:
        tokens, logprobs = generate(gpu, prompts, params)
        with gpu._driver.idle_engine() as engine:
            load = engine.load()
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert load.used_pages == 0
    return load


def test_steps_that_are_launched_ahead_give_the_cpus_text(small):
    prompts = [tiny.TOKENS[:14], tiny.TOKENS[:3], tiny.TOKENS[:15], tiny.TOKENS[5:9]]
    params = [
        SamplingParams(seed=1, top_p=0.8, max_tokens=8, min_tokens=8),
        SamplingParams(seed=2, frequency_penalty=1, repetition_penalty=1.5, **FEW | {"max_tokens": 5}),
        SamplingParams(seed=3, prompt_logprobs=0, max_tokens=8, ignore_eos=True),
        SamplingParams(seed=4, structured_outputs=LISTS, max_tokens=9),
    ]
    with stored_llm(small, device="cpu", **EXACT) as cpu:
        third = cpu.generate(prompts[2:3], params[2:3])[0].outputs[0].token_ids[2]
    params[2] = params[2].model_copy(update={"stop_token_ids": (third,)})  # No plan foresees this end.
    assert_as_on_the_cpu(small, prompts, params, speculative_config="method=none", max_num_seqs=3)


def test_a_reply_that_crosses_longropes_switch_while_its_token_is_awaited_goes_on(tmp_path):
    folder = tiny.save(tmp_path, **MODELS["phi3_128k"] | {"num_hidden_layers": 1})
    assert_as_on_the_cpu(folder, [tiny.TOKENS[:30]], SamplingParams(seed=1, **FEW), speculative_config="method=none")


def test_a_step_is_launched_before_the_tokens_of_the_one_before_are_read(small, monkeypatch):
    launched = []
    launch = GpuStep.launch
    engine = loading.engine(small, **IN_FLOAT32, speculative_config="method=none")
    monkeypatch.setattr(GpuStep, "launch", lambda step, batch: launched.append(batch["tokens"]) or launch(step, batch))
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, frequency_penalty=1, logprobs=2)
    engine.add(0, RequestGroup(Group(prompts=[{"ids": [7, 8]}], sampling=to_message(params)), 323), Submit())
    assert [(len(engine.step()), len(launched)) for _ in range(3)] == [(1, 2), (1, 3), (1, 3)]
    assert [tokens.tolist() for tokens in launched] == [[7, 8], [-1], [-1]]
    assert not engine.busy


def test_a_request_that_is_preempted_while_its_token_is_awaited_goes_on(small):
    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=0)
    three_pages = {"max_model_len": 32, "kv_cache_memory_bytes": 3 * 2 * 16 * 64 * 4}
    prompts = [tiny.TOKENS[:14], tiny.TOKENS[20:34]]
    assert assert_as_on_the_cpu(small, prompts, params, speculative_config="method=none", **three_pages).preemptions


@pytest.mark.parametrize("method", ["ngram", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_speculation_gives_the_cpus_text(small, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"model": str(small), "quantization": "int8"} if method == "draft_model" else {}
    params = [
        SamplingParams(seed=2, frequency_penalty=0.3, repetition_penalty=1.01, **FEW),
        SamplingParams(seed=4, structured_outputs=LISTS, max_tokens=12, logprobs=0),
    ]
    load = assert_as_on_the_cpu(small, [[40, 41, 40, 40], [5]], params, speculative_config=config)
    assert 0 < load.accepted_tokens < load.draft_tokens


def test_by_default_a_reply_that_repeats_itself_is_drafted(small):
    params = SamplingParams(temperature=0, logit_bias={40: 100}, max_tokens=40)
    assert assert_as_on_the_cpu(small, [[40] * 20], params).accepted_tokens > 10


@pytest.mark.slow
def test_a_prediction_head_gives_the_cpus_text(tmp_path):
    sizes = {"num_key_value_heads": 1, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {"linear_num_value_heads": 2, "linear_key_head_dim": 12, "linear_value_head_dim": 16}
    folder = tiny.save(tmp_path, **MODELS["qwen3_5"] | SMALL | sizes)
    add_head(folder)
    config = {"speculative_config": "method=mtp,num_speculative_tokens=2"}
    params = SamplingParams(seed=1, **FEW | {"max_tokens": 8})
    assert assert_as_on_the_cpu(folder, [[5, 6, 7]], params, config, **config).draft_tokens


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_adapters_match_peft_and_each_request_has_its_own(small, tmp_path, ranks):
    if devices.count_gpus() < ranks:
        pytest.skip("there is one GPU")
    tokens = tiny.TOKENS[:18]
    settings = [{"rank_pattern": {"up_proj": 20}}, {"target_modules": ["v_proj", "gate_proj"], "seed": 1}]
    folders = [adapters.save(small, tmp_path / str(index), **setting) for index, setting in enumerate(settings)]
    requests = [LoRARequest(str(index), index + 1, folder) for index, folder in enumerate(folders)]
    expected = [tiny.logits(small, tokens), *(adapters.logits(small, folder, tokens) for folder in folders)]
    assert relative_error(expected[0], expected[2]) > 100 * MATCH
    with stored_llm(small, **IN_FLOAT32, tensor_parallel_size=ranks) as llm:
        assert relative_error(llm.logits(tokens, lora_request=requests[0]), expected[1]) < MATCH
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        _, logprobs = generate(llm, [tokens] * 3, params, lora_request=[None, *requests])
    assert logprobs == pytest.approx(
        [float(torch.tensor(logits[-1]).log_softmax(0).max()) for logits in expected], abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 18])
def test_an_adapter_on_quantized_weights_in_16_bits_matches_the_cpu(small, tmp_path, length):
    request = LoRARequest("a", 1, adapters.save(small, tmp_path))
    options = {"quantization": "int4", "dtype": "float16"}
    with stored_llm(small, device="cpu", **EXACT, **options) as cpu, stored_llm(small, device="cuda", **options) as gpu:
        actual, expected = (llm.logits(tiny.TOKENS[:length], lora_request=request) for llm in (gpu, cpu))
    assert relative_error(actual, expected) < 4e-3


def test_an_adapter_that_the_gpu_has_no_room_for_is_refused_and_the_model_goes_on(small, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Adapters, "add", out_of_memory)
    with stored_llm(small, **IN_FLOAT32) as llm:
        with pytest.raises(QuantmeshError, match="no room for the adapter"):
            llm.logits([5], lora_request=LoRARequest("a", 1, adapters.save(small, tmp_path)))
        assert relative_error(llm.logits([5]), tiny.logits(small, [5])) < MATCH


def test_embeddings_and_scores_match_transformers(tmp_path):
    texts = ["the end of the harbour", "a tower"]
    folder = embedders.save_bert(tmp_path / "embedder")
    with stored_llm(embedders.add_modules(folder, "mean_tokens"), device="cuda") as llm:
        results = llm.embed(texts)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    for result in results:
        expected = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0).numpy()
        assert relative_error(np.array(result.outputs.embedding), expected) < MATCH

    folder = embedders.save_bert(tmp_path / "reranker", transformers.BertForSequenceClassification, num_labels=1)
    with stored_llm(folder, device="cuda") as llm:
        scores = [result.outputs.score for result in llm.score("the keeper", texts)]
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        ["the keeper"] * 2, texts, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    np.testing.assert_allclose(scores, model(**pairs).logits[:, 0].sigmoid(), atol=1e-4)


def test_a_models_share_does_not_depend_on_what_others_hold(small):
    options = ModelOptions(model=small, device="cuda")
    with loading.entry(small, device="cuda") as entry:
        alone, beside, squeezed = (
            gpu_memory.plan_budget(entry.manifest, 0, options, 16 << 30, free << 30) for free in (80, 56, 8)
        )
        with pytest.raises(QuantmeshError, match="other programs have left 1,000;"):
            gpu_memory.plan_budget(entry.manifest, 0, options, 16 << 30, 1000)
    assert alone == beside
    assert (alone.fixed_bytes + alone.cache_bytes, alone.notice) == (16 << 30, "")
    assert squeezed.fixed_bytes + squeezed.cache_bytes == 8 << 30
    assert "other programs have left only" in squeezed.notice


@needs_a_card
def test_closing_frees_the_cards_memory_although_a_stream_is_still_open(small):
    gc.collect()
    before = torch.cuda.memory_allocated()
    llm = stored_llm(small, device="cuda", max_num_seqs=1024)
    stream = llm.generate_stream("The", SamplingParams(max_tokens=50, ignore_eos=True))
    for _ in range(5):
        next(stream)
    assert torch.cuda.memory_allocated() > before + (256 << 20)
    llm.close()
    assert torch.cuda.memory_reserved() < before + (128 << 20)  # Torch keeps cuBLAS's workspaces.
