"""SmolLM2-1.7B as int4 at load and as act-order GPTQ, beside llama.cpp's Q4_0 file of it."""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from benchmarks import peer
from quantmesh import LLM, SamplingParams
from quantmesh_loader.job import LoadJob
from quantmesh_protos.options import ModelOptions

GROUP, ROUNDS, TOKENS = 128, 25, 16


def gptq_folder(dense: Path) -> Path:
    """Rounded to nearest, in a random activation order: the layout of real GPTQ, without its calibration."""
    folder = peer.CACHE / "SmolLM2-1.7B-Instruct-GPTQ"
    if (folder / "quantize_config.json").exists():
        return folder
    shutil.copytree(dense, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = load_file(dense / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).T.float()
        owners = torch.randperm(len(weight)) // GROUP
        scales = (weight[owners.argsort()].unflatten(0, (-1, GROUP)).abs().amax(1) / 7.5).half()
        codes = (weight / scales[owners]).round().clamp(-8, 7).int() + 8
        words = (codes.unflatten(0, (-1, 8)) << 4 * torch.arange(8, dtype=torch.int32)[:, None]).sum(
            1, dtype=torch.int32
        )
        zeros = torch.full((len(scales), weight.shape[1] // 8), 0x77777777, dtype=torch.int32)
        parts = {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": owners.int()}
        tensors |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": GROUP, "desc_act": True}))
    return folder


def decode_rate(llm: LLM) -> float:
    start = time.perf_counter()
    llm.generate([[100]], SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    return TOKENS / (time.perf_counter() - start)


def main() -> None:
    dense = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        start = time.perf_counter()
        with LoadJob(ModelOptions(model=str(dense), quantization="int4"), store) as job:
            list(job.events())
            seconds = time.perf_counter() - start
            [loader] = psutil.Process().children()
            peak = 1024 * int(Path(f"/proc/{loader.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        output = sum(file.stat().st_size for file in Path(store).glob("*/*"))
        print(f"int4 at load: {seconds:.0f} s; output {output / 1e6:.0f} MB, loader peak {peak / 1e6:.0f} MB")

        models = {"int4": LLM(dense, store=store, quantization="int4")}
        models["GPTQ"] = LLM(gptq_folder(dense), store=store)
        models["Q4_0"] = LLM(peer.model_file("1.7B", "Q4_0"), store=store)
        rounds = [{name: decode_rate(llm) for name, llm in models.items()} for _ in range(ROUNDS)]
    for name in models:
        rate, ratio = (
            statistics.median(each) for each in zip(*((r[name], r[name] / r["Q4_0"]) for r in rounds), strict=True)
        )
        print(f"{name}: decodes {rate:.1f} tokens/s, {ratio:.2f} times Q4_0")


if __name__ == "__main__":
    main()
