"""Engines that keep their prefixes in a folder, and what tests ask of them."""

import contextlib
from typing import NamedTuple

import numpy as np

from quantmesh import SamplingParams
from quantmesh_infer.engine.factory import start_engine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.sampling import to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit
from tests.support import loading, tiny


class Reply(NamedTuple):
    cached_tokens: int
    # Each item is a token with its log-probability.
    tokens: list[tuple[int, float]]

    @property
    def token_ids(self):
        return [token for token, _ in self.tokens]


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(len(tiny.SPECIALS), tiny.VOCABULARY, length).tolist()


@contextlib.contextmanager
def engine(model, folder, max_bytes=None, draft=None, **options):
    """Opens a new engine, and waits for its writes at the end. With no folder it keeps nothing."""
    store_options = StoreOptions(prefix_cache_dir=folder, prefix_cache_max_bytes=max_bytes) if folder else None
    options = {"threads": 1} | options
    with contextlib.ExitStack() as held:
        entry = held.enter_context(loading.entry(model, **options))
        draft_entry = held.enter_context(loading.entry(draft)) if draft else None
        opened = start_engine(entry, ModelOptions(model=model, **options), held, draft_entry, store_options)
        yield opened
        opened.finish_saving()


def add(engine, name, tokens, max_tokens=20, **fields):
    params = SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    group = RequestGroup(Group(prompts=[{"ids": tokens}], sampling=to_message(params), **fields), engine.vocab_size)
    engine.add(name, group, Submit(seed=1))


def replies(engine, prompts, **options):
    """Runs prompts together, and checks that the engine then holds no page or state slot."""
    outputs = [[] for _ in prompts]
    for index, tokens in enumerate(prompts):
        add(engine, index, tokens, **options)
    while engine.busy:
        for index, output in engine.step():
            assert not output.HasField("failure"), output.failure
            outputs[index].append(output)
    assert engine.cache.pool.used == 0
    assert not engine.cache.states or engine.cache.states.pool.used == 0
    return [
        Reply(steps[0].cached_tokens, [(step.token_id, step.logprobs.chosen.logprob) for step in steps])
        for steps in outputs
    ]


def reply(engine, tokens, **options):
    return replies(engine, [tokens], **options)[0]


def ask(model, folder, tokens, request=None, **options):
    """Asks a new engine once."""
    with engine(model, folder, **options) as opened:
        return reply(opened, tokens, **request or {})


def block_files(folder):
    return sorted(folder.glob("quantmesh-prefixes/*-rank*"))


def stored_bytes(folder):
    return sum(file.stat().st_size for file in block_files(folder))
