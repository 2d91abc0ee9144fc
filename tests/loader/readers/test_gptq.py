import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from quantmesh import LLM, QuantmeshError, SamplingParams
from quantmesh_kernels.packing import pack
from tests.support import gptq, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, MATCH_INT8, assert_same_model, relative_error
from tests.support.families import MODELS


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


WIDTHS = (2, 3, 4, 8)
GROUPINGS = (
    {"group_size": -1, "g_idx": False},
    {"group_size": 32, "sym": False, "g_idx": False},
    {"group_size": 128, "desc_act": True},
    {"group_size": 100, "desc_act": True, "sym": False, "checkpoint_format": "gptq_v2"},
)


# By default each width and each grouping runs once.
@pytest.mark.parametrize(
    ("bits", "settings"),
    slow_except(itertools.product(WIDTHS, GROUPINGS), *zip(WIDTHS, GROUPINGS, strict=True)),
    ids=str,
)
def test_every_width_and_grouping_is_exact(llama, folder, bits, settings):
    assert_same_model(folder, gptq.write(llama, folder, bits=bits, **settings))


def test_act_order_without_g_idx_is_refused_and_would_be_wrong(llama, folder):
    reference = gptq.write(llama, folder, desc_act=True, g_idx=False)
    with pytest.raises(QuantmeshError, match=r"desc_act=true .* contradicts .*g_idx is not there"):
        loading.entry(folder)
    assert relative_error(loading.logits(folder, quant_kwargs="desc_act=false"), tiny.logits(reference)) > 0.1


@pytest.mark.parametrize("bits", slow_except(WIDTHS, 3, 4))
def test_both_versions_give_the_same_weights(llama, tmp_path, bits):
    for version in ("gptq", "gptq_v2"):
        gptq.write(llama, tmp_path / version, bits=bits, sym=False, checkpoint_format=version)
    first, second = (loading.stored(tmp_path / version, "layers.0.up") for version in ("gptq", "gptq_v2"))
    assert (first.zero.values.min(), first.zero.values.max()) == (0, 2**bits - 1)
    np.testing.assert_array_equal(first.dequantize(), second.dequantize())


def test_a_mislabelled_version_is_caught_and_can_be_overridden(llama, folder):
    reference = gptq.write(llama, folder, checkpoint_format="gptq_v2")
    gptq.edit_config(folder, checkpoint_format="gptq")
    with pytest.raises(QuantmeshError, match="set format=gptq_v2 in quant_kwargs"):
        loading.entry(folder)
    assert_same_model(folder, reference, quant_kwargs="checkpoint_format=gptq_v2")


@pytest.mark.parametrize(("bits", "limit"), [(2, 1.2), (3, 1.2), (4, 1.05), (8, 1.05)])
@pytest.mark.parametrize("group", slow_except([32, 128], 32))
def test_memory_is_close_to_the_file(llama, folder, bits, group, limit):
    gptq.write(llama, folder, bits=bits, group_size=group, desc_act=True)
    tensors = load_file(folder / "model.safetensors")
    in_file = sum(tensor.nbytes for name, tensor in tensors.items() if "layers.0.mlp.up_proj" in name)
    assert pack(loading.stored(folder, "layers.0.up")).nbytes <= limit * in_file


def test_bfloat16_needs_no_flag_and_large_activations_stay_finite(tmp_path, folder):
    model = tiny.make()
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 2.0**17
    attention.o_proj.weight.data /= 2.0**17
    reference = gptq.write(tiny.save(tmp_path / "dense", model, torch.bfloat16), folder, scale_type=torch.bfloat16)
    assert relative_error(loading.logits(folder), tiny.logits(reference)) < MATCH_INT8
    with LLM(folder, kv_cache_dtype="float16") as llm, pytest.raises(QuantmeshError, match="not finite"):
        llm.generate([tiny.TOKENS], SamplingParams())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi2", {"bits": 4, "group_size": 64}),
        ("mixtral", {"bits": 8, "group_size": 128, "desc_act": True}),
        ("phi3_128k", {"bits": 4, "desc_act": True}),
    ],
)
def test_other_families_in_bfloat16_match_transformers(tmp_path, folder, name, settings):
    reference = gptq.write(tiny.save(tmp_path / "dense", dtype=torch.bfloat16, **MODELS[name]), folder, **settings)
    expected = tiny.logits(reference)
    assert relative_error(loading.logits(folder, **EXACT), expected) < MATCH
    # Rounding can tip a router's choice for a token or two, so the middle token is judged.
    assert (
        np.median([relative_error(*pair) for pair in zip(loading.logits(folder), expected, strict=True)]) < MATCH_INT8
    )


def test_phi3_may_have_its_projections_apart(tmp_path, folder):
    dense = tiny.save(tmp_path / "dense", **MODELS["phi3"])
    for name, tensor in load_file(dense / "model.safetensors").items():
        if "gate_up" in name:
            halves = zip(("gate", "up"), tensor.chunk(2), strict=True)
            tiny.edit_tensors(dense, {name: None} | {name.replace("gate_up", role): half for role, half in halves})
    reference = gptq.write(dense, folder, desc_act=True)
    tensors = load_file(reference / "model.safetensors")
    for gate in [name for name in tensors if "gate_proj" in name]:
        up = gate.replace("gate", "up")
        both = gate.replace("gate", "gate_up")
        tiny.edit_tensors(reference, {gate: None, up: None, both: torch.cat([tensors[gate], tensors[up]])})
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(reference)) < MATCH


def test_settings_may_be_in_either_file_and_a_conflict_is_reported(llama, folder):
    reference = gptq.write(llama, folder, bits=8, group_size=64)
    side = {"bits": 8, "group_size": 64, "sym": True, "desc_act": False}
    (folder / "quantize_config.json").write_text(json.dumps(side))
    assert loading.notices(folder) == ""
    tiny.edit_json(folder / "quantize_config.json", bits=4)
    assert_same_model(folder, reference)
    assert "num_bits conflicts: it is 4 in" in loading.notices(folder)

    tiny.edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(QuantmeshError, match=r"num_bits=4 \(.*quantize_config.json\) contradicts"):
        loading.entry(folder)
    assert_same_model(folder, reference, quant_kwargs={"bits": 8})
    tiny.edit_json(folder / "quantize_config.json", bits=8)
    assert_same_model(folder, reference)


def test_dynamic_rules_and_a_quantized_head(llama, folder):
    def layer(name):
        if "layers.1.mlp.up" in name:
            return False
        if "layers.1." in name:
            return {"bits": 8, "group_size": 32}
        return {} if "lm_head" in name else None

    dynamic = {r"-:.*\.1\.mlp\.up_proj": {}, r"+:model\.layers\.1\.": {"bits": 8, "group_size": 32}}
    assert_same_model(folder, gptq.write(llama, folder, layer=layer, dynamic=dynamic, lm_head=True))
    widths = [loading.stored(folder, name).bits for name in ("layers.0.up", "layers.1.up", "layers.1.down", "head")]
    assert widths == [4, 0, 8, 4]


def test_zero_biases_are_harmless(llama, folder):
    reference = gptq.write(llama, folder, damp_percent=0.01)
    tiny.edit_tensors(folder, {f"model.layers.{i}.mlp.up_proj.bias": torch.zeros(512) for i in range(2)})
    assert_same_model(folder, reference)
    assert not loading.notices(folder)


def test_naming_the_method_is_only_a_check(llama, folder):
    gptq.write(llama, folder)
    for name in ("gptq", "gptq_marlin"):
        np.testing.assert_array_equal(loading.logits(folder, quantization=name), loading.logits(folder))
    with pytest.raises(QuantmeshError, match="is a gptq checkpoint, and awq"):
        loading.entry(folder, quantization="awq")
    with pytest.raises(QuantmeshError, match=r"already GPTQ 4-bit.*requantize"):
        loading.entry(folder, quantization="int8")


@pytest.fixture(scope="module")
def asymmetric_act_order(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq") / "model"
    gptq.write(llama, folder, sym=False, desc_act=True)
    return folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bits=8", r"num_bits=8 \(quant_kwargs\) contradicts the stored tensors: .*qweight has shape"),
        ("group_size=64", "group_size=64 .* contradicts .*scales has shape"),
        ("group_size=130", "group_size=130 .* contradicts .*g_idx"),
        ("sym=true", "symmetric=true .* contradicts"),
        ("desc_act=false", "desc_act=false .* contradicts"),
        ("lm_head=true", "lm_head=true .* contradicts"),
        ("ignore=k_proj", "ignore in quant_kwargs contradicts"),
        ({"rules": {"down_proj": {"bits": 2}}}, "num_bits=2 .*down_proj.* contradicts"),
        ("checkpoint_format=marlin", "layout 'marlin' is not supported"),
        ("desc_akt=true", "gptq has no option 'desc_akt'; did you mean 'desc_act'"),
        ("ignore=nothing", "'nothing' matches no layer"),
    ],
)
def test_an_override_that_cannot_hold_says_why(asymmetric_act_order, overrides, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(asymmetric_act_order, quant_kwargs=overrides)


@pytest.mark.parametrize("scale_type", [torch.float16, torch.bfloat16])
def test_awq_is_exact(llama, folder, scale_type):
    assert_same_model(folder, gptq.write(llama, folder, "awq", scale_type=scale_type, version="GEMM", zero_point=True))


def test_awq_is_known_by_its_older_config(llama, folder):
    reference = gptq.write(llama, folder, "awq", group_size=64)
    tiny.edit_json(folder / "config.json", quantization_config=None)
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "zero_point": True}))
    assert_same_model(folder, reference, quantization="awq_marlin")


def test_gate_does_not_catch_gate_proj_and_gemv_is_refused(llama, folder):
    assert_same_model(folder, gptq.write(llama, folder, "awq", modules_to_not_convert=["gate"]))
    assert loading.stored(folder, "layers.0.gate").bits == 4
    gptq.edit_config(folder, version="gemv")
    with pytest.raises(QuantmeshError, match="layout 'gemv' is not supported"):
        loading.entry(folder)
