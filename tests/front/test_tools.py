"""inspect, eval and export, as commands."""

import json
import platform
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

from quantmesh import load_tokenizer
from quantmesh_loader.exporter import folder as exporter
from quantmesh_loader.families import all_families
from tests.support import command_line, compressed, converter, gptq, llama_cpp, loading, tiny
from tests.support.compare import EXACT, MATCH, kl, relative_error
from tests.support.families import FAMILIES, MODELS
from tests.support.gguf_export import Type, export


def inspect(*arguments):
    found = json.loads(command_line.output("inspect", *arguments, "--json"))
    return found, {group["role"]: group for group in found["groups"]}


@pytest.fixture(scope="module")
def f32(llama, tmp_path_factory):
    return export(llama, tmp_path_factory.mktemp("gguf") / "model.gguf", Type.F32)


def test_inspect_predicts_the_store_and_shows_growth(f32, tmp_path):
    file = llama_cpp.quantize(f32, tmp_path / "model.gguf", "IQ3_S")
    found, groups = inspect(file)
    with loading.entry(file) as entry:
        assert found["memory_bytes"] == pytest.approx(entry.manifest.shards[0].size, rel=1e-3)
    assert found["file_bytes"] == sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    # There are 2 layers of 2 heads, with a key and a value. In int16, each of those also has a float for its scale.
    head_bytes = 32 * 2 + (4 if platform.machine() == "x86_64" else 0)
    assert (found["architecture"], found["kv_bytes_per_token"]) == ("llama", 2 * 2 * 2 * head_bytes)
    assert [groups["up"][key] for key in ("format", "kernel", "file_bits")] == ["IQ3_S", "integer", 3.438]
    assert groups["up"]["memory_bits"] == pytest.approx(4.375, abs=0.01)
    assert "IQ3_S" in command_line.output("inspect", file)


def test_inspect_reads_headers_alone_and_says_where_each_setting_is_from(llama, tmp_path):
    folder = tmp_path / "model"
    gptq.write(llama, folder, desc_act=True, bits=8)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "desc_act": True})
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 8}))
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    (folder / "model.safetensors").write_bytes(data[:end].ljust(len(data), b"\xff"))
    found, groups = inspect(folder, "--quant-kwargs", "sym=true")
    assert groups["down"]["format"] == "GPTQ 8-bit g128 act-order"
    origins = [found["config"][key]["origin"] for key in ("group_size", "num_bits", "desc_act", "symmetric")]
    files = [str(folder / "quantize_config.json"), f"{folder / 'config.json'}: quantization_config"]
    assert origins == ["default", *files, "quant_kwargs"]


@pytest.mark.parametrize(("preset", "precision"), [("W8A8", "int8 per group of 32"), ("FP8_DYNAMIC", "float32")])
def test_inspect_says_when_activations_are_more_precise_than_asked(llama, tmp_path, preset, precision):
    compressed.write(llama, tmp_path / "model", {preset: ["Linear"]})
    assert f"per token; they are computed more precisely, in {precision}" in command_line.output(
        "inspect", tmp_path / "model"
    )


def test_eval_equals_transformers(llama, f32, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.PROSE)
    file = llama_cpp.quantize(f32, tmp_path / "model.gguf", "Q4_0")
    tokens = load_tokenizer(llama).encode(tiny.PROSE).ids
    windows = [tokens[start : start + 200] for start in range(0, len(tokens), 200)]
    models = llama_cpp.dequantized_model(llama, file), tiny.load(llama)
    rounded, exact = (np.concatenate([tiny.logits(model, window)[:-1] for window in windows]) for model in models)
    wanted = torch.tensor([token for window in windows for token in window[1:]])

    exactly = ["--activations", "float", "--kv-cache-dtype", "float32"]
    options = ["--text", tmp_path / "text.txt", "--window", 200, *exactly]
    assert json.loads(command_line.output("eval", file, "--against", llama, "--json", *options)) == pytest.approx(
        {
            "tokens": len(wanted),
            "perplexity": torch.nn.functional.cross_entropy(torch.tensor(rounded), wanted).exp().item(),
            "reference_perplexity": torch.nn.functional.cross_entropy(torch.tensor(exact), wanted).exp().item(),
            "kl": kl(exact, rounded).mean(),
            "top1_agreement": (exact.argmax(1) == rounded.argmax(1)).mean(),
        },
        rel=1e-3,
    )
    assert command_line.output("eval", file, *options).count("\n") == 2


def assert_exports(model, target, **options):
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    command_line.output("export", model, target, *flags)
    expected = loading.logits(model, **EXACT, **options)
    assert relative_error(tiny.logits(target), expected) < MATCH
    assert relative_error(loading.logits(target, **EXACT), expected) < 1e-5


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q5_0", "Q8_0", "Q6_K", "IQ4_XS", "IQ3_S", "TQ2_0"])
def test_export_from_gguf_loads_in_transformers(f32, tmp_path, kind):
    source = llama_cpp.quantize(f32, tmp_path / "model.gguf", kind, pure=True)
    assert_exports(source, tmp_path / "out")


# Models with experts are exported further down.
EXPORTED = [
    name
    for name, settings in MODELS.items()
    if all_families()[settings["model_type"]].exports and not any("experts" in key for key in settings)
]


@pytest.mark.parametrize("name", EXPORTED)
def test_export_of_each_architecture(tmp_path, name):
    folder = tiny.save(tmp_path / "model", **MODELS[name])
    assert_exports(folder, tmp_path / "first", quantization="int4")
    if FAMILIES[MODELS[name]["model_type"]].converts:
        assert_exports(converter.convert(folder, tmp_path / "model.gguf", "q8_0"), tmp_path / "second")


@pytest.mark.parametrize(
    ("method", "overrides"),
    [("rtn", "num_bits=3,group_size=96,symmetric=false,ignore=k_proj"), ("fp8", "{}"), ("deepspeedfp", "num_bits=6")],
)
def test_export_of_load_time_methods(llama, tmp_path, method, overrides):
    assert_exports(llama, tmp_path / "out", quantization=method, quant_kwargs=overrides)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_export_of_packed_checkpoints_in_shards_with_their_tokenizer(llama, tmp_path, monkeypatch, method):
    monkeypatch.setattr(exporter, "_SHARD_BYTES", 400_000)
    gptq.write(llama, tmp_path / "model", method, sym=False)
    assert_exports(tmp_path / "model", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    chat = [{"role": "user", "content": "The lighthouse"}]
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (llama, tmp_path / "out"))
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


def test_export_keeps_sampling_defaults_and_the_tool_template(tmp_path):
    folder = tiny.save(tmp_path / "model")
    templates = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool_use", "template": "{{ 2 }}"}]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=templates)
    tiny.edit_json(folder / "generation_config.json", temperature=0.5, max_new_tokens=7)
    command_line.output("export", folder, tmp_path / "out")
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (config.temperature, config.max_new_tokens) == (0.5, 7)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template["tool_use"] == "{{ 2 }}"


def test_export_refuses_what_it_cannot_keep_and_leaves_nothing(llama, f32, tmp_path):
    gptq.write(llama, tmp_path / "gptq", desc_act=True)
    k_quant = llama_cpp.quantize(f32, tmp_path / "model.gguf", "Q4_K_M")
    target = tmp_path / "new" / "out"
    target.parent.mkdir()
    for model, reason in [(k_quant, "is Q4_K.*has a minimum"), (tmp_path / "gptq", "activation order")]:
        assert re.search(reason, command_line.error("export", model, target))
    assert not list(target.parent.iterdir())
    assert "not an empty folder" in command_line.error("export", llama, shutil.copytree(llama, target))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_export_of_experts(tmp_path, name):
    folder = tiny.save(tmp_path / "model", **MODELS[name])
    assert_exports(folder, tmp_path / "out", quantization="int4")
    assert_exports(folder, tmp_path / "floats", quantization="fp8")
    asymmetric = ["--quantization", "int4", "--quant-kwargs", "symmetric=false"]
    error = command_line.error("export", folder, tmp_path / "other", *asymmetric)
    assert "experts only if all share one symmetric scheme" in error
