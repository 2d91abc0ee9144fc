"""Every family against transformers, from safetensors and from GGUF."""

import functools
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantmesh import QuantmeshError
from quantmesh_loader import inspection
from quantmesh_loader.families import all_families
from quantmesh_protos.options import ModelOptions
from tests.support import converter, llama_cpp, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import FACTORS, FAMILIES, GEMMA, MODELS, rope
from tests.support.gguf_export import Type, export, read_tensors

# Together these models have every kind of mixer and of experts.
ONE_OF_EACH_BLOCK = ("llama3", "qwen3_5_moe", "gemma4_e2b", "gpt_oss", "lfm2", "deepseek_v3", "nemotron3")


def error(model, expected, tokens=tiny.TOKENS, **options):
    return relative_error(loading.logits(model, tokens, **EXACT, **options), expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model and its logits in transformers. Tests must not change the folder."""

    @functools.cache
    def save(name):
        folder = tiny.save(tmp_path_factory.mktemp(name), **MODELS[name])
        return folder, tiny.logits(folder)

    return save


@pytest.mark.parametrize("name", MODELS)
def test_safetensors_and_gguf_match_transformers(saved, tmp_path, name):
    folder, expected = saved(name)
    assert error(folder, expected) < MATCH
    entry = FAMILIES[MODELS[name]["model_type"]]
    assert ("vision tower is not loaded" in loading.notices(folder)) == bool(entry.wrapper)
    if name == "qwen3_vl_moe":
        # Its experts were published transposed, and llama.cpp's converter takes only that layout.
        folder = shutil.copytree(folder, tmp_path / "published")
        stacks = {key: stack for key, stack in load_file(folder / "model.safetensors").items() if ".experts." in key}
        tiny.edit_tensors(folder, {key: stack.transpose(1, 2) for key, stack in stacks.items()})
        assert error(folder, expected) < MATCH
    if entry.converts:
        # The converter leaves the window out of a Mistral's file.
        seen = 16 if name == "mistral" else len(tiny.TOKENS)
        file = converter.convert(folder, tmp_path / "model.gguf")
        assert error(file, expected[:seen], tiny.TOKENS[:seen]) < MATCH


@pytest.mark.parametrize("name", slow_except(MODELS, *ONE_OF_EACH_BLOCK))
def test_inspect_predicts_the_size_of_the_entry(saved, name):
    folder, _ = saved(name)
    described, *_ = inspection.inspect(ModelOptions(model=folder), print)
    with loading.entry(folder) as stored:
        assert described["memory_bytes"] == pytest.approx(stored.manifest.shards[0].size, rel=0.01)


@pytest.mark.parametrize("name", slow_except(MODELS, *ONE_OF_EACH_BLOCK))
def test_int8_stays_close_to_transformers(saved, name):
    folder, expected = saved(name)
    rounded = loading.logits(folder, quantization="int8", **EXACT)
    # Rounding may change the experts of a token or two, so the median token is judged.
    assert np.median(list(map(relative_error, rounded, expected))) < 2 * MATCH_INT8


@pytest.mark.parametrize(
    "name", ["llama3", "yarn", "mistral", "mixtral", "qwen3_moe", "phi2", "phi3_128k", "gemma2", "gemma3"]
)
def test_llama_cpp_reads_the_same_model_in_the_files_that_tests_write(saved, tmp_path, name):
    folder, expected = saved(name)
    file = export(folder, tmp_path / "model.gguf", Type.F32)
    assert error(file, expected) < MATCH
    seen = 16 if name == "mistral" else len(tiny.TOKENS)  # llama.cpp ignores its window.
    assert relative_error(llama_cpp.logits(file, tiny.TOKENS[:seen]), expected[:seen]) < 0.02


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("llama3", {}, {"rope_freqs.weight": None}),
        ("yarn", {"qwen2.rope.scaling.type": "linear"}, {}),
        ("mistral", {"llama.attention.sliding_window": None}, {}),
        ("phi3_128k", {"phi3.rope.scaling.attn_factor": None}, {}),
        ("gemma2", {"gemma2.attn_logit_softcapping": 0.0}, {}),
        ("gemma3", {"gemma3.rope.freq_base_swa": 1e6}, {}),
        ("mixtral", {"llama.expert_used_count": 3}, {}),
    ],
)
def test_each_feature_shows_in_the_logits(saved, tmp_path, name, metadata, tensors):
    folder, expected = saved(name)
    assert error(export(folder, tmp_path / "model.gguf", Type.F32, metadata, tensors), expected) > 30 * MATCH


def test_gemmas_norms_in_gguf_already_include_their_offset_of_one(saved, tmp_path):
    folder, expected = saved("gemma2")
    raw = {name: values - 1 for name, values in read_tensors(folder) if name.endswith("norm.weight")}
    assert error(export(folder, tmp_path / "model.gguf", Type.F32, tensors=raw), expected) > 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
        MODELS["qwen3_moe"] | {"norm_topk_prob": False},
        MODELS["gemma2"] | {"query_pre_attn_scalar": 24},
        {"model_type": "phi3", "partial_rotary_factor": 0.75},
        rope("yarn", factor=4.0, original_max_position_embeddings=256, beta_fast=8.0, attention_factor=1.3),
        rope("dynamic", factor=2.0),
        {"model_type": "smollm3", "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 16},
        {"model_type": "granite", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        MODELS["qwen3_vl"] | {"tie_word_embeddings": True},
        MODELS["lfm2"] | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
        MODELS["deepseek_v3"] | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        MODELS["nemotron3"] | {"hybrid_override_pattern": "M-*M-", "use_bias": True, "mlp_bias": True},
        MODELS["granite_hybrid"]
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False},
    ],
    ids=lambda settings: settings.get("model_type", "rope"),
)
def test_settings_that_gguf_lacks(tmp_path, settings):
    assert error(tiny.save(tmp_path, **settings), tiny.logits(tmp_path)) < MATCH


@pytest.mark.parametrize("name", ["yarn", "llama3"])
def test_an_original_context_at_the_top_level_goes_before_the_ropes_own(tmp_path, name):
    before = tiny.logits(tiny.save(tmp_path, **MODELS[name]))
    tiny.edit_json(tmp_path / "config.json", original_max_position_embeddings=200)
    assert error(tmp_path, tiny.logits(tmp_path)) < MATCH < error(tmp_path, before)


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("phi3_128k", {"rope_theta": 1e4, "rope_scaling": {"type": "su", **FACTORS}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma2", {}),
        ("phi2", {"partial_rotary_factor": 0.4}),
    ],
)
def test_configs_in_the_form_that_was_published(saved, tmp_path, name, older):
    original, expected = saved(name)
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **older)
    assert error(tmp_path, expected) < MATCH


def test_gemma4_as_published_has_other_keys_and_unread_tensors(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["gemma4_e2b"])
    expected = tiny.logits(folder)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    del config["per_layer_config"]
    tiny.edit_json(
        folder / "config.json", text_config=config | {"global_head_dim": 64, "use_bidirectional_attention": "vision"}
    )
    stored = load_file(folder / "model.safetensors")
    kept = {
        name.replace(".0.", ".2."): stored[name]
        for name in stored
        if re.search(r"model.layers.0.self_attn.[kv]_", name)
    }
    assert len(kept) == 3
    tiny.edit_tensors(folder, kept)
    assert error(folder, expected) < MATCH
    assert error(converter.convert(folder, tmp_path / "model.gguf"), expected) < MATCH


def test_dense_nemotron_as_published(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["nemotron3"] | {"hybrid_override_pattern": "M-*M-"})
    expected = tiny.logits(folder)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if not re.search("moe|expert|block_type|^n_group$|topk", key)}
    config |= {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5, "time_step_limit": [0.0, math.inf]}
    (folder / "config.json").write_text(json.dumps(config))
    assert error(folder, expected) < MATCH
    # Under its real type, the converter would add transformers' default experts.
    tiny.edit_json(folder / "config.json", model_type="unknown")
    assert error(converter.convert(folder, tmp_path / "model.gguf"), expected) < MATCH


def test_a_further_layer_is_left_out_only_as_a_declared_draft_head(tmp_path):
    expected = tiny.logits(tiny.save(tmp_path, **MODELS["glm4_moe"]))
    tiny.edit_tensors(tmp_path, {"model.layers.2.eh_proj.weight": torch.zeros(256, 512)})
    tiny.edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert error(tmp_path, expected) < MATCH
    tiny.edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(QuantmeshError, match=r"uses the tensor model\.layers\.2\.eh_proj"):
        loading.entry(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt_oss", "swiglu_limit", 10.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("granite_hybrid", "time_step_limit", [0.0, 0.1]),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "full_attention"]),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(saved, tmp_path, name, key, value):
    shutil.copytree(saved(name)[0], tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(QuantmeshError, match=key):
        loading.entry(tmp_path)


def test_phi2_in_its_first_layout_needs_no_remote_code(tmp_path):
    expected = tiny.logits(tiny.save(tmp_path, **MODELS["phi2"]))
    renames = {
        "model.embed_tokens": "transformer.embd.wte",
        "model.layers": "transformer.h",
        "input_layernorm": "ln",
        "self_attn.dense": "mixer.out_proj",
        "self_attn.q_proj": "mixer.Wqkv",
        "lm_head": "lm_head.linear",
        "model.final_layernorm": "lm_head.ln",
    }
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
    renamed = {re.sub("|".join(renames), lambda old: renames[old[0]], name): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    config = {"model_type": "phi-msft", "auto_map": {"AutoConfig": "configuration_phi.PhiConfig"}, "vocab_size": 323}
    config |= {"n_embd": 320, "n_head": 4, "n_head_kv": None, "n_layer": 2, "n_inner": None, "n_positions": 2048}
    config |= {"rotary_dim": 32, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(tmp_path, expected) < MATCH
    assert error(tmp_path, expected, trust_remote_code=True) < MATCH


def test_experts_may_be_stacked_and_fused(tmp_path):
    model = tiny.make(**MODELS["qwen3_moe"])
    folder = tiny.save(tmp_path / "model", model)
    stacked = dict(read_tensors(folder))
    fused = {}
    for layer in range(2):
        gate, up = (f"blk.{layer}.ffn_{role}_exps.weight" for role in ("gate", "up"))
        both = np.concatenate([stacked[gate], stacked[up]], axis=1)
        fused |= {gate: None, up: None, gate.replace("gate", "gate_up"): both}
    assert error(export(folder, tmp_path / "model.gguf", Type.F32, tensors=fused), tiny.logits(model)) < MATCH
    save_file(model.state_dict(), folder / "model.safetensors")
    assert error(folder, tiny.logits(model)) < MATCH


def test_gemma3_with_a_vision_tower_serves_text(tmp_path):
    text = tiny.make(**MODELS["gemma3"] | GEMMA).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(tiny.make(**MODELS["gemma3"]).model.state_dict())
    folder = tiny.save(tmp_path, model)
    assert error(folder, tiny.logits(model)) < MATCH
    assert "vision tower is not loaded" in loading.notices(folder)


@pytest.mark.parametrize("settings", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}], ids=str)
def test_experts_may_be_in_only_some_layers(tmp_path, settings):
    assert error(tiny.save(tmp_path, **MODELS["qwen3_moe"], **settings), tiny.logits(tmp_path)) < MATCH


def test_mistral_small_3_is_a_plain_mistral_inside_its_wrapper(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mistral", FAMILIES["mistral"]._replace(wrapper="mistral3"))
    folder = tiny.save(tmp_path / "model", model_type="mistral", sliding_window=None, head_dim=32)
    assert error(folder, tiny.logits(folder)) < MATCH
    assert error(converter.convert(folder, tmp_path / "model.gguf"), tiny.logits(folder)) < MATCH


def test_an_unknown_architecture_is_refused_in_one_line_that_names_the_other_engine(tmp_path):
    with pytest.raises(QuantmeshError, match=r"^[^\n]*'olmo2' is not supported[^\n]*--engine vllm[^\n]*$"):
        loading.entry(tiny.save(tmp_path, model_type="olmo2"))


def test_every_family_has_a_test_entry():
    decoders = {name for name, family in all_families().items() if not family.is_encoder}
    # transformers has no class for the first layout of Phi, which has a test of its own.
    assert FAMILIES.keys() == decoders - {"phi-msft"}


def test_a_nan_in_the_router_is_not_lost(tmp_path):
    folder = shutil.copytree(tiny.save(tmp_path / "model", **MODELS["qwen3_moe"]), tmp_path / "damaged")
    router = load_file(folder / "model.safetensors")["model.layers.1.mlp.gate.weight"]
    router[7, 0] = torch.nan
    tiny.edit_tensors(folder, {"model.layers.1.mlp.gate.weight": router})
    assert np.isnan(loading.logits(folder)).all()


@pytest.mark.parametrize(("name", "dtype"), [("gemma2", "bfloat16"), ("gemma3", "bfloat16"), ("qwen2", "float16")])
def test_gemma_defaults_to_bfloat16_and_its_f16_weights_are_not_rounded_in_silence(saved, tmp_path, name, dtype):
    file = export(saved(name)[0], tmp_path / "model.gguf", Type.F16)
    with loading.entry(file) as entry:
        assert (entry.manifest.dtype, entry.manifest.notices) == (dtype, [])
    assert loading.stored(file, "layers.0.up").codes.dtype == np.float16
    with loading.entry(file, device="cuda") as entry:  # There, any model's activations could overflow float16.
        assert entry.manifest.dtype == "bfloat16"
        assert "rounds its F16 weights" in "".join(entry.manifest.notices)
    with loading.entry(file, dtype="float16") as entry:
        assert entry.manifest.dtype == "float16"
