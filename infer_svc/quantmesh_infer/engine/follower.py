"""The program of a rank other than 0, where ranks are child processes. `factory.start_engine` runs it."""

import contextlib

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.ranks import processes
from quantmesh_protos.errors import QuantmeshError

if __name__ == "__main__":
    # These errors mean that some rank has stopped, which rank 0 reports.
    with contextlib.suppress(RuntimeError, QuantmeshError), contextlib.ExitStack() as held:
        entry, options, store_options, ranks = processes.join_parent(held)
        runner = ModelRunner(entry, options, ranks, store_options=store_options)
        runner.share_cores(options.workers)
        runner.follow()
