"""The entry point through which the loader has a checkpoint's statistics gathered."""

from pathlib import Path

import torch

from quantmesh.calibration import texts
from quantmesh.calibration.passes import Passes, Progress
from quantmesh.calibration.scratch import Scratch
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_infer.engine.backends import machine
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.progress import Report
from quantmesh_loader.quant.statistics_cache import SCRATCH
from quantmesh_loader.sources.source import Source
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import TextSpec

# Progress is reported in this many steps. Each phase takes about this range of the whole time.
_PROGRESS_STEPS = 1000
_SAMPLING = (0.0, 0.25)
_FORWARD = (0.25, 0.4)
_BACKWARD = (0.4, 1.0)


def gather(
    source: Source, checkpoint: Checkpoint, text_spec: TextSpec, text_file: Path | None, folder: Path, report: Report
) -> None:
    """Writes the statistics into `folder`. Without a text file, the model reads text that it has generated itself."""

    def progress_within(start: float, end: float) -> Progress:
        def advance(fraction: float) -> None:
            report("calibrate", round(_PROGRESS_STEPS * (start + (end - start) * fraction)), _PROGRESS_STEPS)

        return advance

    torch.set_num_threads(machine.usable_cores())
    scratch = Scratch(folder / SCRATCH)
    if "tokens" not in scratch:
        encoder = PromptEncoder(text_spec)
        length = min(texts.LENGTH, checkpoint.spec.max_positions)
        if text_file:
            sequences = texts.from_file(text_file, encoder, length)
        else:
            sequences = texts.from_model(source, encoder, length, scratch.folder, report, progress_within(*_SAMPLING))
        scratch["tokens"] = torch.tensor(sequences)

    passes = Passes(checkpoint, scratch)
    try:
        passes.forward(progress_within(*_FORWARD))
        passes.backward(folder, progress_within(*_BACKWARD))
    except FloatingPointError:
        raise InvalidArgumentError(f"calibration: {source.name} computes values that are not finite") from None
