"""LoRA adapters in `LLM`, against PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantmesh import LLM, LoRARequest, QuantmeshError, SamplingParams
from quantmesh_infer.engine.factory import open_engine
from quantmesh_loader.adapters.entry import check_target, ensure_adapter
from quantmesh_loader.entries.store import Store
from quantmesh_protos.options import DeployOptions, ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource
from tests.support import adapters, converter, gptq, loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import MODELS


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return adapters.save(llama, tmp_path_factory.mktemp("adapter"))


def adapted_logits(model, adapter, **options):
    """Loads the model and the adapter in this process, which is quicker than `LLM`."""
    with loading.entry(model, **options) as base:
        entry, _ = ensure_adapter(AdapterSource(path=str(adapter)), base, Store(str(base.path.parent)), lambda *_: None)
        with entry:
            engine = open_engine(base, ModelOptions(model=model, **options))
            engine.set_adapters({"a": [str(entry.path)]})
            return engine.logits(tiny.TOKENS, "a")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "r": 1, "lora_alpha": 3},
        {"rank_pattern": {"layers.1.mlp.up_proj": 70}, "alpha_pattern": {"^model.layers.0.self_attn.[ko]_proj": 30}},
    ],
)
def test_logits_match_peft(llama, tmp_path, settings):
    folder = adapters.save(llama, tmp_path, **settings)
    expected = adapters.logits(llama, folder)
    assert relative_error(tiny.logits(llama), expected) > 100 * MATCH
    assert relative_error(adapted_logits(llama, folder, **EXACT), expected) < MATCH


@pytest.mark.parametrize("name", ["phi3", "gemma3", "qwen3_5", "lfm2"])
def test_fused_and_recurrent_modules_match_peft(tmp_path, name):
    model = tiny.save(tmp_path / "model", **MODELS[name])
    folder = adapters.save(model, tmp_path / "adapter")
    assert relative_error(adapted_logits(model, folder, **EXACT), adapters.logits(model, folder)) < MATCH


def test_either_format_fits_either_base(llama, adapter, tmp_path):
    expected = adapters.logits(llama, adapter)
    base = converter.convert(llama, tmp_path / "base.gguf")
    file = adapters.to_gguf(llama, adapter, tmp_path / "adapter.gguf")
    for model, adapter_path in ((base, adapter), (base, file), (llama, file)):
        assert relative_error(adapted_logits(model, adapter_path, **EXACT), expected) < MATCH
    for rounding in ({"quant_kwargs": "rotate=false"}, {"quant_kwargs": "rotate=true,group_size=32"}):
        assert relative_error(adapted_logits(llama, adapter, quantization="int8", **rounding), expected) < MATCH_INT8
    with pytest.raises(QuantmeshError, match="is no LoRA adapter"):
        adapted_logits(llama, base)


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_act_order_base_matches_on_any_number_of_ranks(llama, adapter, tmp_path, ranks):
    reference = gptq.write(llama, tmp_path / "gptq", desc_act=True, group_size=32)
    with LLM(tmp_path / "gptq", tensor_parallel_size=ranks, **EXACT) as llm:
        logits = llm.logits(tiny.TOKENS, lora_request=LoRARequest("a", 1, adapter))
    assert relative_error(logits, adapters.logits(reference, adapter)) < MATCH


def test_adapters_share_a_batch_and_no_prefix(llama, adapter, tmp_path):
    other = adapters.save(llama, tmp_path, seed=1, r=3)
    requests = [LoRARequest("a", 1, adapter), None, LoRARequest("b", 2, other)] * 4
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
    with LLM(llama, quantization="int4", tensor_parallel_size=2) as llm:
        alone = [llm.generate(tiny.TOKENS, params, lora_request=request)[0] for request in requests[:3]]
        together = llm.generate([tiny.TOKENS] * len(requests), params, lora_request=requests)
        pieces = llm.generate_stream(tiny.TOKENS, params, lora_request=requests[0])
        streamed = [token for piece in pieces for token in piece.token_ids]
        with pytest.raises(QuantmeshError, match="lora_request: give one, or one for each of 1"):
            llm.generate("a", lora_request=requests)
    assert [result.num_cached_tokens for result in alone] == [0, 0, 0]
    assert together[0].num_cached_tokens == 64
    assert together == alone * 4
    assert streamed == alone[0].outputs[0].token_ids
    assert len({tuple(result.outputs[0].token_ids) for result in alone}) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\) is not supported"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_. is not supported"),
        ({"target_modules": ["lm_head"]}, "adapting lm_head is not supported"),
    ],
)
def test_what_is_more_than_lora_is_refused_by_name(llama, tmp_path, settings, message):
    with pytest.raises(QuantmeshError, match=message):
        adapted_logits(llama, adapters.save(llama, tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' changes the base model"),
        ({"use_tomorrows_method": True}, "use_tomorrows_method is not supported"),
        ({"r": 8}, "the rank 8, and its tensors have 6"),
        ({"lora_alpha": "9"}, "lora_alpha should be a number"),
        ({"alpha_pattern": {"(": 1}}, "no pattern"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(llama, adapter, tmp_path, changes, message):
    folder = shutil.copytree(adapter, tmp_path / "edited")
    tiny.edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(QuantmeshError, match=message):
        adapted_logits(llama, folder)


def test_a_config_as_an_editor_saves_it_gives_the_same_logits(llama, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "edited")
    file = folder / "adapter_config.json"
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(adapted_logits(llama, folder), adapted_logits(llama, adapter))


def test_an_adapter_that_does_not_fit_is_refused(llama, adapter, tmp_path):
    with pytest.raises(QuantmeshError, match=r"this model has no model\.layers\.1\."):
        adapted_logits(tiny.save(tmp_path / "shallow", num_hidden_layers=1), adapter)
    with pytest.raises(QuantmeshError, match=r"for \[256, 512\], and this model's is \[256, 320\]"):
        adapted_logits(tiny.save(tmp_path / "narrow", intermediate_size=320), adapter)
    with pytest.raises(QuantmeshError, match="is no adapter"):
        adapted_logits(llama, llama)
    file = shutil.copytree(adapter, tmp_path / "edited") / "adapter_model.safetensors"
    (name, values), *others = load_file(file).items()
    for tensors, message in (
        (others, "needs a lora_A and a lora_B"),
        ([(name, values * torch.nan), *others], "not finite"),
    ):
        save_file(dict(tensors), file)
        with pytest.raises(QuantmeshError, match=message):
            adapted_logits(llama, file.parent)


def test_vllm_takes_no_adapters():
    with pytest.raises(QuantmeshError, match="native engine"):
        check_target(ModelOptions(model="m", engine="vllm"))


def test_lora_modules_takes_the_forms_of_vllm():
    given = ["a=x=y", json.dumps({"name": "b", "path": "z", "base_model_name": "m"})]
    assert DeployOptions(model="m", lora_modules=given).lora_modules == {"a": "x=y", "b": "z"}
    for wrong in ("path", ["a=x", "a=y"], ["{"], [{"name": "a", "path": "x", "scale": 2}]):
        with pytest.raises(QuantmeshError, match="lora_modules"):
            DeployOptions(model="m", lora_modules=wrong)
