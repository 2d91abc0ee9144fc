"""Adapters as trainers save them: with keys and tensors that cannot change an answer."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantmesh import QuantmeshError
from tests.front.test_adapters import adapted_logits
from tests.support import adapters, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS

# PEFT leaves out the same keys and tensors, with these warnings.
pytestmark = pytest.mark.filterwarnings("ignore:Unexpected keyword", "ignore:.*(loftq_config|unexpected adapter keys)")


def add_module(folder, module, inputs, outputs, keep_others=True):
    file = folder / "adapter_model.safetensors"
    tensors = load_file(file) if keep_others else {}
    tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(6, inputs)
    tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, 6)
    save_file(tensors, file)


def assert_matches_peft(model, folder):
    assert relative_error(adapted_logits(model, folder, **EXACT), adapters.logits(model, folder)) < MATCH


def test_keys_that_only_describe_the_training_are_accepted(llama, tmp_path):
    folder = adapters.save(llama, tmp_path)
    unsloth = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}
    tiny.edit_json(folder / "adapter_config.json", loftq_config={"loftq_bits": 4}, merge_weights=True, **unsloth)
    assert_matches_peft(llama, folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "Gaussian"},
        {"velora_config": peft.VeloraConfig(num_groups=4)},
        {"monteclora_config": peft.MontecloraConfig(buffer_size=2)},
    ],
    ids=["nora", "mica", "gaussian", "velora", "monteclora"],
)
def test_methods_that_only_change_the_training_match_peft(llama, tmp_path, settings):
    folder = adapters.save(llama, tmp_path, target_modules=["v_proj"], **settings)
    file = folder / "adapter_model.safetensors"
    # MiCA starts lora_A at zero, where the adapter would change nothing.
    trained = {name: 0.1 * torch.randn_like(values) for name, values in load_file(file).items() if ".lora_A." in name}
    save_file(load_file(file) | trained, file)
    assert relative_error(tiny.logits(llama), adapters.logits(llama, folder)) > 100 * MATCH
    assert_matches_peft(llama, folder)


def test_keys_and_values_of_layers_that_share_a_cache_are_accepted(tmp_path):
    model = tiny.save(tmp_path / "model", **MODELS["gemma4_e2b"])
    folder = adapters.save(model, tmp_path / "adapter", target_modules=r".*language_model.*\.[qkv]_proj")
    layers = tiny.load(model).model.language_model.layers
    last = f"model.language_model.layers.{len(layers) - 1}.self_attn"
    attention = layers[-1].self_attn
    assert attention.is_kv_shared_layer
    width = attention.q_proj.out_features // attention.num_key_value_groups
    for role in "kv":
        add_module(folder, f"{last}.{role}_proj", 256, width)
    assert_matches_peft(model, folder)

    add_module(folder, f"{last}.k_proj", 256, width + 1)
    with pytest.raises(QuantmeshError, match="is it for another model"):
        adapted_logits(model, folder)
    add_module(folder, f"{last}.k_proj", 256, width, keep_others=False)
    with pytest.raises(QuantmeshError, match="changes no matrix that this model computes with"):
        adapted_logits(model, folder)


def test_the_tensors_of_a_prediction_head_are_accepted(tmp_path):
    model = tiny.save(tmp_path / "model", **MODELS["qwen3_5"])
    folder = adapters.save(model, tmp_path / "adapter", target_modules=["down_proj"])
    add_module(folder, "mtp.layers.0.mlp.down_proj", 512, 256)
    assert_matches_peft(model, folder)
