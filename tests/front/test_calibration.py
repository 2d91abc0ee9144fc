"""Calibration, `--quantization auto`, and exporting what they make."""

import itertools
import json
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

from quantmesh import LLM, QuantmeshError, load_tokenizer
from quantmesh.calibration import texts
from quantmesh.calibration.passes import Passes
from quantmesh.calibration.scratch import Scratch
from quantmesh.cli.app import make_app
from quantmesh_loader import inspection, pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.exporter.export import export
from quantmesh_loader.exporter.gguf import file as gguf_file
from quantmesh_loader.exporter.gguf.vocabulary import vocabulary_metadata
from quantmesh_loader.families import all_families
from quantmesh_loader.load_options import resolve
from quantmesh_loader.quant import planner, statistics_cache
from quantmesh_loader.quant.statistics import read_statistics
from quantmesh_loader.readers.reading import read_model
from quantmesh_loader.readers.text import read_text
from quantmesh_loader.sources.model_root import check_within
from quantmesh_loader.sources.source import find_model
from quantmesh_protos.options import ModelOptions
from tests.support import converter, gguf_export, llama_cpp, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, kl, relative_error
from tests.support.families import MODELS, PORTABLE_MODELS

# A short context shortens calibration's sequences.
SHORT = {"max_position_embeddings": 96}


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(texts, "SEQUENCES", 32)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers' inputs are uneven and correlated, as a trained model's are, and its second MLP hardly matters."""
    made = tiny.make(**SHORT, tie_word_embeddings=True)
    mixing = torch.randn(256, 24) @ torch.randn(24, 256) / 80 + torch.eye(256) / 4
    made.model.embed_tokens.weight.data = made.model.embed_tokens.weight.data @ mixing * 3
    for name, parameter in made.named_parameters():
        if "norm" in name:
            parameter.data *= torch.randn(256).mul(0.5).exp()
    made.model.layers[1].mlp.down_proj.weight.data /= 50
    return tiny.save(tmp_path_factory.mktemp("model"), made)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(tiny.PROSE * 4)
    return str(file)


def divergence(model, method, **kwargs):
    return kl(tiny.logits(model), loading.logits(model, quantization=method, quant_kwargs=kwargs, **EXACT)).mean()


def inspect(model, method="auto", **kwargs):
    return inspection.inspect(ModelOptions(model=model, quantization=method, quant_kwargs=kwargs), lambda *_: None)[0]


def checkpoint_of(model):
    options = resolve(ModelOptions(model=model))
    return read_model(find_model(options.source, print), options, print)


@pytest.mark.parametrize("kwargs", [{}, {"symmetric": False}, {"group_size": -1}])
def test_calibration_lowers_the_divergence_at_the_same_size(model, kwargs):
    assert divergence(model, "int4", calibration="self", **kwargs) < 0.7 * divergence(model, "int4", **kwargs)
    assert (
        inspect(model, "int4", calibration="self", **kwargs)["memory_bytes"]
        == inspect(model, "int4", **kwargs)["memory_bytes"]
    )


def test_a_text_counts_by_its_content_however_it_is_saved(model, text, tmp_path):
    def logits(file):
        return loading.logits(model, quantization="int4", quant_kwargs={"calibration": str(file)})

    file = tmp_path / "copy.txt"
    content = Path(text).read_text()
    file.write_text(content.replace("\n", "\r\n"), "utf-8-sig", newline="")
    np.testing.assert_array_equal(logits(file), logits(text))
    file.write_text(content.upper())
    assert not np.array_equal(logits(file), logits(text))
    for data, message in ((b"Too short", "calibration needs at least 96"), (b"caf\xe9 " * 999, "not UTF-8")):
        file.write_bytes(data)
        with pytest.raises(QuantmeshError, match=message):
            logits(file)


def test_importance_matrices_of_both_layouts_protect_the_columns_that_they_name(model, tmp_path):
    means = np.where(np.arange(256) % 32 == 3, 1000, 1).astype(np.float32)
    writer = gguf.GGUFWriter(tmp_path / "new.gguf", "")
    writer.add_type("imatrix")
    writer.add_tensor("blk.0.ffn_up.weight.in_sum2", 64 * means[None])
    writer.add_tensor("blk.0.ffn_up.weight.counts", np.float32([[64]]))
    gguf_export.finish(writer)
    older = struct.pack("<ii19sii", 1, 19, b"blk.0.ffn_up.weight", 1, 256) + means.tobytes()
    (tmp_path / "old.dat").write_bytes(older)

    def stored(file):
        kwargs = {"calibration": str(tmp_path / file)} if file else None
        return loading.stored(model, "layers.0.up", quantization="int4", quant_kwargs=kwargs).dequantize()

    dense = loading.stored(model, "layers.0.up").dequantize()
    np.testing.assert_array_equal(stored("new.gguf"), stored("old.dat"))
    assert np.square(stored("new.gguf") - dense)[:, 3::32].mean() < 0.2 * np.square(stored("") - dense)[:, 3::32].mean()
    for data, message in ((older[:-9], "truncated"), (older.replace(b"blk.0", b"blk.7"), "no matrix blk.7")):
        (tmp_path / "old.dat").write_bytes(data)
        with pytest.raises(QuantmeshError, match=message):
            stored("old.dat")


@pytest.mark.parametrize("name", slow_except(PORTABLE_MODELS, "qwen3_5", "gemma4_e2b", "mixtral"))
def test_every_familys_stages_give_transformers_logits_and_statistics(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    folder = tiny.save(tmp_path / "model", **MODELS[name])
    scratch = Scratch(tmp_path)
    scratch["tokens"] = torch.tensor([tiny.TOKENS[::-1], tiny.TOKENS])
    checkpoint = checkpoint_of(folder)
    passes = Passes(checkpoint, scratch)
    passes.forward(lambda _: None)
    logits = passes.head(scratch[f"input-{len(checkpoint.spec.layers)}"][1])
    assert relative_error(logits.numpy(), tiny.logits(folder)) < MATCH
    passes.backward(tmp_path, lambda _: None)
    found = read_statistics(tmp_path)
    assert all(".experts." in matrix for matrix in checkpoint.matrices - found.keys())
    for statistics in found.values():
        assert np.isfinite(statistics.row_importance).all()
        assert (statistics.inputs.importance > 0).all()


def test_an_expert_that_saw_few_tokens_is_rounded_plainly(tmp_path, text):
    folder = tiny.save(tmp_path, **MODELS["mixtral"] | SHORT)
    rules = {"quantization": "int4", "quant_kwargs": {"calibration": str(short := tmp_path / "short.txt")}}
    short.write_text(" " * 2000)
    names = [name for name in checkpoint_of(folder).matrices if name.startswith("layers.0.experts.")]
    are_plain = [
        np.array_equal(
            loading.stored(folder, name, **rules).codes, loading.stored(folder, name, quantization="int4").codes
        )
        for name in names
    ]
    assert 0 < sum(are_plain) < len(names)


def test_a_killed_run_goes_on_and_a_reboot_repeats_nothing(tmp_path, text, monkeypatch):
    options = ModelOptions(
        model=tiny.save(tmp_path / "m", **SHORT),
        quantization="auto",
        quant_kwargs={"bits_per_weight": 4, "calibration": text},
    )

    def load(store, die_at=2000):
        seen = []

        def report(stage, done, total):
            if stage in ("calibrate", "plan"):
                seen.append(done)
            if stage == "calibrate" and done >= die_at:
                raise KeyboardInterrupt

        with pipeline.ensure_entry(options, Store(str(tmp_path / store)), report)[0] as entry:
            return (entry.path / "rank-0.bin").read_bytes(), seen

    whole, _ = load("first")
    assert load("after a reboot") == (whole, [])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        load("killed", die_at=700)
    again, seen = load("killed")
    assert again == whole
    assert seen[0] >= 600
    assert not list(statistics_cache.root().glob("*.partial"))


@pytest.mark.parametrize("bits", [3.5, 4.5, 6])
def test_auto_fills_its_budget_and_spends_it_where_it_matters(model, bits):
    found = inspect(model, bits_per_weight=bits)
    assert 0.98 < found["memory_bytes"] / (bits * found["parameters"] / 8) <= 1
    rules = found["plan"]["rules"]
    assert rules["model.layers.1.mlp.up_proj"]["num_bits"] < rules["model.layers.0.mlp.up_proj"]["num_bits"]


def test_auto_beats_calibrated_int4_and_its_saved_plan_gives_the_same_model(model, tmp_path):
    budget = {"max_bytes": inspect(model, "int4")["memory_bytes"]}
    assert divergence(model, "auto", **budget) < 0.8 * divergence(model, "int4", calibration="self")
    flags = ["--quantization", "auto", "--quant-kwargs", json.dumps(budget), "--save-plan", str(tmp_path / "plan.yaml")]
    printed = CliRunner().invoke(make_app(), ["inspect", str(model), *flags], catch_exceptions=False).stdout
    assert (tmp_path / "plan.yaml").read_text() in printed
    expected = loading.logits(model, quantization="auto", quant_kwargs=budget)
    np.testing.assert_array_equal(
        loading.logits(model, quantization="auto", quant_kwargs=tmp_path / "plan.yaml"), expected
    )
    edited = yaml.safe_load((tmp_path / "plan.yaml").read_text())
    np.testing.assert_array_equal(
        loading.logits(model, quantization="rtn", quant_kwargs=edited | {"rotate": True}), expected
    )
    edited["rules"]["model.layers.1.mlp.up_proj"] = {"num_bits": 7}
    assert loading.stored(model, "layers.1.up", quantization="auto", quant_kwargs=edited).bits == 7


def test_without_a_budget_auto_takes_what_fits_and_says_so(model, caplog):
    with LLM(model, quantization="auto", tensor_parallel_size=2) as llm:
        assert kl(tiny.logits(model), llm.logits(tiny.TOKENS)).mean() < 0.01
    assert "auto chose 8." in caplog.text


def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can(model):
    with pytest.raises(QuantmeshError, match="the least is max_bytes=") as refusal:
        inspect(model, max_bytes=1000)
    least = int(str(refusal.value).partition("max_bytes=")[2].partition(",")[0])
    assert inspect(model, max_bytes=least)["memory_bytes"] == least


@pytest.mark.parametrize(
    ("method", "kwargs", "message"),
    [
        ("auto", {"bits_per_weight": 4, "max_bytes": 9}, "not both"),
        ("auto", {"num_bits": 4}, "auto chooses num_bits"),
        ("auto", {"max_bytes": "1GB"}, "max_bytes should be a number"),
        ("int4", {"max_bytes": 9}, "no option 'max_bytes'"),
        ("fp8", {"calibration": "self"}, "no option 'calibration'"),
        ("int4", {"calibration": "slef"}, "which is no file"),
        ("int8", {"nonuniform": True}, "needs num_bits of 3 or 4"),
        ("int4", {"scale_bits": 8, "symmetric": False}, "needs symmetric weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, method, kwargs, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(model, quantization=method, quant_kwargs=kwargs)


def test_a_calibration_file_must_lie_within_the_model_root(model, text):
    check_within(ModelOptions(model=model, quant_kwargs={"calibration": "self"}), str(model))
    with pytest.raises(QuantmeshError, match=r"calibration: .* leads outside"):
        check_within(ModelOptions(model=model, quant_kwargs={"calibration": text}), str(model))


def test_the_planner_is_as_good_as_the_best_plan_that_is_one_step_smaller():
    rng = np.random.default_rng(0)
    options = [
        [planner.Choice(10 * bits, weight / 4**bits) for bits in (2, 3, 4, 6)] for weight in rng.lognormal(0, 2, 6)
    ]
    for budget in range(140, 361, 15):
        picked = [choices[index] for choices, index in zip(options, planner.spend(options, budget), strict=True)]
        fitting = (plan for plan in itertools.product(*options) if sum(choice.size for choice in plan) <= budget - 20)
        assert sum(choice.size for choice in picked) <= budget
        assert sum(choice.loss for choice in picked) <= min(sum(choice.loss for choice in plan) for plan in fitting)


@pytest.mark.parametrize(("method", "kwargs"), [("auto", {"bits_per_weight": 4}), ("int4", {"calibration": "self"})])
def test_an_export_loads_with_the_same_bits(model, tmp_path, method, kwargs):
    options = {"quantization": method, "quant_kwargs": kwargs}
    export(ModelOptions(model=model, **options), tmp_path / "out", lambda *_: None)
    unrotated = loading.logits(model, quantization=method, quant_kwargs=kwargs | {"rotate": False})
    np.testing.assert_array_equal(loading.logits(tmp_path / "out"), unrotated)
    if method == "auto":
        assert inspect(tmp_path / "out", None)["memory_bytes"] == inspect(model, **kwargs)["memory_bytes"]
        tiny.edit_json(tmp_path / "out/config.json", format_version=2)
        with pytest.raises(QuantmeshError, match="a later release"):
            loading.entry(tmp_path / "out")


@pytest.mark.parametrize("name", slow_except(PORTABLE_MODELS, "qwen3_5_moe", "gpt_oss"))
def test_every_family_is_exported_in_the_own_format(name, tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS[name])
    options = {"quantization": "int4", "quant_kwargs": {"nonuniform": True}}
    export(ModelOptions(model=folder, **options), tmp_path / "out", lambda *_: None)
    np.testing.assert_array_equal(loading.logits(tmp_path / "out"), loading.logits(folder, **options))


def test_a_plan_of_gguf_types_is_written_as_llama_cpp_reads_it(model, tmp_path):
    ruled = {
        "model.layers.0.self_attn.q_proj": {"num_bits": 4},
        "k_proj": {"num_bits": 4, "nonuniform": True},
        "o_proj": {"num_bits": 5},
    }
    ruled |= {
        "model.layers.1.self_attn.q_proj": {"num_bits": 6, "group_size": 16, "scale_bits": 8},
        "v_proj": {"num_bits": 8},
    }
    ruled |= {"down_proj": {"num_bits": 4, "nonuniform": True, "scale_bits": 6}}
    options = {"quantization": "auto", "quant_kwargs": {"bits_per_weight": 4.4, "gguf_types": True, "rules": ruled}}
    export(ModelOptions(model=model, **options), file := tmp_path / "out.gguf", lambda *_: None)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert types == {"F32", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q6_K", "Q8_0"}
    expected = loading.logits(model, **options, **EXACT)
    assert relative_error(tiny.logits(llama_cpp.dequantized_model(model, file)), expected) < MATCH
    # On the blocks themselves llama.cpp rounds its activations, and on this model that alone costs a KL of 0.01.
    decoded = llama_cpp.quantize(file, tmp_path / "decoded.gguf", "F16", again=True)
    assert kl(expected, llama_cpp.logits(decoded, tiny.TOKENS)).mean() < 2e-4
    same_cache = {"kv_cache_dtype": "float32"}
    np.testing.assert_array_equal(loading.logits(file, **same_cache), loading.logits(model, **options, **same_cache))
    assert llama_cpp.vocabulary(file).tokenize(tiny.PROSE.encode()) == load_tokenizer(str(model)).encode(tiny.PROSE).ids


def test_a_tensor_that_gguf_cannot_hold_is_refused_by_name(model, tmp_path):
    with pytest.raises(QuantmeshError, match=r"embed_tokens.weight is int6 g32, .*gguf_types=true"):
        export(ModelOptions(model=model, quantization="int4"), tmp_path / "out.gguf", print)
    assert not os.listdir(tmp_path)


EXPORTED = [
    name for name, model in MODELS.items() if all_families()[model["model_type"]].exports and name != "ministral"
]


@pytest.mark.parametrize(
    "name", slow_except(EXPORTED, "llama3", "mistral", "qwen3_moe", "phi3_128k", "gemma3", "ministral3")
)
def test_llama_cpp_runs_each_familys_gguf_export(name, tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS[name])
    notices = export(ModelOptions(model=folder), tmp_path / "out.gguf", lambda *_: None)
    tokens = tiny.TOKENS[:16] if "sliding window" in "".join(notices) else tiny.TOKENS
    assert relative_error(llama_cpp.logits(tmp_path / "out.gguf", tokens), tiny.logits(folder, tokens)) < 0.01


@pytest.mark.parametrize("kind", ["Q3_K_M", "Q5_K_M"])
def test_llama_cpps_own_blocks_are_written_back_byte_for_byte(model, tmp_path, kind):
    file = llama_cpp.quantize(gguf_export.export(model, tmp_path / "f16.gguf"), tmp_path / "in.gguf", kind)
    export(ModelOptions(model=file), tmp_path / "out.gguf", lambda *_: None)
    before, after = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in (file, tmp_path / "out.gguf")
    )
    assert after == before


def test_a_setting_that_gguf_cannot_hold_is_refused_by_name(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["gemma2"] | {"query_pre_attn_scalar": 24})
    with pytest.raises(QuantmeshError, match=r"cannot hold this model's layers\.0\.attention\.scale"):
        export(ModelOptions(model=folder), tmp_path / "out.gguf", lambda *_: None)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "starcoder"])
def test_a_real_vocabulary_is_written_so_that_llama_cpp_gives_its_expected_ids(name, tmp_path):
    original = converter.SOURCE / f"models/ggml-vocab-{name}.gguf"
    words = read_text(original)
    reader = llama_cpp.vocabulary(original)
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    for key, value in vocabulary_metadata(
        words, len(gguf.GGUFReader(original).fields["tokenizer.ggml.tokens"].data)
    ).items():
        gguf_file._add_value(writer, key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    text = (tiny.PROSE + original.with_suffix(".gguf.inp").read_text()).encode()
    assert llama_cpp.vocabulary(tmp_path / "vocabulary.gguf").tokenize(text) == reader.tokenize(text)
