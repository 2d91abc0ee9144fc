"""Loads a model into this process, on the same loader, engine and text code as the mesh."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from quantmesh.progress import LoadProgress
from quantmesh_gateway.text.generation import ModelText
from quantmesh_gateway.text.prompt_encoder import PromptEncoder
from quantmesh_infer.engine import devices
from quantmesh_infer.engine.followers import start_engine
from quantmesh_infer.engine.interface import Engine
from quantmesh_loader.job import LoadJob
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalModel:
    engine: Engine
    text: ModelText
    held: contextlib.ExitStack  # closing it ends the other ranks, and lets the store evict the weights


def _choose_device(options: ModelOptions) -> tuple[ModelOptions, list[str]]:
    """The options with a device that works, and notices. The weights are packed for it, so this comes first."""
    settled, notices = devices.settle(options, 0 if options.device == "cpu" else devices.count_gpus())
    if settled.device == "cuda" and (problem := devices.gpu_problem(settled)):
        settled, notice = devices.fall_back(options, problem)
        notices.append(notice)
    return settled, notices


def load(options: ModelOptions, store: str | None) -> LocalModel:
    options, notices = _choose_device(options)
    with contextlib.ExitStack() as held:
        with LoadJob(options, store) as job, LoadProgress() as show:
            for event in job.events():
                if event.HasField("progress"):
                    show(event.progress.stage, event.progress.done_bytes, event.progress.total_bytes)
            entry = held.enter_context(Entry(Path(event.loaded.path)))
        engine = start_engine(entry, options, held)
        for notice in (*notices, *event.loaded.notices, *engine.notices):
            logger.warning(notice)
        text = ModelText(PromptEncoder(event.loaded.text), engine.vocab_size, engine.max_model_len)
        return LocalModel(engine, text, held.pop_all())
