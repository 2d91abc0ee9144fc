"""The choice of a device, and what is said when a GPU cannot be used."""

import os
import re
from unittest import mock

import psutil
import pytest
import torch

from quantmesh import LLM, QuantmeshError, SamplingParams, local
from quantmesh_infer.engine.backends import devices, gpu_probe, gpu_records, visible_gpus
from quantmesh_kernels.gpu import self_check
from quantmesh_kernels.gpu.device import open_device
from quantmesh_protos.options import ModelOptions, StoreOptions
from tests.support.gpu import fake_card, quick_check, stand_in_gpus

FLOAT16 = ModelOptions(model="m", dtype="float16")
GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
# What torch warns of, in `c10/cuda/CUDAFunctions.cpp`.
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.fixture(autouse=True)
def _forget_the_gpus():
    with mock.patch.dict(os.environ):
        yield
    devices._find_gpus.cache_clear()
    gpu_records.software.cache_clear()


@pytest.mark.parametrize(
    ("given", "gpus", "installed", "expected"),
    [
        ({}, 1, {"triton"}, "cuda"),
        ({}, 0, {"triton"}, "cpu"),
        ({}, 1, set(), r"cpu .*pip install triton"),
        ({"tensor_parallel_size": 2}, 1, {"triton"}, "cpu .*2 ranks"),
        ({"kv_cache_dtype": "int8"}, 1, {"triton"}, "cpu .*no int8 KV cache"),
        ({"kv_cache_dtype": "int8", "device": "cuda"}, 1, {"triton"}, "kv_cache_dtype: int8 needs"),
        ({"device": "cuda"}, 1, set(), r"device: .*pip install triton"),
        ({"device": "cuda"}, 0, {"triton"}, "device: no GPU was found"),
        ({"device": "cuda", "tensor_parallel_size": 2}, 1, {"triton"}, "tensor_parallel_size: each rank needs a GPU"),
        ({"engine": "vllm"}, 1, {"triton"}, r"engine: .*pip install '\.\[vllm\]'"),
        ({"engine_kwargs": "seed=1"}, 0, set(), "engine_kwargs: .*add --engine vllm"),
        (
            {"engine": "vllm", "engine_kwargs": "trust_remote_code=true"},
            0,
            {"vllm"},
            "engine_kwargs: give trust_remote",
        ),
    ],
)
def test_the_device_is_chosen_or_what_is_missing_is_named(monkeypatch, given, gpus, installed, expected):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(devices, "find_spec", installed.__contains__)
    monkeypatch.setattr(devices, "_DRIVER_FILES", ())
    try:
        options, notices = devices.choose_device(ModelOptions(model="m", **given), gpus)
        outcome = " ".join([options.device, *notices])
    except QuantmeshError as error:
        outcome = str(error)
    assert re.match(expected, outcome), outcome


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "float16", "bfloat16"])
def test_rounding_stays_well_within_the_bounds_of_the_self_check(dtype):
    device = open_device(dtype)
    errors = dict(self_check.relative_errors(device))
    assert len(errors) == 6
    assert max(errors.values()) < self_check.BOUNDS[device.dtype] / 5, errors


def test_the_self_check_notices_attention_without_its_cap(monkeypatch):
    from quantmesh_kernels.gpu import attention_kernels

    monkeypatch.setattr(attention_kernels, "soft_cap", lambda scores, cap: scores)
    assert self_check.find_mismatch(open_device("bfloat16")).startswith("attention in a prompt has a relative error")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("crash", r"the GPU's self-check crashed \(Segmentation fault\)"),
        ("error", "the kernels failed their float16 self-check on .*: RuntimeError: PTX assembly aborted"),
    ],
)
def test_a_faulty_compiler_is_a_sentence_and_is_not_remembered(tmp_path, fault, expected):
    os.environ.update(stand_in_gpus(tmp_path, fault))
    assert re.fullmatch(expected, devices.gpu_problem(FLOAT16))
    assert not list(tmp_path.glob("cache/quantmesh/gpu-checks/*"))


def test_a_self_check_that_hangs_is_ended(tmp_path, monkeypatch):
    os.environ.update(stand_in_gpus(tmp_path, "hang"))
    monkeypatch.setattr(gpu_probe, "CHECK_SECONDS", 3)
    before = set(psutil.Process().children())
    assert devices.gpu_problem(FLOAT16) == "the GPU's self-check did not end within 3 seconds"
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, 60)[1]


def test_a_pass_is_remembered_for_its_type_alone(tmp_path):
    with mock.patch.dict(os.environ, stand_in_gpus(tmp_path)):
        assert devices.gpu_problem(FLOAT16) == ""
    os.environ.update(stand_in_gpus(tmp_path, "wrong"))
    assert devices.gpu_problem(FLOAT16) == ""
    assert "failed their bfloat16 self-check" in devices.gpu_problem(ModelOptions(model="m"))


def test_a_pass_does_not_stand_for_another_card_driver_or_version(tmp_path, monkeypatch):
    def record(card="A100"):
        gpu_records.software.cache_clear()
        return gpu_records.card_record(card, "float16")

    records = [record(), record("H100")]
    assert record() == records[0]
    for name in ("torch", "triton"):
        (tmp_path / f"{name}-99.dist-info").mkdir()
        (tmp_path / f"{name}-99.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 99\n")
        monkeypatch.syspath_prepend(tmp_path)
        records.append(record())
    monkeypatch.setattr(gpu_records, "_MEMORY_MAP", tmp_path / "maps")
    for version in ("570.1", "580.2"):
        library = tmp_path / f"libcuda.so.{version}"
        library.touch()
        (tmp_path / "maps").write_text(f"7f00-7f01 r-xp 00000000 08:01 42    {library}\n")
        records.append(record())
    monkeypatch.setattr(gpu_records.quantmesh_kernels, "__file__", tmp_path / "__init__.py")
    for source in ("old", "new"):
        (tmp_path / "product.py").write_text(source)
        records.append(record())
    assert len(set(records)) == len(records)


def test_a_later_start_asks_no_child_until_the_machine_restarts_or_other_cards_are_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gpu_probe, "_ask_child", child := mock.Mock(return_value=gpu_probe.Answer(gpus=2)))
    assert [gpu_probe.count().gpus for _ in range(2)] == [2, 2]
    assert child.call_count == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu_probe.count()
    (tmp_path / "boot_id").write_text("another")
    monkeypatch.setattr(gpu_records, "_BOOT_ID", tmp_path / "boot_id")
    gpu_probe.count()
    assert child.call_count == 3


def test_auto_takes_the_cpu_and_cuda_stops_when_the_gpu_computes_wrongly(small, tmp_path, caplog):
    with LLM(small, device="cpu") as llm:
        expected = llm.generate("The", GREEDY)[0].outputs[0].token_ids
    os.environ.update(stand_in_gpus(tmp_path, "wrong"))
    reason = "the kernels failed their bfloat16 self-check .*: a product in a prompt has a relative error"
    with LLM(small) as llm:
        assert llm.generate("The", GREEDY)[0].outputs[0].token_ids == expected
    assert re.search(f"The model runs on the CPU: {reason}", caplog.text)
    with pytest.raises(QuantmeshError, match=f"device: {reason}.*--device cpu"):
        LLM(small, device="cuda")


def test_auto_takes_a_gpu_that_passes(small, tmp_path):
    os.environ.update(quick_check(tmp_path), QUANTMESH_TEST_AUTO_GPU="1")
    model = local.load(ModelOptions(model=small, dtype="float32"), StoreOptions(store=os.environ["QUANTMESH_STORE"]))
    with model.held:
        assert "Triton" in model.engine.kernels


def test_a_card_before_ampere_is_named_unless_vllm_will_use_it(tmp_path):
    os.environ.update(fake_card(tmp_path, "Tesla T4", (7, 5)))
    assert devices.gpu_problem(FLOAT16).startswith("Tesla T4 is older than Ampere")
    assert devices.gpu_problem(ModelOptions(model="m", engine="vllm")) == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton may have its C module already")
def test_a_missing_c_compiler_is_named(tmp_path):
    os.environ.update(fake_card(tmp_path, "A100", (8, 0)), PATH=str(tmp_path))
    os.environ.pop("CC", None)
    assert devices.gpu_problem(FLOAT16).startswith("Triton needs a C compiler, and gcc is not installed")


def test_a_driver_too_old_to_show_its_cards_is_named(tmp_path, monkeypatch):
    os.environ.update(fake_card(tmp_path, "A100", (8, 0), driver_warning=OLD_DRIVER))
    monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path])
    assert devices.count_gpus() == 0
    reason = r"the GPU's driver does not work with this torch.* too old \(found version 12020\)"
    options, [notice] = devices.choose_device(ModelOptions(model="m"), 0)
    assert options.device == "cpu"
    assert re.fullmatch(f"The model runs on the CPU: {reason}", notice)
    with pytest.raises(QuantmeshError, match=f"device: {reason}"):
        devices.choose_device(ModelOptions(model="m", device="cuda"), 0)
    assert devices.choose_device(ModelOptions(model="m", device="cpu"), 0)[1] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_only_a_torch_that_could_use_none_gets_a_notice(tmp_path, monkeypatch):
    os.environ["TRITON_INTERPRET"] = "0"
    monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path])
    options, notices = devices.choose_device(ModelOptions(model="m"), devices.count_gpus())
    assert options.device == "cpu"
    assert ["built without CUDA" in notice for notice in notices] == ([] if torch.backends.cuda.is_built() else [True])


def test_a_rank_sees_the_gpus_of_its_neighbours_and_takes_its_own(monkeypatch):
    monkeypatch.setattr(gpu_probe, "check", check := mock.Mock())
    two_ranks = ModelOptions(model="m", dtype="float16", tensor_parallel_size=2)
    devices.gpu_problem(two_ranks)
    assert (visible_gpus.gpu_index(1), list(check.call_args.args[0])) == (1, [0, 1])

    visible_gpus.show_gpus(["2"], ["5", "7", "2"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["HIP_VISIBLE_DEVICES"] == "5,7,2"
    devices.gpu_problem(two_ranks)
    assert (visible_gpus.gpu_index(6), list(check.call_args.args[0])) == (2, [2])
