"""The program of a rank other than 0, where ranks are child processes. `factory.start_engine` runs it."""

import contextlib

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.ranks import processes
from quantmesh_protos.errors import QuantmeshError

if __name__ == "__main__":
    # These errors mean that some rank has stopped, which rank 0 reports.
    with contextlib.suppress(RuntimeError, QuantmeshError):
        entry, options, store_options, comm = processes.join_parent()
        ModelRunner(entry, options, comm, store_options=store_options).follow()
