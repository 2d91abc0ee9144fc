"""SmolLM2 as int4 at load and as act-order GPTQ, beside llama.cpp's Q4_0 file of it."""

import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil

from benchmarks import peer
from benchmarks.models import gptq_folder
from quantmesh import LLM, SamplingParams
from quantmesh.cli.evaluation import evaluate
from quantmesh_loader.job import LoadJob
from quantmesh_protos.options import ModelOptions

ROUNDS, TOKENS = 25, 16
TEXT = topics["execmodel"][:6000]  # of Python's documentation


def decode_rate(llm: LLM) -> float:
    start = time.perf_counter()
    llm.generate([[100]], SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    return TOKENS / (time.perf_counter() - start)


def stored_bytes(store: str) -> int:
    return sum(file.stat().st_size for file in Path(store).glob("*/*"))


def accuracy(size: str) -> str:
    """As `quantmesh eval --against` measures it."""
    dense, file = str(peer.smol_folder(size)), peer.model_file(size, "Q4_0")
    int4, q4_0 = ModelOptions(model=dense, quantization="int4"), ModelOptions(model=str(file))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        with LoadJob(int4, store) as job:
            list(job.events())
            ratio = stored_bytes(store) / file.stat().st_size
        (text := Path(store, "text")).write_text(TEXT)
        ours, theirs = (evaluate(model, dense, text, 512, store) for model in (int4, q4_0))
    return (
        f"{size}: KL {ours['kl']:.3f} as int4, {theirs['kl']:.3f} as Q4_0, on {ours['tokens']} tokens; "
        f"int4's shards are {ratio:.2f} times the size of that file"
    )


def speed() -> None:
    dense = peer.smol_folder("1.7B")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        start = time.perf_counter()
        with LoadJob(ModelOptions(model=str(dense), quantization="int4"), store) as job:
            list(job.events())
            seconds = time.perf_counter() - start
            [loader] = psutil.Process().children()
            peak = 1024 * int(Path(f"/proc/{loader.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        output = stored_bytes(store)
        print(f"int4 at load: {seconds:.0f} s; output {output / 1e6:.0f} MB, loader peak {peak / 1e6:.0f} MB")

        options: dict[str, Any] = {"store": store, "speculative_config": "method=none"}
        models = {"int4": LLM(dense, **options, quantization="int4")}
        models["GPTQ"] = LLM(gptq_folder(), **options)
        models["Q4_0"] = LLM(peer.model_file("1.7B", "Q4_0"), **options)
        rounds = [{name: decode_rate(llm) for name, llm in models.items()} for _ in range(ROUNDS)]
    for name in models:
        rate, ratio = (
            statistics.median(each) for each in zip(*((r[name], r[name] / r["Q4_0"]) for r in rounds), strict=True)
        )
        print(f"{name}: decodes {rate:.1f} tokens/s, {ratio:.2f} times Q4_0")


if __name__ == "__main__":
    speed()
    for size in ("135M", "360M", "1.7B"):
        print(accuracy(size), flush=True)
