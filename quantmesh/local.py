"""Loads a model into this process, on the same loader, engine and text code as the mesh.

It uses neither gRPC nor Ray. Further ranks are child processes, so that they cannot disturb a Ray that the caller is
using. The heavy imports wait until the loader's process has started, so that the two overlap.
"""

import contextlib
import functools
import importlib
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantmesh.progress import LoadProgress
from quantmesh_gateway.text.sandbox import Sandbox
from quantmesh_infer.engine.backends import devices
from quantmesh_loader.job import LoadJob
from quantmesh_protos.adapter_text import with_adapter_text
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadRequest

if TYPE_CHECKING:
    from quantmesh_gateway.text.model_text import ModelText
    from quantmesh_infer.engine.interface import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalModel:
    engine: "Engine"
    text: "ModelText"
    # Closing this saves the prefix cache, ends the other ranks, and lets the store evict the weights.
    held: contextlib.ExitStack
    # Given an adapter's path, this returns each rank's entry and the text for the adapter's requests. The entries stay
    # in the store until `held` is closed.
    load_adapter: Callable[[str], tuple[list[str], "ModelText"]]


@dataclass(frozen=True)
class _Opened:
    # These options name the device that the entry was made for.
    options: ModelOptions
    loaded: Loaded
    entry: Entry
    draft: Entry | None


def _open(asked: ModelOptions, store: StoreOptions, held: contextlib.ExitStack, will_run: bool = False) -> _Opened:
    """Runs the loader, and shows its progress. If the model `will_run`, its kernels are compiled meanwhile."""
    options, notices = devices.choose_local_device(asked)
    with (
        LoadJob(options, store.store, store.store_max_bytes) as job,
        LoadProgress() as show,
        ThreadPoolExecutor(1) as compiler,
    ):
        if will_run:
            importlib.import_module("quantmesh_infer.engine.factory")
        for event in job.events():
            progress = event.progress
            if progress.stage:
                show(progress.stage, progress.done_bytes, progress.total_bytes)
            elif will_run and progress.HasField("planned"):
                compiler.submit(devices.compile_ahead, progress.planned, options, 0)
        loaded = event.loaded
        draft = held.enter_context(Entry(Path(loaded.draft_path))) if loaded.draft_path else None
        entry = held.enter_context(Entry(Path(loaded.path)))
    for notice in (*notices, *loaded.notices):
        logger.warning(notice)
    return _Opened(options, loaded, entry, draft)


def pull(options: ModelOptions, store: StoreOptions) -> tuple[int, bool]:
    """Fills the store for the device that the model would run on. Gives the entry's size, and whether it was there."""
    with contextlib.ExitStack() as held:
        loaded = _open(options, store, held).loaded
        return loaded.weights.bytes, loaded.reused


def load(options: ModelOptions, store: StoreOptions, will_chat: bool = False) -> LocalModel:
    """Loads a model and starts its engine. With `will_chat`, the template's sandbox starts meanwhile."""
    with contextlib.ExitStack() as held:
        opened = _open(options, store, held, will_run=True)
        sandbox = Sandbox()
        if will_chat:
            sandbox.warm_up()
        from quantmesh_gateway.text.model_text import ModelText
        from quantmesh_gateway.text.prompts.encoder import PromptEncoder
        from quantmesh_infer.engine.factory import start_engine

        engine = start_engine(opened.entry, opened.options, held, opened.draft, store)
        if opened.options.device == "cuda":  # On a CPU, the last reference to the engine frees its memory.
            held.callback(engine.close)
        if finish_saving := engine.capabilities.finish_saving:
            held.callback(finish_saving)
        for notice in engine.notices:
            logger.warning(notice)
        text = ModelText(PromptEncoder(opened.loaded.text, sandbox), engine.vocab_size, engine.max_model_len)
        kept = held.pop_all()
        load_adapter = functools.partial(_load_adapter, opened.options, store.store, opened.loaded, text, kept)
        return LocalModel(engine, text, kept, load_adapter)


def _load_adapter(
    options: ModelOptions, store: str | None, base: Loaded, text: "ModelText", held: contextlib.ExitStack, path: str
) -> tuple[list[str], "ModelText"]:
    from quantmesh_gateway.text.prompts.encoder import PromptEncoder

    # The adapter must be made for the very entry that the base model was loaded from.
    settled = {"revision": base.revision or None, "quant_kwargs": json.loads(base.quant_kwargs)}
    request = LoadRequest(version=base.version, adapters=[AdapterSource(path=path)])
    with LoadJob(options.model_copy(update=settled), store, request=request) as job:
        *_, last = job.events()
        [adapter] = last.loaded.adapters
        held.enter_context(Entry(Path(adapter.path)))
    if adapter.HasField("text"):
        text = replace(text, encoder=PromptEncoder(with_adapter_text(base.text, adapter.text), text.encoder.sandbox))
    return [adapter.path] * options.workers, text
