"""Tensor parallelism. The ranks are threads here, with real communicators between them."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from quantmesh import LLM, QuantmeshError, SamplingParams
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.model.decoder import Decoder
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels import cpu, reference
from quantmesh_kernels.ops import StepConfig
from quantmesh_kernels.packing import unpack
from quantmesh_protos.options import ModelOptions
from tests.support import compressed, gptq, llama_cpp, loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import MODELS
from tests.support.gguf_export import Type, export
from tests.support.steps import batch_of

WHOLE = batch_of(tiny.TOKENS, [(0, 70, range(5))], range(70))
# Three ranks divide the heads and the rows unevenly, so they are the default case.
RANK_COUNTS = [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]


def run(model, ranks, batches=(WHOLE,), host=None, backend=cpu.compile_step, int8=False, **options):
    """Gives the logits of all the batches, on which every rank must agree."""
    held = contextlib.ExitStack()
    address = rendezvous.open_rendezvous(host, held)
    checked = ModelOptions(model=model, tensor_parallel_size=ranks)
    finished = threading.Barrier(ranks)

    def run_rank(rank):
        comm = rendezvous.join(address, rank, entry.manifest.spec, checked, host)
        try:
            settings = StepConfig(70, 5, "float32", int8_activations=int8)
            step = backend(Decoder(entry.manifest.spec, map_shard(entry, rank), comm), settings)
            logits = np.concatenate([step(batch)["logits"] for batch in batches])
            finished.wait()
            return logits
        except BaseException:
            comm.abort()
            finished.abort()
            raise

    with held, loading.entry(model, tensor_parallel_size=ranks, **options) as entry, ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(run_rank, range(ranks))
    assert all(logits.tobytes() == first.tobytes() for logits in others)
    return first


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_matches_transformers(tmp_path, name, ranks):
    expected = tiny.logits(tiny.save(tmp_path, **MODELS[name]))
    assert relative_error(run(tmp_path, ranks), expected) < MATCH


def formats(llama, folder):
    """Yields the model in each kind of format, with the options to load it."""
    f32 = export(llama, folder / "f32.gguf", Type.F32)
    for kind in ("Q4_K_M", "Q2_K", "IQ4_XS"):
        yield llama_cpp.quantize(f32, folder / f"{kind}.gguf", kind), {}
    gptq.write(llama, folder / "gptq", bits=3, sym=False, group_size=100)
    gptq.write(llama, folder / "awq", "awq")
    for preset in ("FP8_BLOCK", "NVFP4"):
        compressed.write(llama, folder / preset, {preset: ["Linear"]})
    yield from ((folder / name, {}) for name in ("gptq", "awq", "FP8_BLOCK", "NVFP4"))
    yield llama, {"quantization": "deepspeedfp", "quant_kwargs": "num_bits=6"}


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_the_shards_of_any_format_reassemble_and_match_one_rank(llama, tmp_path, ranks):
    split_axes = {"head": 0, "layers.1.query": 0, "layers.1.up": 0, "layers.1.output": 1, "layers.1.down": 1}
    for model, options in formats(llama, tmp_path):
        with loading.entry(model, tensor_parallel_size=ranks, **options) as entry:
            shards = [map_shard(entry, rank).matrices for rank in range(ranks)]
        for name, axis in split_axes.items():
            joined = np.concatenate([unpack(shard[name]).dequantize() for shard in shards], axis)
            np.testing.assert_array_equal(joined, loading.stored(model, name, **options).dequantize())
        expected = loading.logits(model, **EXACT, **options)
        assert relative_error(run(model, ranks, **options), expected) < 1e-5
        assert relative_error(run(model, ranks, int8=True, **options), expected) < MATCH_INT8


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize(
    "settings", [{"attention_bias": True, "mlp_bias": True}, MODELS["mixtral"]], ids=["biases", "experts"]
)
def test_act_order_matches_transformers(tmp_path, ranks, settings):
    reference = gptq.write(tiny.save(tmp_path / "dense", **settings), tmp_path / "gptq", desc_act=True, sym=False)
    assert relative_error(run(tmp_path / "gptq", ranks), tiny.logits(reference)) < MATCH


def test_a_tied_quantized_embedding_is_split_once(tmp_path):
    folder = tiny.save(tmp_path, tie_word_embeddings=True)
    file = export(folder, tmp_path / "model.gguf", Type.Q4_0)
    assert relative_error(run(file, 2), tiny.logits(llama_cpp.dequantized_model(folder, file))) < MATCH


@pytest.mark.parametrize("ranks", [*RANK_COUNTS, 14])
def test_what_does_not_divide_is_split_unevenly(tmp_path, ranks):
    shape = {"vocab_size": 1003, "hidden_size": 448, "num_attention_heads": 14, "intermediate_size": 7 * 128}
    reference = gptq.write(tiny.save(tmp_path / "dense", **shape), tmp_path / "gptq")
    # The logits must have exactly 1,003 columns.
    assert relative_error(run(tmp_path / "gptq", ranks), tiny.logits(reference)) < MATCH


def test_more_ranks_than_heads_is_refused(llama):
    with pytest.raises(QuantmeshError, match="at most 8 ranks, not 9"):
        loading.entry(llama, tensor_parallel_size=9)


def test_logits_are_bit_identical_for_any_chunking_and_either_transport(llama):
    pieces = [batch_of(tiny.TOKENS[a:b], [(a, b - a, range(5))], range(b - a)) for a, b in ((0, 1), (1, 9), (9, 70))]
    options = {"int8": True, "quantization": "int4"}
    whole = run(llama, 3, **options).tobytes()
    assert run(llama, 3, pieces, **options).tobytes() == whole
    assert run(llama, 3, pieces, "127.0.0.1", **options).tobytes() == whole


def test_the_reference_back_end_runs_on_several_ranks(llama):
    assert relative_error(run(llama, 3, backend=reference.compile_step), tiny.logits(llama)) < MATCH


def test_llm_runs_ranks_as_processes_and_says_when_one_dies(llama, caplog):
    others = set(psutil.Process().children())
    greedy = SamplingParams(temperature=0, max_tokens=20)
    with LLM(llama) as llm:
        expected = [result.outputs[0].token_ids for result in llm.generate(["The tower", tiny.PROSE], greedy)]
    with LLM(llama, tensor_parallel_size=4) as llm:
        assert [result.outputs[0].token_ids for result in llm.generate(["The tower", tiny.PROSE], greedy)] == expected
        assert ("4 ranks share" in caplog.text) == (len(os.sched_getaffinity(0)) < 4)
        children = set(psutil.Process().children()) - others
        mapped = [[m.path for m in child.memory_maps() if m.path.endswith(".bin")] for child in children]
        assert sorted(os.path.basename(path) for [path] in mapped) == ["rank-1.bin", "rank-2.bin", "rank-3.bin"]
        children.pop().kill()
        with pytest.raises(QuantmeshError, match="ranks has stopped"):
            llm.generate("The tower")
    assert set(psutil.Process().children()) == others
