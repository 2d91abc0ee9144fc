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
from quantmesh_protos.v1.loader_pb2 import Loaded

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalModel:
    engine: Engine
    text: ModelText
    held: contextlib.ExitStack  # closing it ends the other ranks, and lets the store evict the weights


def _choose_device(options: ModelOptions) -> tuple[ModelOptions, list[str]]:
    """Settles on a device that works, and gives notices. The weights are packed for it, so this comes first."""
    settled, notices = devices.settle(options, 0 if options.device == "cpu" else devices.count_gpus())
    if settled.device == "cuda" and (problem := devices.gpu_problem(settled)):
        settled, notice = devices.fall_back(options, problem)
        notices.append(notice)
    return settled, notices


def _open_entries(
    options: ModelOptions, store: str | None, max_bytes: int | None, held: contextlib.ExitStack
) -> tuple[Entry, Entry | None, Loaded]:
    """Runs the loader, and shows its progress. Gives the model's entry, and any draft model's."""
    with LoadJob(options, store, max_bytes) as job, LoadProgress() as show:
        for event in job.events():
            if event.HasField("progress"):
                show(event.progress.stage, event.progress.done_bytes, event.progress.total_bytes)
        loaded = event.loaded
        draft = held.enter_context(Entry(Path(loaded.draft_path))) if loaded.draft_path else None
        return held.enter_context(Entry(Path(loaded.path))), draft, loaded


def pull(options: ModelOptions, store: str | None, max_bytes: int | None) -> tuple[int, bool]:
    """Fills the store for the device that the model would run on. Gives the entry's size, and whether it was there."""
    options, notices = _choose_device(options)
    with contextlib.ExitStack() as held:
        entry, _, loaded = _open_entries(options, store, max_bytes, held)
        for notice in (*notices, *loaded.notices):
            logger.warning(notice)
        return sum(shard.size for shard in entry.manifest.shards), loaded.reused


def load(options: ModelOptions, store: str | None) -> LocalModel:
    options, notices = _choose_device(options)
    with contextlib.ExitStack() as held:
        entry, draft, loaded = _open_entries(options, store, None, held)
        engine = start_engine(entry, options, held, draft)
        for notice in (*notices, *loaded.notices, *engine.notices):
            logger.warning(notice)
        text = ModelText(PromptEncoder(loaded.text), engine.vocab_size, engine.max_model_len)
        return LocalModel(engine, text, held.pop_all())
