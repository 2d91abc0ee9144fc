"""The host's time in a decode step on a GPU. It needs none: the model's launches are replaced by a no-op.

The sampler's calls to torch are made, on a few logits, so that they cost what launching them would.
"""

import os
import statistics
import tempfile
from unittest import mock

import torch

from benchmarks import page
from benchmarks.serving import Plan
from benchmarks.steps import add_requests, timed
from quantmesh_infer.engine.gpu_engine import GpuEngine
from quantmesh_protos.sampling import SamplingParams

_SEQUENCES, _VOCABULARY, _CONTEXT = 64, 150_000, 512
_CASES = {
    "Greedy": SamplingParams(temperature=0, max_tokens=400),
    "Temperature 0.7": SamplingParams(temperature=0.7, max_tokens=400),
    "Temperature 0.7, `top_p` 0.9": SamplingParams(temperature=0.7, top_p=0.9, max_tokens=400),
}


def _median_steps(engine: GpuEngine) -> tuple[float, float]:
    """Gives a step's seconds, and those of them in which a GPU would be running."""
    totals: list[float] = []
    hidden: list[float] = []
    with mock.patch.object(engine, "_plan_ahead", timed(engine._plan_ahead, hidden)):
        for _ in range(256):
            timed(engine.step, totals)()
    return statistics.median(totals), statistics.median(hidden)


def measure(plan: Plan) -> str:
    os.environ["TRITON_INTERPRET"] = "1"
    from quantmesh_kernels.gpu import recorder, step
    from tests.support import loading, tiny

    outputs, rows = {"logits": torch.randn(_SEQUENCES, 8)}, []
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QUANTMESH_STORE=f"{folder}/store"),
        mock.patch.object(recorder.Recorder, "play", return_value=outputs),
        mock.patch.object(step._Step, "_capture", return_value=lambda: outputs),
    ):
        model = tiny.save(folder, vocab_size=_VOCABULARY, hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
        engine = loading.engine(model, device="cuda")
        for name, params in _CASES.items():
            add_requests(engine, _SEQUENCES, _CONTEXT, params)
            while len(engine.step()) < _SEQUENCES:
                pass
            rows.append((name, *(f"{1000 * seconds:.2f} ms" for seconds in _median_steps(engine))))
            for request in range(_SEQUENCES):
                engine.abort(request)
    return page.table((f"{_SEQUENCES} sequences", "Host time of a step", "Of that, while the GPU runs"), rows)
