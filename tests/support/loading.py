"""Loads a model in the test's own process, which is quicker than `LLM`'s child process."""

import fcntl
import os
import re
from pathlib import Path

from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.packing import unpack
from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_protos.entry import MANIFEST_FILE
from quantmesh_protos.options import ModelOptions
from tests.support import tiny


def ensure(model, store=None, **options):
    """The entry, and whether it was reused."""
    folder = str(store or os.environ["QUANTMESH_STORE"])
    return pipeline.ensure_entry(ModelOptions(model=model, **options), Store(folder), lambda *_: None)


def entry(model, store=None, **options):
    return ensure(model, store, **options)[0]


def served_text(model, **options):
    """The `TextSpec` that a gateway gets."""
    store = Store(os.environ["QUANTMESH_STORE"])
    held, loaded = pipeline.load(ModelOptions(model=model, **options), store, lambda *_: None)
    with held:
        return loaded.text


def is_held(entry_path):
    """Says whether any process has the entry open, which keeps it from being evicted."""
    with Path(entry_path, MANIFEST_FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def engine(model, **options):
    with entry(model, **options) as held:
        return open_engine(held, ModelOptions(model=model, **options))


def stored(model, name, **options):
    """A matrix, as it lies in the store."""
    with entry(model, **options) as held:
        return unpack(map_shard(held).matrices[name])


def role_of(name):
    """A Llama matrix's name in the store."""
    roles = {"q": "query", "k": "key", "v": "value", "o": "output"}
    if layer := re.fullmatch(r"model\.(layers\.\d+)\.\w+\.(\w+)_proj\.weight", name):
        return f"{layer[1]}.{roles.get(layer[2], layer[2])}"
    return {"model.embed_tokens.weight": "embedding", "lm_head.weight": "head"}[name]


def notices(model, **options):
    with entry(model, **options) as held:
        return "\n".join(held.manifest.notices)


def logits(model, tokens=tiny.TOKENS, **options):
    return engine(model, **options).logits(tokens)
