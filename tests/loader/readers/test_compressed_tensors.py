import itertools
import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import load_file

from quantmesh import QuantmeshError
from quantmesh_kernels.packing import pack
from tests.support import compressed, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, assert_same_model, relative_error
from tests.support.compressed import linear
from tests.support.families import MODELS
from tests.support.gptq import edit_config

W4 = linear(num_bits=4, group_size=64)
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("bits", "symmetric"), slow_except(itertools.product(range(2, 9), [True, False]), (3, False), (4, True), (8, False))
)
def test_integers_of_any_width_are_exact(llama, folder, bits, symmetric):
    assert_same_model(
        folder, compressed.write(llama, folder, linear(num_bits=bits, group_size=32, symmetric=symmetric))
    )


@pytest.mark.parametrize(
    "groups",
    [
        *({preset: ["Linear"]} for preset in ("W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8")),
        linear(num_bits=4, strategy="channel", symmetric=False),
        linear(num_bits=8, strategy="tensor", symmetric=False),
        linear(num_bits=4, group_size=8),
        linear(num_bits=6, type="float", group_size=32, scale_dtype="torch.uint8"),
    ],
    ids=str,
)
def test_each_scheme_is_exact(llama, folder, groups):
    assert_same_model(folder, compressed.write(llama, folder, groups))


def test_nvfp4_equals_the_library_before_its_rounding_to_bfloat16(llama, folder):
    reference = compressed.write(llama, folder, {"NVFP4": ["Linear"]})
    stored = loading.stored(folder, "layers.0.up")
    tensors = load_file(folder / "model.safetensors")
    np.testing.assert_allclose(
        stored.dequantize(), load_file(reference / "model.safetensors")[f"{UP}.weight"], rtol=2**-8
    )
    assert pack(stored).nbytes <= 1.05 * sum(tensor.nbytes for name, tensor in tensors.items() if UP in name)


def test_each_layer_has_the_scheme_that_the_library_resolves(llama, folder):
    groups = {
        "rest": {"targets": ["Linear", "Embedding"], "weights": {"num_bits": 4, "group_size": 32}},
        "FP8_DYNAMIC": [r"re:.*self_attn\.[qk]_proj"],
        "one": {"targets": ["model.layers.1.self_attn.q_proj"], "weights": {"num_bits": 6, "strategy": "channel"}},
    }
    assert_same_model(folder, compressed.write(llama, folder, groups, ignore=[r"re:.*\.0\.mlp"]))
    names = ("embedding", "layers.0.query", "layers.1.query", "layers.0.value", "layers.0.up", "head")
    assert [loading.stored(folder, name).bits for name in names] == [4, 8, 6, 4, 0, 4]


@pytest.mark.parametrize(("name", "ignored"), [("phi3", "qkv_proj"), ("llama2", "k_proj")])
def test_an_ignored_projection_stays_dense(tmp_path, folder, name, ignored):
    dense = tiny.save(tmp_path / "dense", **MODELS[name])
    reference = compressed.write(dense, folder, W4, ignore=["lm_head", f"re:.*{ignored}"])
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(reference)) < MATCH
    assert [loading.stored(folder, f"layers.1.{role}").bits for role in ("key", "up")] == [0, 4]


@pytest.mark.parametrize("symmetric", slow_except([True, False], False))
@pytest.mark.parametrize("actorder", slow_except([None, "static", "weight", "group"], "weight", "group"))
def test_every_actorder_is_exact(llama, folder, actorder, symmetric):
    reference = compressed.write(llama, folder, linear(num_bits=4, group_size=64, symmetric=symmetric))
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    groups["group_0"]["weights"]["actorder"] = actorder
    edit_config(folder, config_groups=groups)
    if actorder == "group":
        # One module's columns are shuffled, and each takes its group along.
        tensors = load_file(folder / "model.safetensors")
        order = torch.randperm(256)
        codes = unpack_from_int32(tensors[f"{UP}.weight_packed"], 4, (512, 256))[:, order]
        tiny.edit_tensors(
            folder, {f"{UP}.weight_packed": pack_to_int32(codes, 4), f"{UP}.weight_g_idx": order.int() // 64}
        )
        values = load_file(reference / "model.safetensors")[f"{UP}.weight"]
        tiny.edit_tensors(reference, {f"{UP}.weight": values[:, order].contiguous()})
    assert_same_model(folder, reference)


def test_the_older_packing_of_odd_widths(llama, folder):
    reference = compressed.write(llama, folder, linear(num_bits=3, group_size=64))
    codes = unpack_from_int32(load_file(folder / "model.safetensors")[f"{UP}.weight_packed"], 3, (512, 256))
    tens = torch.nn.functional.pad(codes.int() + 4, (0, 4)).unflatten(1, (-1, 10))
    tiny.edit_tensors(folder, {f"{UP}.weight_packed": (tens << 3 * torch.arange(10)).sum(2).int()})
    assert_same_model(folder, reference)


def transform(location):
    return {"config_groups": {"R1": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


@pytest.mark.parametrize(
    ("key", "value", "harmless"),
    [
        ("kv_cache_scheme", {"num_bits": 8, "type": "float"}, True),
        ("sparsity_config", {"format": "dense", "sparsity_structure": "2:4"}, True),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, False),
        ("transform_config", transform("weight_input"), True),
        ("transform_config", transform("input"), False),
    ],
)
def test_no_part_of_the_config_is_dropped_in_silence(llama, folder, key, value, harmless):
    reference = compressed.write(llama, folder, W4, **{key: value})
    tiny.edit_tensors(folder, {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    if harmless:
        assert_same_model(folder, reference)
        assert loading.notices(folder).startswith(f"{key} is unused")
    else:
        with pytest.raises(QuantmeshError, match=f"{key}.* not supported"):
            loading.entry(folder)


def test_unknown_keys_pass_once_each_is_waived_and_the_older_place_is_read(llama, folder):
    reference = compressed.write(llama, folder, W4, outer_novelty=1)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    group = settings["config_groups"]["group_0"]
    group["group_novelty"] = 1
    group["weights"]["novelty"] = 1
    tiny.edit_json(folder / "config.json", quantization_config=None, compression_config=settings)
    waived = []
    for key in ("outer_novelty", "group_novelty", "novelty"):
        with pytest.raises(QuantmeshError, match=f"set ignore_keys={key} in quant_kwargs"):
            loading.entry(folder, quant_kwargs={"ignore_keys": waived})
        waived.append(key)
    assert_same_model(folder, reference, quant_kwargs={"ignore_keys": waived})
    notices = loading.notices(folder, quant_kwargs={"ignore_keys": waived})
    assert [line.rpartition("unknown keys: ")[2] for line in notices.splitlines()] == waived


@pytest.fixture(scope="module")
def four_bits(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed") / "model"
    compressed.write(llama, folder, W4)
    return folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("num_bits=8", r"num_bits=8 \(quant_kwargs\) contradicts .*weight_packed has shape"),
        ("group_size=32", "group_size=32 .* contradicts .*weight_scale has shape"),
        ("symmetric=false", "contradicts .*weight_zero_point is not there"),
        ("ignore=re:.*down_proj", "ignore in quant_kwargs contradicts"),
        ("format=marlin-24", "format 'marlin-24' is not supported"),
        ({"config_groups": {"g": {"targets": ["Linear"], "weights": {"bitz": 4}}}}, "no option 'bitz'"),
        ({"config_groups": {"W4A17": ["Linear"]}}, "W4A17"),
    ],
)
def test_an_override_that_cannot_hold_says_why(four_bits, overrides, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(four_bits, quant_kwargs=overrides)


def test_an_override_mends_a_wrong_config(llama, folder):
    reference = compressed.write(llama, folder, W4, config_groups=linear(num_bits=8, group_size=128))
    assert_same_model(folder, reference, quant_kwargs="num_bits=4,group_size=64")


def test_a_nan_weight_is_refused(llama, folder):
    compressed.write(llama, folder, {"FP8_DYNAMIC": ["Linear"]})
    weight = load_file(folder / "model.safetensors")[f"{UP}.weight"]
    weight[300, 7] = torch.nan
    tiny.edit_tensors(folder, {f"{UP}.weight": weight})
    with pytest.raises(QuantmeshError, match="up_proj holds a NaN"):
        loading.entry(folder)


def test_the_short_fp8_config_with_block_scales(llama, folder):
    reference = compressed.write(llama, folder, {"FP8_BLOCK": ["Linear"]})
    scales = {name: scale for name, scale in load_file(folder / "model.safetensors").items() if name.endswith("_scale")}
    tiny.edit_tensors(folder, dict.fromkeys(scales) | {f"{name}_inv": scale for name, scale in scales.items()})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert_same_model(folder, reference, quantization="fp8")
