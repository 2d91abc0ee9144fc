"""Quantization at load, beside llama.cpp's files that were made with an importance matrix. Both run in quantmesh."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import constants

from benchmarks import page, peer
from benchmarks.texts import HELD_OUT
from quantmesh import LLM, SamplingParams, load_tokenizer
from quantmesh_loader import inspection
from quantmesh_loader.job import LoadJob
from quantmesh_protos.options import ModelOptions

KINDS = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")
_WINDOW = 512
_ROUNDS = 15
_TOKENS = 16


class Judge:
    """Compares models with the dense one, on the held-out texts."""

    def __init__(self, dense: Path) -> None:
        tokenizer = load_tokenizer(str(dense))
        texts = {kind: tokenizer.encode(text).ids for kind, text in HELD_OUT.items()}
        self._windows = {
            kind: [ids[at : at + _WINDOW] for at in range(0, len(ids), _WINDOW)] for kind, ids in texts.items()
        }
        with _opened(dense, kv_cache_dtype="float32") as llm:
            self._expected = {kind: self._logs(llm, kind) for kind in texts}

    def divergences(self, llm: LLM) -> list[float]:
        return [
            float(torch.nn.functional.kl_div(self._logs(llm, kind), logs, reduction="batchmean", log_target=True))
            for kind, logs in self._expected.items()
        ]

    def _logs(self, llm: LLM, kind: str) -> torch.Tensor:
        return torch.cat([torch.from_numpy(llm.logits(window)).log_softmax(1) for window in self._windows[kind]])


@contextlib.contextmanager
def _opened(model: Path, **options: Any) -> Iterator[LLM]:
    options = {"speculative_config": "method=none", "kv_cache_dtype": "float16"} | options
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store, LLM(model, store=store, **options) as llm:
        yield llm


def _memory_bytes(model: Path, **options: Any) -> int:
    return int(inspection.inspect(ModelOptions(model=str(model), **options), lambda *_: None)[0]["memory_bytes"])


def _decode_ratio(auto_model: LLM, gguf_model: LLM) -> float:
    def seconds(llm: LLM) -> float:
        start = time.perf_counter()
        llm.generate([[100]], SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True))
        return time.perf_counter() - start

    return statistics.median(seconds(gguf_model) / seconds(auto_model) for _ in range(_ROUNDS))


def _first_load(dense: Path) -> str:
    """Times a load that has to calibrate, and gives the most memory that it held, without mapped files."""
    options = ModelOptions(model=str(dense), quantization="auto", quant_kwargs={"bits_per_weight": 4.5})
    peak = 0
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store, LoadJob(options, store) as job:
        start = time.perf_counter()
        [loader] = psutil.Process().children()
        for _ in job.events():
            memory = loader.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        return f"{(time.perf_counter() - start) / 60:.1f} min, {peak / 1e9:.1f} GB"


def _cell(divergences: list[float]) -> str:
    return f"{statistics.mean(divergences):.4f} ({', '.join(f'{divergence:.3f}' for divergence in divergences)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "1.7B"])
    autos = []
    int4s = []
    curves: dict[str, dict[str, list[tuple[str, float, float]]]] = {}
    for size in parser.parse_args().sizes:
        dense = peer.smol_folder(size)
        files = {kind: peer.model_file(size, kind, weighted=True) for kind in KINDS}
        first_load = _first_load(dense)
        judge = Judge(dense)
        with _opened(dense, quantization="int4") as llm:
            plain = judge.divergences(llm)
        with _opened(dense, quantization="int4", quant_kwargs={"calibration": "self"}) as llm:
            calibrated = judge.divergences(llm)
        int4s.append((size, _cell(plain), _cell(calibrated), f"{sum(calibrated) / sum(plain):.2f}", first_load))
        print(int4s[-1], flush=True)
        curves[f"SmolLM2-{size}"] = {"quantmesh, auto": [], "llama.cpp, with an importance matrix": []}
        curve = curves[f"SmolLM2-{size}"]
        for kind, file in files.items():
            budget = _memory_bytes(file)
            with (
                _opened(dense, quantization="auto", quant_kwargs={"max_bytes": budget}) as auto_model,
                _opened(file) as gguf_model,
            ):
                auto_divergences = judge.divergences(auto_model)
                other = judge.divergences(gguf_model)
                speed = _decode_ratio(auto_model, gguf_model)
            for points, name, divergences in zip(curve.values(), ("", kind), (auto_divergences, other), strict=True):
                points.append((name, budget / 1e6, statistics.mean(divergences)))
            lower = f"{1 - sum(auto_divergences) / sum(other):.0%}"
            autos.append(
                (f"{size} {kind}", f"{budget / 1e6:,.0f}", _cell(other), _cell(auto_divergences), lower, f"{speed:.2f}")
            )
            print(autos[-1], flush=True)
    page.draw_sizes(curves)
    header = ("SmolLM2", "MB", "The file's KL", "`auto`'s KL", "Lower by", "Decode rate")
    page.fill("auto", page.table(header, autos))
    titles = ("SmolLM2", "`int4`", "Calibrated `int4`", "Ratio", "First load with `auto`")
    page.fill("int4", page.table(titles, int4s))


if __name__ == "__main__":
    # An empty cache makes calibration start from nothing.
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": cache}
        main()
