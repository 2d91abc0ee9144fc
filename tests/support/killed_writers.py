"""A program that forks workers, two at a time, each of which is killed in the middle of writing a block.

Its arguments are an entry, the prefix cache's folder and the number of workers. It prints their exit statuses. It
imports little, so that it can fork safely and quickly.
"""

import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.sampling import SamplingParams, to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit


def die_in_a_write(chance):
    """Has one of the next writes stop after any number of its bytes, or just after its last."""
    write = os.writev
    calls = itertools.count()
    fatal_call = chance.randrange(20)

    def fatal_write(descriptor, buffers):
        if next(calls) < fatal_call:
            return write(descriptor, buffers)
        data = b"".join(buffers)
        os.write(descriptor, data[: chance.randrange(len(data) * 5 // 4)])
        os.kill(os.getpid(), signal.SIGKILL)

    os.writev = fatal_write


def work(entry_path, folder, seed):
    die_in_a_write(random.Random(seed))
    options = ModelOptions(model="m", threads=1)
    engine = open_engine(Entry(Path(entry_path)), options, store_options=StoreOptions(prefix_cache_dir=folder))
    # The next worker has the second of these prompts too, so that two write the same blocks.
    for prompt_seed in itertools.count(seed):
        tokens = np.random.default_rng(prompt_seed).integers(4, engine.vocab_size, 300).tolist()
        group = Group(prompts=[{"ids": tokens}], sampling=to_message(SamplingParams(max_tokens=20)))
        engine.add(prompt_seed, RequestGroup(group, engine.vocab_size), Submit(seed=1))
        while engine.busy:
            engine.step()


def main(entry_path, folder, count):
    statuses = []
    for first in range(0, int(count), 2):
        for seed in (first, first + 1):
            if not os.fork():
                try:
                    work(entry_path, folder, seed)
                finally:
                    os._exit(1)
        statuses += [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)]
    print(json.dumps(statuses))


if __name__ == "__main__":
    main(*sys.argv[1:])
