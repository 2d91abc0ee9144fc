"""Drives the scheduler without a model."""

from types import SimpleNamespace

from quantmesh_infer.engine.cache.manager import CacheManager
from quantmesh_infer.engine.scheduler import Scheduler


def make_scheduler(pages, max_running, token_budget, retained=0, windows=(0,), slots=0):
    return Scheduler(CacheManager(pages, windows, retained, slots), max_running, token_budget)


def step(scheduler):
    """Schedules and commits a step, in which every sampled token is its request's id. Gives its chunks and batch."""
    chunks = scheduler.schedule()
    batch = scheduler.batch(chunks)
    for request, _, stop, *_ in chunks:
        if stop == len(request.tokens):
            request.tokens.append(request.id)
            request.quarantined = False
        scheduler.commit(request, stop)
        if len(request.tokens) == request.max_length:
            scheduler.remove(request)
    return SimpleNamespace(
        chunks=chunks, arrays=batch, tokens=batch["tokens"].tolist(), selected=batch["selected"].tolist()
    )
