"""What a vLLM on a GPU would be handed, read here by transformers and compressed-tensors."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from quantmesh import QuantmeshError
from quantmesh.vllm_plugin.tensors import as_checkpoint, for_our_kernels
from quantmesh_infer.model.shard import map_shard
from tests.support import compressed, gptq, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.gguf_export import Type, export

FOR_VLLM = {"engine": "vllm", "device": "cuda"}


def method(model, **options):
    with loading.entry(model, **FOR_VLLM, **options) as entry:
        name = json.loads((entry.path / "config.json").read_text()).get("quantization_config", {}).get("quant_method")
        assert bool(for_our_kernels(map_shard(entry))) == (name == "quantmesh")
    return name


def handed_over(model, folder, **options):
    assert method(model, **options) == "compressed-tensors"
    with loading.entry(model, **FOR_VLLM, **options) as entry:
        shutil.copytree(entry.path, folder)
        tensors = {name: tensor.clone() for name, tensor in as_checkpoint(map_shard(entry))}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "quantization", "overrides"),
    [
        ("gemma2", "int4", ""),
        ("phi3", "int8", ""),
        ("qwen2", "rtn", "num_bits=4,symmetric=false,group_size=64,ignore=re:.*1.mlp.down_proj"),
        ("llama3", "fp8", ""),
    ],
)
def test_load_time_methods_become_compressed_tensors(tmp_path, name, quantization, overrides):
    """The embedding and the head stay dense, since expanding them to bfloat16 would round them."""
    model = tiny.save(tmp_path / "model", dtype=torch.bfloat16, **MODELS[name])
    options = {"quantization": quantization, "quant_kwargs": f"{overrides},ignore=re:.*(lm_head|embed_tokens)"}
    expected = loading.logits(model, **EXACT, **options)
    assert relative_error(tiny.logits(handed_over(model, tmp_path / "out", **options)), expected) < MATCH


def test_a_q4_0_file_becomes_compressed_tensors(llama, tmp_path):
    file = export(llama, tmp_path / "model.gguf", lambda name: Type.Q4_0 if name.startswith("blk") else Type.F16)
    assert relative_error(tiny.logits(handed_over(file, tmp_path / "out")), loading.logits(file, **EXACT)) < MATCH


def test_a_compressed_tensors_checkpoint_keeps_its_own_scheme(llama, tmp_path):
    compressed.write(llama, tmp_path / "model", {"W8A8": ["Linear"]})
    assert (tiny.logits(handed_over(tmp_path / "model", tmp_path / "out")) == tiny.logits(tmp_path / "model")).all()


def test_what_vllm_cannot_hold_exactly_goes_to_the_plugin(llama, tmp_path):
    gptq.write(llama, tmp_path / "act-order", desc_act=True)
    q4_0 = export(llama, tmp_path / "q4_0.gguf", Type.Q4_0)
    assert method(llama) is None
    assert method(tmp_path / "act-order") == "quantmesh"
    assert method(export(llama, tmp_path / "q4_1.gguf", Type.Q4_1)) == "quantmesh"
    # vLLM would round the float16 scales to bfloat16.
    assert method(q4_0, dtype="bfloat16") == "quantmesh"
    assert method(llama, quantization="deepspeedfp", quant_kwargs="num_bits=6") == "quantmesh"
    # vLLM fuses k_proj with q_proj, so they cannot differ.
    assert method(llama, quantization="int4", quant_kwargs="ignore=k_proj") == "quantmesh"
    assert method(q4_0, engine_kwargs="quantization=quantmesh") == "quantmesh"


@pytest.mark.parametrize("model_type", ["olmo2", "granite"], ids=["unknown", "only for the native engine"])
def test_other_architectures_are_passed_through_but_not_quantized(tmp_path, model_type):
    tiny.save(tmp_path, model_type=model_type)
    assert "vLLM reads the checkpoint itself" in loading.notices(tmp_path, **FOR_VLLM)
    with pytest.raises(QuantmeshError, match=f"'{model_type}'.*, so it cannot be quantized"):
        loading.entry(tmp_path, quantization="int4", **FOR_VLLM)


def test_one_deployments_template_does_not_reach_another_through_the_entry(tmp_path):
    def template(**options):
        with loading.entry(model, **FOR_VLLM, **options) as entry:
            return json.loads((entry.path / "tokenizer_config.json").read_text())["chat_template"]

    model = tiny.save(tmp_path / "model")
    assert template(chat_template="{{ 'mine' }}") == transformers.AutoTokenizer.from_pretrained(model).chat_template
    other = shutil.copytree(model, tmp_path / "other")
    for source in ("{{ 1 }}", "{{ 2 }}"):
        (other / "chat_template.jinja").write_text(source)
        assert template(tokenizer=other) == source
