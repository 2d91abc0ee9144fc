"""Layouts of published checkpoints that today's writers do not produce by default."""

import shutil

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

from quantmesh import QuantmeshError
from quantmesh_loader.families import deepseek_v3
from quantmesh_loader.settings import Settings
from tests.support import converter, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS

MISTRAL = {"activation_scheme": "static", "dequantize": False, "weight_block_size": None}
QWEN = {"activation_scheme": "dynamic", "weight_per_tensor": False, "act_per_tensor": False}


def round_to_fp8(weight, block):
    """Gives the codes, the scales and the values that they stand for. The last two axes are the matrix."""
    tall, wide = block or weight.shape[-2:]
    grid = (*weight.shape[:-2], -(-weight.shape[-2] // tall), -(-weight.shape[-1] // wide))
    scales = (weight.abs().max() / 448 * (1 + 3 * torch.rand(grid))).bfloat16()
    spread = scales.float().repeat_interleave(tall, -2).repeat_interleave(wide, -1)
    spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def write_fp8(dense, folder, config):
    """Rounds the layers' projections, and gives a folder of the dense weights that the result stands for."""
    shutil.copytree(dense, folder)
    stored = {}
    values = {}
    for name, weight in load_file(dense / "model.safetensors").items():
        if not name.endswith(("_proj.weight", "_proj")) or "vis" in name:
            continue
        stored[name], scales, values[name] = round_to_fp8(weight, config["weight_block_size"])
        stored[f"{name}_scale_inv"] = scales.squeeze() if scales.numel() == 1 else scales
        if config["activation_scheme"] == "static":
            prefix = name.removesuffix("weight") if weight.ndim == 2 else f"{name}_"
            stored[f"{prefix}activation_scale"] = torch.full(weight.shape[:-2], 0.01)
    tiny.edit_tensors(folder, stored)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **config})
    reference = shutil.copytree(dense, folder.with_name("reference"))
    tiny.edit_tensors(reference, values)
    return reference


@pytest.mark.parametrize(
    ("name", "config"), [("ministral3", MISTRAL), ("qwen3_5_moe", QWEN | {"weight_block_size": [32, 32]})]
)
def test_fp8_as_mistral_and_qwen_publish_it_matches_transformers(tmp_path, name, config):
    folder = tmp_path / "fp8"
    write_fp8(tiny.save(tmp_path / "dense", **MODELS[name]), folder, config)
    decoded = tiny.load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(decoded.float())) < MATCH


@pytest.mark.parametrize(
    ("transposed", "config"),
    [(False, MISTRAL), (False, QWEN | {"weight_block_size": [32, 48]}), (True, QWEN | {"weight_block_size": [32, 32]})],
)
def test_fp8_experts_in_one_stack_match_their_dense_values(tmp_path, transposed, config):
    dense = tiny.save(tmp_path / "dense", **MODELS["qwen3_vl_moe"])
    stacks = {name: stack for name, stack in tiny.load(dense).state_dict().items() if ".experts." in name}
    apart = {name: None for name in load_file(dense / "model.safetensors") if ".experts." in name}
    tiny.edit_tensors(dense, apart | {name: stack.mT if transposed else stack for name, stack in stacks.items()})
    folder = tmp_path / "fp8"
    expected = tiny.logits(write_fp8(dense, folder, config))
    assert relative_error(loading.logits(folder, **EXACT), expected) < MATCH

    tiny.edit_tensors(folder, {f"{next(iter(stacks))}_scale_inv": torch.ones(1, 7, 7)})
    with pytest.raises(QuantmeshError, match=r"weight_block_size.* contradicts .*scale_inv has shape"):
        loading.entry(folder)


def write_older_gguf(folder, path, fused, split, change_keys=lambda _: None):
    """Writes what today's converter does, but with one module as safetensors hold it, in place of its `split` parts."""
    reader = gguf.GGUFReader(converter.convert(folder, path.with_name("new.gguf")))
    architecture = reader.fields.pop("general.architecture").contents()
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    change_keys(values)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in values.items():
        writer.add_key_value(key, value, *reader.fields[key].types)
    for tensor in reader.tensors:
        if tensor.name.split(".")[-2] not in split:
            writer.add_tensor(tensor.name, tensor.data)
    for name, weight in load_file(folder / "model.safetensors").items():
        if module := fused.get(name.split(".")[-2]):
            writer.add_tensor(f"blk.{name.split('.')[2]}.{module}.weight", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_qwen3_next_file_with_one_fused_input_projection_matches_transformers(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["qwen3_next"])
    file = write_older_gguf(folder, tmp_path / "old.gguf", {"in_proj_qkvz": "ssm_in"}, ("attn_qkv", "attn_gate"))
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(folder)) < MATCH


def test_a_deepseek_file_with_keys_and_values_in_one_projection_matches_transformers(tmp_path):
    def describe_whole_heads(values):
        values["deepseek2.attention.head_count_kv"] = values["deepseek2.attention.head_count"]
        for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
            values[key] = values.pop(f"{key}_mla")

    folder = tiny.save(tmp_path / "model", **MODELS["deepseek_v3"])
    fused = {"kv_b_proj": "attn_kv_b"}
    file = write_older_gguf(folder, tmp_path / "old.gguf", fused, ("attn_k_b", "attn_v_b"), describe_whole_heads)
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(folder)) < MATCH


def test_a_deepseek_v3_file_that_omits_its_groups_of_experts_routes_as_published():
    published = transformers.DeepseekV3Config()
    metadata = {
        "embedding_length": published.hidden_size,
        "expert_count": published.n_routed_experts,
        "expert_used_count": published.num_experts_per_tok,
        "expert_shared_count": published.n_shared_experts,
        "expert_feed_forward_length": published.moe_intermediate_size,
        "attention.kv_lora_rank": published.kv_lora_rank,
        "attention.key_length": published.qk_head_dim,
        "attention.value_length": published.v_head_dim,
        "rope.dimension_count": published.qk_rope_head_dim,
    }

    def groups(**changes):
        config = deepseek_v3.FAMILY.gguf.read_config(Settings("file", metadata | changes))
        return config["n_group"], config["topk_group"]

    assert groups() == (published.n_group, published.topk_group)
    assert groups(expert_count=384) == groups(expert_group_count=1) == (1, 1)
