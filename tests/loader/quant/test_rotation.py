"""Which matrices quantization at load rotates, and that the model stays the same."""

import json

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from quantmesh import QuantmeshError, load_tokenizer
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.packing import unpack
from quantmesh_loader import inspection
from quantmesh_loader.exporter.export import export
from quantmesh_protos.options import ModelOptions
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import MODELS


def rotations(model, **options):
    """Gives the block size of each of rank 0's matrices."""
    with loading.entry(model, **{"quantization": "int8"} | options) as entry:
        layouts = {name: tensor.layout for name, tensor in entry.manifest.shards[0].tensors.items()}
    return {name: json.loads(layout).get("rotation", 0) for name, layout in layouts.items() if layout}


def test_a_matrix_takes_the_largest_block_that_divides_its_columns(tmp_path):
    folder = tiny.save(tmp_path, hidden_size=192, head_dim=32, intermediate_size=160, tie_word_embeddings=True)
    found = rotations(folder)
    assert [found[name] for name in ("embedding", "layers.0.up", "layers.0.output", "layers.0.down")] == [
        64,
        64,
        256,
        0,
    ]
    # Random values have no outliers, so a larger group only costs: the largest of 256 is 1.3 times that of 32.
    rotated, unrotated = (
        relative_error(
            loading.logits(folder, quantization="int8", quant_kwargs={"rotate": rotate}), tiny.logits(folder)
        )
        for rotate in (True, False)
    )
    assert rotated < 1.3 * unrotated


@pytest.mark.parametrize(("ranks", "output", "down"), [(2, 128, 256), (3, 64, 64), (8, 0, 64)])
def test_every_rank_holds_whole_blocks(llama, ranks, output, down):
    found = rotations(llama, tensor_parallel_size=ranks)
    assert [found[f"layers.0.{role}"] for role in ("up", "output", "down")] == [256, output, down]
    with loading.entry(llama, quantization="int8", tensor_parallel_size=ranks) as entry:
        parts = [unpack(map_shard(entry, rank).matrices["layers.0.down"]).dequantize() for rank in range(ranks)]
    original = load_file(llama / "model.safetensors")["model.layers.0.mlp.down_proj.weight"].numpy()
    # The largest of 256 normal values is about 3 standard deviations, and an error is uniform within one step.
    assert relative_error(np.concatenate(parts, axis=1), original) < 3.1 / 127 / np.sqrt(12)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_rotated_experts_and_latent_attention_match_transformers(tmp_path, name):
    folder = tiny.save(tmp_path, **MODELS[name])
    assert rotations(folder)["layers.1.experts.0.up"] == 256
    # A rounding may change one token's experts.
    errors = list(map(relative_error, loading.logits(folder, quantization="int8"), tiny.logits(folder)))
    assert np.median(errors) < 2 * MATCH_INT8


@pytest.mark.parametrize(
    "options",
    [
        {"quant_kwargs": "group_size=32"},
        {"quant_kwargs": "num_bits=7"},
        {"quant_kwargs": "symmetric=false"},
        {"quant_kwargs": "scale_bits=8"},
        {"quant_kwargs": "rotate=false"},
        {"quant_kwargs": {"rules": {"k_proj": {"group_size": 24}}}},
        {"quantization": "int4"},
        {"quantization": "auto", "quant_kwargs": "gguf_types=true"},
        {"activations": "float"},
    ],
    ids=str,
)
def test_a_setting_of_the_users_leaves_the_model_unrotated(llama, options):
    assert not any(rotations(llama, **options).values())


def test_a_rule_keeps_its_group_size_in_a_rotated_matrix(llama):
    kwargs = {"rules": {"k_proj": {"group_size": 64}, "v_proj": {"num_bits": 8}}}
    weights = [
        loading.stored(llama, f"layers.0.{role}", quantization="int8", quant_kwargs=kwargs) for role in ("key", "value")
    ]
    assert [(weight.rotation, weight.scale[0].size) for weight in weights] == [(256, 64), (256, 256)]


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"device": "cuda", "quant_kwargs": "rotate=true"}, "for a GPU"),
        ({"quant_kwargs": "rotate=true,group_size=24"}, "with a group size that is no multiple of 16"),
        ({"quantization": "auto", "quant_kwargs": "rotate=true,gguf_types=true"}, "with gguf_types"),
    ],
)
def test_a_rotation_that_cannot_be_honoured_is_refused(llama, options, obstacle):
    with pytest.raises(QuantmeshError, match=f"rotate cannot be true {obstacle}"):
        rotations(llama, **options)


def test_an_entry_for_a_gpu_is_not_rotated(llama):
    assert not any(rotations(llama, device="cuda").values())


def test_calibration_of_rotated_inputs_beats_rounding_to_nearest(llama, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"word{index % 37} {index % 11}" for index in range(900)))
    tokens = load_tokenizer(llama).encode(text.read_text()).ids[:200]
    errors = []
    for kwargs in ({"rotate": True}, {"rotate": True, "calibration": str(text)}):
        assert rotations(llama, quantization="int4", quant_kwargs=kwargs)["layers.0.up"] == 256
        logits = loading.logits(llama, tokens, quantization="int4", quant_kwargs=kwargs)
        errors.append(relative_error(logits, tiny.logits(llama, tokens)))
    assert errors[1] < 0.7 * errors[0]


def test_inspect_names_the_rotation_and_gives_its_size(llama):
    described, *_ = inspection.inspect(ModelOptions(model=llama, quantization="int8"), print)
    [down] = [group for group in described["groups"] if group["role"] == "down"]
    assert (down["format"], down["kernel"]) == ("int8 g256 rotated", "integer")
    assert down["memory_bits"] == pytest.approx(8 + 16 / 256, abs=0.001)
    assert "group_size" not in described["config"]


def test_an_export_is_unrotated_so_that_other_tools_read_it(llama, tmp_path):
    options = ModelOptions(model=llama, quantization="int8")
    export(options, tmp_path / "folder", lambda *_: None)
    served = loading.logits(llama, quantization="int8", quant_kwargs="group_size=32", **EXACT)
    assert relative_error(tiny.logits(tmp_path / "folder"), served) < MATCH

    export(options, tmp_path / "model.gguf", lambda *_: None)
    [down] = [tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors if "0.ffn_down" in tensor.name]
    expected = loading.stored(llama, "layers.0.down", quantization="int8", quant_kwargs="group_size=32").dequantize()
    np.testing.assert_array_equal(gguf.dequantize(down.data, down.tensor_type), expected)
