"""Loads a model in the test's own process, which is quicker than `LLM`'s child process."""

import os

from quantmesh_infer.engine import Engine
from quantmesh_loader import pipeline
from quantmesh_loader.store import Store
from quantmesh_protos.options import ModelOptions
from tests.support import tiny


def ensure(model, store=None, **options):
    """The entry, and whether it was reused."""
    folder = str(store or os.environ["QUANTMESH_STORE"])
    return pipeline.ensure_entry(ModelOptions(model=model, **options), Store(folder), lambda *_: None)


def entry(model, store=None, **options):
    return ensure(model, store, **options)[0]


def engine(model, **options):
    with entry(model, **options) as held:
        return Engine(held, ModelOptions(model=model, **options))


def logits(model, tokens=tiny.TOKENS, **options):
    return engine(model, **options).logits(tokens)
