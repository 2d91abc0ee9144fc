"""Loads a model into this process, on the same loader, engine and text code as the mesh."""

import logging
from dataclasses import dataclass
from pathlib import Path

from quantmesh.progress import LoadProgress
from quantmesh_gateway.codec import Codec
from quantmesh_gateway.generation import ModelText
from quantmesh_infer.engine import Engine
from quantmesh_loader.job import LoadJob
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalModel:
    entry: Entry  # closing it lets the store evict the weights
    engine: Engine
    text: ModelText


def load(options: ModelOptions, store: str | None) -> LocalModel:
    with LoadJob(options, store) as job, LoadProgress() as show:
        for event in job.events():
            if event.HasField("progress"):
                show(event.progress)
        entry = Entry(Path(event.loaded.path))
    try:
        engine = Engine(entry, options)
    except BaseException:
        entry.close()
        raise
    for notice in filter(None, (*event.loaded.notices, engine.notice)):
        logger.warning(notice)
    return LocalModel(entry, engine, ModelText(Codec(event.loaded.text), engine.vocab_size, engine.max_model_len))
