"""Every key of a quantizer's config is honoured, refused by name, or unable to change an answer."""

import inspect
import shutil

import pytest
import torch
import transformers
from compressed_tensors.config import SparsityCompressionConfig
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme
from safetensors.torch import load_file

from quantmesh import QuantmeshError
from quantmesh_loader.quant import config_keys
from tests.support import gptq, loading, tiny
from tests.support.compare import assert_same_model


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def write_fp8(dense, folder, **config):
    """Gives the folder of the weights that it stands for."""
    reference = shutil.copytree(dense, folder.with_name("reference"))
    shutil.copytree(dense, folder)
    name = "model.layers.0.mlp.up_proj.weight"
    codes = (64 * load_file(dense / "model.safetensors")[name]).to(torch.float8_e4m3fn)
    tiny.edit_tensors(folder, {name: codes, f"{name}_scale_inv": torch.full((1, 1), 1 / 64)})
    tiny.edit_tensors(reference, {name: codes.float() / 64})
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **config})
    return reference


def write(method, dense, folder, **config):
    return write_fp8(dense, folder, **config) if method == "fp8" else gptq.write(dense, folder, method, **config)


@pytest.mark.parametrize(
    ("method", "config", "message"),
    [
        ("gptq", {"rotation": "hadamard"}, "rotation is not supported"),
        ("awq", {"rotation": "random"}, "rotation is not supported"),
        ("gptq", {"rotation_configs": [{"algorithm": "hadamard"}]}, "rotation_configs is not supported"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8, "path": "eora"}}, "adapter is not supported"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"adapter": {"rank": 8}}}}, "up_proj: adapter is not supported"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"format": "gptq_p"}}}, "up_proj: unknown keys.*format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype='int16' is not supported"),
        ("gptq", {"data_type": "mx_fp"}, "data_type='mx_fp' is not supported"),
        ("awq", {"is_marlin_format": True}, "'marlin' is not supported"),
        ("fp8", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics is not supported"),
        ("fp8", {"expert_dtype": "int4"}, "expert_dtype='int4' is not supported"),
    ],
)
def test_a_key_that_changes_the_arithmetic_is_refused_by_name(llama, folder, method, config, message):
    write(method, llama, folder, **config)
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(folder)


def test_a_known_refusal_cannot_be_waived(llama, folder):
    gptq.write(llama, folder, rotation="hadamard")
    with pytest.raises(QuantmeshError, match="rotation is not supported"):
        loading.entry(folder, quant_kwargs="ignore_keys=rotation")


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8"])
def test_an_unknown_key_is_refused_until_it_is_waived(llama, folder, method):
    reference = write(method, llama, folder, shiny=3, newer=False, rotation=None, empty={})
    with pytest.raises(QuantmeshError, match="set ignore_keys=shiny,newer in quant_kwargs"):
        loading.entry(folder)
    assert_same_model(folder, reference, quant_kwargs="ignore_keys=shiny,newer")
    again = {"quantization": "int8", "quant_kwargs": "requantize=true,ignore_keys=shiny,newer"}
    assert loading.notices(folder, **again).endswith("ignoring unknown keys: shiny, newer")


def test_autorounds_keys_pass_and_what_is_left_out_is_said(llama, folder):
    tuning = {"autoround_version": "0.16.1", "provider": "auto-round", "iters": 1000, "nsamples": 512, "lr": 0.001}
    reference = gptq.write(llama, folder, data_type="int", act_bits=8, act_sym=True, static_kv_dtype="fp8", **tuning)
    assert_same_model(folder, reference)
    assert [line.partition(" is unused")[0] for line in loading.notices(folder).splitlines()] == [
        "act_bits",
        "static_kv_dtype",
    ]


def test_awq_follows_dynamic_rules(llama, folder):
    rules = {"+:.*down_proj": {"group_size": 32, "mse": 2.0}}
    reference = gptq.write(
        llama, folder, "awq", lambda name: {"group_size": 32} if "down_proj" in name else None, dynamic=rules
    )
    assert_same_model(folder, reference)


@pytest.mark.parametrize(
    ("method", "kind", "arguments"),
    [
        ("gptq", transformers.GPTQConfig, {"bits": 4, "dataset": "c4", "meta": {"quantizer": ["optimum:2"]}}),
        ("awq", transformers.AwqConfig, {"modules_to_not_convert": ["lm_head"]}),
        ("fp8", transformers.FineGrainedFP8Config, {"weight_block_size": (512, 256)}),
    ],
)
def test_all_that_transformers_writes_is_known(llama, folder, method, kind, arguments):
    reference = write(method, llama, folder)
    written = kind(**arguments).to_dict()
    assert written.keys() >= inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs"}
    gptq.edit_config(folder, **{key: "set" if value is None else value for key, value in written.items()})
    assert_same_model(folder, reference)
    assert not loading.notices(folder)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (SparsityCompressionConfig, config_keys.SPARSITY),
        (TransformConfig, config_keys.TRANSFORMS),
        (TransformScheme, config_keys.TRANSFORM_SCHEME),
        (TransformArgs, config_keys.TRANSFORM_STEP),
    ],
)
def test_every_field_of_compressed_tensors_side_configs_is_known(model, keys):
    assert set(model.model_fields) == set(keys.inert)
