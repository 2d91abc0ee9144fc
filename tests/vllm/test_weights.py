"""Log-probabilities from a real vLLM, against the native engine's or transformers'."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from quantmesh_loader.families import all_families
from tests.support import gptq, llama_cpp, loading, tiny
from tests.support.compare import EXACT
from tests.support.families import MODELS
from tests.support.gguf_export import Type, export
from tests.support.weights import INSTRUCTION_SETS

SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 26, "max_num_seqs": 4}
ENGINE = SMALL | {"engine_kwargs": {"enforce_eager": True}}
# These bound the root mean square error of log-probabilities: with int8 or bfloat16 activations, and with float32
# ones. A wrong weight, norm or rotation gives 0.3 or more.
ROUNDED = 6e-2
FLOAT = 1e-3


@pytest.fixture
def score(python):
    def run(way, *cases):
        script = [python, "-P", Path(__file__).with_name("score.py"), way, json.dumps(tiny.TOKENS)]
        done = subprocess.run(
            [*script, *(json.dumps(case, default=str) for case in cases)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
        scores = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("scores ")]
        assert len(scores) == len(cases)
        return scores, done.stdout + done.stderr

    return run


def error(scores, logits):
    expected = torch.tensor(logits).log_softmax(1).numpy()
    assert len(scores) == len(logits) - 1
    return np.sqrt(
        np.mean([(value - expected[at, token]) ** 2 for at, row in enumerate(scores) for token, value in row])
    )


@pytest.fixture(scope="module")
def q4_k_m(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return llama_cpp.quantize(export(llama, folder / "f16.gguf"), folder / "model.gguf", "Q4_K_M")


@pytest.fixture(scope="module")
def act_order(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    gptq.write(tiny.save(folder / "dense", attention_bias=True), folder / "gptq", desc_act=True, sym=False)
    return folder / "gptq"


def test_k_quants_and_act_order_run_on_the_plugin(score, q4_k_m, act_order):
    scores, output = score("engine", *(ENGINE | {"model": model} for model in (q4_k_m, act_order)))
    assert output.count("vLLM runs the weights on quantmesh's kernels") == 2
    for found, model in zip(scores, (q4_k_m, act_order), strict=True):
        assert error(found, loading.logits(model, **EXACT)) < ROUNDED


def test_int4_and_awq_are_handed_over_as_compressed_tensors(score, tmp_path):
    dense = tiny.save(tmp_path / "dense", dtype=torch.bfloat16)
    gptq.write(dense, tmp_path / "awq", "awq", scale_type=torch.bfloat16)
    cases = [
        {"model": dense, "quantization": "int4", "quant_kwargs": {"ignore": ["re:.*1.mlp.down_proj"]}},
        {"model": tmp_path / "awq"},
    ]
    asked = {"engine_kwargs": {"enforce_eager": True, "quantization": "compressed-tensors"}}
    scores, output = score(
        "engine", *(ENGINE | case | ({} if "avx512" in INSTRUCTION_SETS else asked) for case in cases)
    )
    assert output.count("vLLM gets the weights as compressed-tensors") == 2
    for found, case in zip(scores, cases, strict=True):
        assert error(found, loading.logits(**case, **EXACT)) < ROUNDED


def test_two_ranks_split_act_order(score, act_order):
    [scores], _ = score("engine", ENGINE | {"model": act_order, "tensor_parallel_size": 2})
    assert error(scores, loading.logits(act_order, **EXACT)) < ROUNDED


def test_every_architecture_runs_from_a_gguf_file(score, tmp_path):
    """It runs in float32, since rounding can send a token to another expert."""
    folders = {
        name: tiny.save(tmp_path / name, **settings)
        for name, settings in MODELS.items()
        if all_families()[settings["model_type"]].converts_for_vllm
    }
    files = [export(folder, tmp_path / f"{name}.gguf", Type.F32) for name, folder in folders.items()]
    # The context goes straight to vLLM, so that LongRoPE's long factors are compared too.
    arguments = {"enforce_eager": True, "quantization": "quantmesh", "max_model_len": SMALL["max_model_len"]}
    exact = SMALL | {"dtype": "float32", "max_model_len": None, "engine_kwargs": arguments}
    scores, _ = score("engine", *(exact | {"model": file} for file in files))
    errors = {
        file.stem: error(found, loading.logits(file, max_model_len=256, **EXACT))
        for found, file in zip(scores, files, strict=True)
    }
    print(errors)
    assert max(errors.values()) < FLOAT, errors


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("olmo", "quantmesh does not know the architecture 'olmo'"),
        ("granite", "only the native engine takes 'granite'"),
    ],
)
def test_an_architecture_that_the_loader_does_not_convert_is_passed_through(score, tmp_path, model_type, reason):
    folder = tiny.save(tmp_path, model_type=model_type)
    [scores], output = score("engine", ENGINE | {"model": folder, "dtype": "float32"})
    assert f"vLLM reads the checkpoint itself: {reason}" in output
    assert error(scores, tiny.logits(folder)) < FLOAT


def test_a_quantization_that_quantmesh_lacks_and_unknown_arguments_reach_vllm(score, llama):
    with pytest.raises(AssertionError, match=r"vLLM cannot start(?s:.*)Unknown quantization method: nf9"):
        score("engine", ENGINE | {"model": llama, "quantization": "nf9"})
    with pytest.raises(AssertionError, match="no argument 'enforce_eagre'; did you mean 'enforce_eager'"):
        score("engine", SMALL | {"model": llama, "engine_kwargs": {"enforce_eagre": True}})


def test_the_plugin_loads_models_into_a_vllm_that_the_user_starts(score, q4_k_m, llama):
    fp6 = {"quantization": "deepspeedfp", "quant_kwargs": {"num_bits": 6}}
    plugin = SMALL | {"load_format": "quantmesh", "enforce_eager": True}
    cases = [
        plugin | {"model": q4_k_m},
        plugin | {"model": llama, "dtype": "float32", "model_loader_extra_config": fp6},
    ]
    scores, _ = score("plugin", *cases)
    assert error(scores[0], loading.logits(q4_k_m, **EXACT)) < ROUNDED
    assert error(scores[1], loading.logits(llama, **fp6, **EXACT)) < FLOAT


def test_the_plugin_works_under_torch_compile(score, llama):
    arguments = {"model": llama, "quantization": "quantmesh", "model_loader_extra_config": {"quantization": "int4"}}
    [scores], output = score("plugin", SMALL | arguments | {"compilation_config": {"backend": "eager"}})
    assert "vLLM runs the weights on quantmesh's kernels" in output
    assert error(scores, loading.logits(llama, quantization="int4", **EXACT)) < ROUNDED


def test_a_plain_start_imports_only_the_registration(python):
    program = (
        "import sys, vllm; vllm.EngineArgs(model='.'); print(*sorted(n for n in sys.modules if n[:9] == 'quantmesh'))"
    )
    imported = subprocess.check_output([python, "-P", "-c", program], text=True).splitlines()[-1]
    assert imported == "quantmesh quantmesh.vllm_plugin quantmesh.vllm_plugin.classes"
