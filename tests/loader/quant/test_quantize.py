"""Quantization at load, and the overrides that steer it."""

import json
import os
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from quantmesh import QuantmeshError
from quantmesh_kernels.packing import pack
from tests.support import gptq, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.gguf_export import Type, export


@pytest.fixture(scope="module")
def original(llama):
    return load_file(llama / "model.safetensors")["model.layers.0.mlp.down_proj.weight"]


def down(model, method, overrides=None):
    return loading.stored(model, "layers.0.down", quantization=method, quant_kwargs=overrides)


def widths(model, *names, **options):
    return [loading.stored(model, name, **options).bits for name in names]


@pytest.mark.parametrize("bits", slow_except(range(2, 9), 2, 4, 7))
@pytest.mark.parametrize("symmetric", [True, False])
def test_rtn_is_no_worse_than_torchs_plain_rounding(llama, original, bits, symmetric):
    groups = original.reshape(-1, 64)
    top = 2**bits - 1
    high = groups.abs().amax(1) if symmetric else groups.amax(1)
    low = -high if symmetric else groups.amin(1)
    scale = (high - low) / top
    zero = torch.full_like(low, top // 2 + 1) if symmetric else (-low / scale).round()
    plain = torch.fake_quantize_per_channel_affine(groups, scale, zero.int(), 0, 0, top).reshape(original.shape)
    rounded = down(llama, "rtn", {"num_bits": bits, "group_size": 64, "symmetric": symmetric})
    assert rounded.bits == bits
    assert relative_error(rounded.dequantize(), original.numpy()) <= 1.01 * relative_error(
        plain.numpy(), original.numpy()
    )


def test_int4_is_closer_than_q4_0_at_the_same_size(llama, original):
    blocks = gguf.quantize(original.numpy(), Type.Q4_0)
    rounded = down(llama, "int4")
    assert pack(rounded).nbytes == blocks.nbytes
    q4_0_error = relative_error(gguf.dequantize(blocks, Type.Q4_0), original.numpy())
    assert relative_error(rounded.dequantize(), original.numpy()) < 0.98 * q4_0_error


def test_fp8_equals_torch(llama, original):
    scale = original.abs().amax(1, True) / 448
    expected = (original * (1 / scale)).to(torch.float8_e4m3fn).float() * scale
    np.testing.assert_array_equal(down(llama, "fp8").dequantize(), expected)
    np.testing.assert_array_equal(down(llama, "deepspeedfp").dequantize(), expected)  # Each row is one group.


def test_fp6_takes_six_bits_and_rounds_to_the_nearest_e3m2(llama, original):
    rounded = down(llama, "deepspeedfp", {"num_bits": 6, "group_size": 128})
    values = torch.tensor([0, 1, 2, 3] + [m * 2**e for e in range(7) for m in (4, 5, 6, 7)]) / 16
    groups = original.reshape(-1, 128)
    scale = groups.abs().amax(1, True) / 28
    nearest = values[((groups / scale).abs()[..., None] - values).abs().argmin(2)] * groups.sign() * scale
    assert relative_error(rounded.dequantize(), nearest.reshape(original.shape).numpy()) < 1e-3
    assert pack(rounded).arrays["codes"].nbytes == original.numel() * 6 / 8


@pytest.mark.parametrize("method", ["int4", "fp8", "deepspeedfp"])
@pytest.mark.parametrize("group", slow_except([48, 100, 4096, -1], 100, -1))
def test_any_group_size_runs_the_weights_that_are_stored(llama, method, group):
    options = {"quantization": method, "quant_kwargs": {"group_size": group}}
    model = tiny.load(llama)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            stored = loading.stored(llama, loading.role_of(name), **options)
            assert stored.bits
            assert relative_error(stored.dequantize(), parameter.data.numpy()) < 0.15
            parameter.data = torch.tensor(stored.dequantize())
    assert relative_error(loading.logits(llama, **EXACT, **options), tiny.logits(model)) < MATCH


def test_the_head_and_the_routers_are_kept_more_exact_unless_a_rule_names_them(tmp_path):
    folder = tiny.save(tmp_path, **MODELS["mixtral"])
    names = ("embedding", "head", "layers.0.router", "layers.0.experts.1.up")
    assert widths(folder, *names, quantization="int4") == [4, 6, 0, 4]
    rules = {"rules": {"lm_head": {"num_bits": 3}, "gate": {"num_bits": 8}}}
    assert widths(folder, *names, quantization="int4", quant_kwargs=rules) == [4, 3, 8, 4]


@pytest.mark.parametrize("from_gguf", [False, True])
def test_ignore_and_rules_reach_single_layers(llama, tmp_path, from_gguf):
    model = export(llama, tmp_path / "model.gguf") if from_gguf else llama
    overrides = {"ignore": ["k_proj"], "rules": {r"re:model\.layers\.1\.mlp": {"bits": 2}, "down_proj": {"bits": 8}}}
    names = ("layers.0.query", "layers.0.key", "layers.0.down", "layers.1.down", "layers.1.up")
    assert widths(model, *names, quantization="int4", quant_kwargs=overrides) == [4, 0, 8, 2, 2]


def test_ignoring_a_fused_module_keeps_all_its_parts(tmp_path):
    folder = tiny.save(tmp_path, **MODELS["phi3"])
    names = [f"layers.0.{role}" for role in ("query", "value", "gate")]
    assert widths(folder, *names, quantization="int4", quant_kwargs="ignore=qkv_proj") == [0, 0, 4]


def test_defaults_files_and_overrides_take_precedence_in_turn(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")

    def effective(method="deepspeedfp", overrides=None):
        weight = down(folder, method, overrides)
        return weight.bits, weight.scale[0].size

    assert effective() == (8, 512)
    (folder / "quant_config.json").write_text(json.dumps({"bits": 6, "group_size": 128}))
    assert effective() == (6, 128)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "deepspeedfp", "group_size": 64})
    assert effective() == effective(None) == (6, 64)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert effective(overrides="num_bits=8") == (8, 64)
    assert before == {file: file.read_bytes() for file in folder.iterdir()}


def test_requantize_rounds_a_quantized_model_again(llama, tmp_path):
    reference = gptq.write(llama, tmp_path / "gptq", desc_act=True)
    again = down(tmp_path / "gptq", "int8", "requantize=true")
    np.testing.assert_array_equal(again.dequantize(), down(reference, "int8").dequantize())
    assert down(export(llama, tmp_path / "model.gguf", Type.Q8_0), "int4", "requantize=true").bits == 4


def test_memory_does_not_grow_with_the_model(tmp_path):
    folder = tiny.save(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, dtype=torch.bfloat16)
    tracemalloc.start()
    try:
        loading.entry(folder, quantization="int4").close()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (folder / "model.safetensors").stat().st_size * (0.2 + 0.1 * min(8, len(os.sched_getaffinity(0))))


def test_an_override_changes_the_key_and_its_spelling_does_not(llama):
    def path(overrides):
        with loading.entry(llama, quantization="rtn", quant_kwargs=overrides) as entry:
            return entry.path

    assert path({"num_bits": 3}) == path("num_bits=3") != path(None) != path("num_bits=3,symmetric=false")


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("awq", None, "is dense.*load-time method: int8, int4, rtn, auto, fp8, deepspeedfp"),
        ("int5", None, "'int5' is not a method.*int8, int4"),
        (None, "num_bits=4", "no quantization settings to override"),
        ("deepspeedfp", "nbits=6", "deepspeedfp has no option 'nbits'; did you mean 'num_bits'"),
        ("int4", "ignore=re:.*nothing", "'re:.*nothing' matches no layer"),
        ("int4", {"rules": {"proj": {"num_bits": 8}}}, "'proj' matches no layer"),
        ("int4", {"rules": {"up_proj": {"bitz": 8}}}, "up_proj: int4 has no option 'bitz'"),
        ("int4", {"rules": {"up_proj": 8}}, "up_proj should be an object"),
        ("int4", "ignore=re:*", "not a regular expression"),
        ("deepspeedfp", "num_bits=4", "num_bits cannot be 4 for deepspeedfp; choose from 6, 8"),
        ("rtn", "num_bits=9", "num_bits cannot be 9"),
        ("rtn", "group_size=0", "group_size should be a positive"),
        ("rtn", "symmetric=maybe", "symmetric should be true or false"),
        ("rtn", {"group_size": None}, "group_size has no value"),
        ("rtn", "bits=3,num_bits=4", "given twice"),
    ],
)
def test_a_bad_request_says_what_is_wrong(llama, method, overrides, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(llama, quantization=method, quant_kwargs=overrides)
