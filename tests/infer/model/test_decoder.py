import functools

import numpy as np
import pytest

from quantmesh_infer.model.decoder import Decoder
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels import cpu, reference
from quantmesh_kernels.ops import StepConfig
from tests.support import converter, llama_cpp, loading, tiny
from tests.support.compare import MATCH, relative_error
from tests.support.families import MODELS
from tests.support.gguf_export import Type, export
from tests.support.steps import batch_of
from tests.support.weights import INSTRUCTION_SETS, on

PAGES = 40
# Between them, these have every block that a Llama and a Qwen3.5 lack.
BLOCKS = ["gemma4_e2b", "gemma4_a4b", "gpt_oss", "lfm2_moe", "deepseek_v3", "nemotron3"]
# Emulated sets are slow. The kernels' own tests, and the shorter ones here, run them by default.
each_set = pytest.mark.parametrize(
    "isa", [pytest.param(isa, marks=pytest.mark.slow) if "emulated" in isa else isa for isa in INSTRUCTION_SETS]
)


def compile_model(model, backend, **settings):
    with loading.entry(model) as entry:
        step = backend(
            Decoder(entry.manifest.spec, map_shard(entry)), StepConfig(256, PAGES, state_slots=PAGES, **settings)
        )
    return lambda batch: step(batch)["logits"]


def run_mixed(step, sequences, seed):
    """Feeds the sequences in random chunks, orders and pages. Gives the logits that were asked for, by position."""
    rng = np.random.default_rng(seed)
    pages = np.array_split(rng.permutation(PAGES), len(sequences))
    done = [0] * len(sequences)
    logits = {}
    while waiting := [i for i in rng.permutation(len(sequences)) if done[i] < len(sequences[i])]:
        tokens = []
        segments = []
        places = []
        for i in waiting[: rng.integers(1, 4)]:
            chunk = sequences[i][done[i] : done[i] + rng.choice([1, 1, 2, 3, 5, 17, 55])]
            segments.append((done[i], len(chunk), pages[i].tolist()))
            places += [(i, done[i] + offset) for offset in range(len(chunk))]
            tokens += chunk
            done[i] += len(chunk)
        selected = np.flatnonzero(rng.random(len(tokens)) < 0.7).tolist()
        logits |= zip([places[row] for row in selected], step(batch_of(tokens, segments, selected)), strict=True)
    return logits


SEQUENCES = [tiny.TOKENS, tiny.TOKENS[::-1] * 2, tiny.TOKENS[20:29]]


def run_separately(step):
    """Gives the logits of each sequence, from a step of its own."""
    return [step(batch_of(tokens, [(0, len(tokens), range(PAGES))], range(len(tokens)))) for tokens in SEQUENCES]


@pytest.mark.parametrize("name", ["torch", *INSTRUCTION_SETS])
def test_each_back_end_matches_transformers_in_mixed_batches(llama, name):
    step = compile_model(llama, reference.compile_step if name == "torch" else on(name), kv_dtype="float32")
    expected = list(map(functools.partial(tiny.logits, tiny.load(llama)), SEQUENCES))
    for (index, position), row in run_mixed(step, SEQUENCES, 0).items():
        assert relative_error(row, expected[index][position]) < MATCH


@each_set
@pytest.mark.parametrize(("kind", "kv_dtype"), [("F16", "float16"), ("Q4_K_M", "float16"), ("Q8_0", "int8")])
def test_logits_are_bit_identical_for_any_batch_chunking_and_thread_count(llama, tmp_path, isa, kind, kv_dtype):
    file = llama_cpp.quantize(export(llama, tmp_path / "f16.gguf"), tmp_path / "model.gguf", kind)
    step = compile_model(file, on(isa), kv_dtype=kv_dtype)
    alone = run_separately(step)
    for threads in (1, 2, 5):
        step = compile_model(file, on(isa), threads=threads, kv_dtype=kv_dtype)
        # The second run finds stale keys and values in its pages.
        for seed in range(2):
            for (index, position), row in run_mixed(step, SEQUENCES, [threads, seed]).items():
                assert row.tobytes() == alone[index][position].tobytes()


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_experts_give_the_same_bits_in_any_batch(tmp_path, isa):
    folder = tiny.save(tmp_path, model_type="mixtral", intermediate_size=96)
    file = export(folder, tmp_path / "model.gguf", Type.Q4_0)
    step = compile_model(file, on(isa))
    alone = run_separately(step)
    for (index, position), row in run_mixed(compile_model(file, on(isa), threads=3), SEQUENCES, 0).items():
        assert row.tobytes() == alone[index][position].tobytes()


@pytest.mark.parametrize("name", ["qwen4_exp", "deepseek_v4", "inkling2_loop"])
def test_the_cpus_further_blocks_are_right_and_give_the_same_bits_in_any_batch(tmp_path, name):
    folder = tiny.save(tmp_path, **MODELS[name])
    expected = tiny.logits(folder)
    for isa in INSTRUCTION_SETS:
        assert relative_error(run_separately(compile_model(folder, on(isa), kv_dtype="float32"))[0], expected) < MATCH
        alone = run_separately(compile_model(folder, on(isa), kv_dtype="int16"))
        step = compile_model(folder, on(isa), threads=3, kv_dtype="int16")
        for (index, position), row in run_mixed(step, SEQUENCES, 0).items():
            assert row.tobytes() == alone[index][position].tobytes(), isa


@pytest.mark.parametrize("name", ["mixtral", "gemma2", "phi2", *BLOCKS])
def test_each_back_end_matches_transformers_in_other_architectures(tmp_path, name):
    folder = tiny.save(tmp_path, **MODELS[name])
    expected = list(map(functools.partial(tiny.logits, tiny.load(folder)), SEQUENCES))
    for backend in (reference.compile_step, *map(on, INSTRUCTION_SETS)):
        for (index, position), row in run_mixed(
            compile_model(folder, backend, kv_dtype="float32"), SEQUENCES, 0
        ).items():
            assert relative_error(row, expected[index][position]) < MATCH


@pytest.mark.parametrize("layers", [3, pytest.param(48, marks=pytest.mark.slow)])
def test_the_recorded_program_does_not_grow_with_the_experts(tmp_path, layers):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "moe_intermediate_size": 16, "num_hidden_layers": layers}
    counts = []
    for experts in (8, 128):
        folder = tiny.save(tmp_path / str(experts), model_type="qwen3_moe", num_experts=experts, **sizes)
        with loading.entry(folder) as entry:
            step = cpu.compile_step(Decoder(entry.manifest.spec, map_shard(entry)), StepConfig(8, 1, "float32"))
        counts.append(step.op_count)
    assert counts[0] == counts[1] < 20 * layers
    logits = step(batch_of(tiny.TOKENS[:8], [(0, 8, [0])], range(8)))["logits"]
    assert relative_error(logits, tiny.logits(folder, tiny.TOKENS[:8])) < MATCH


@pytest.mark.parametrize("name", ["torch", *INSTRUCTION_SETS])
def test_delta_nets_match_transformers_in_mixed_batches(tmp_path, name):
    # These sizes give whole tiles of the state, and a ragged end.
    sizes = {"linear_key_head_dim": 20, "linear_value_head_dim": 87}
    folder = tiny.save(tmp_path, **MODELS["qwen3_5"] | sizes)
    step = compile_model(folder, reference.compile_step if name == "torch" else on(name), kv_dtype="float32")
    expected = list(map(functools.partial(tiny.logits, tiny.load(folder)), SEQUENCES))
    for (index, position), row in run_mixed(step, SEQUENCES, 0).items():
        assert relative_error(row, expected[index][position]) < MATCH


@pytest.fixture(scope="module", params=["qwen3_5_moe", *BLOCKS])
def block_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return converter.convert(tiny.save(folder, **MODELS[request.param]), folder / "model.gguf", "q8_0")


@each_set
def test_every_block_gives_the_same_bits_in_any_batch(block_file, isa):
    step = compile_model(block_file, on(isa))
    alone = run_separately(step)
    step = compile_model(block_file, on(isa), threads=3)
    # The second run finds stale states in its slots.
    for seed in range(2):
        for (index, position), row in run_mixed(step, SEQUENCES, seed).items():
            assert row.tobytes() == alone[index][position].tobytes()
