"""Turns checkpoints into kernel-ready entries of the shard store.

The loader is a compiler. It converts a checkpoint once for each machine, and workers map the result and know nothing of
file formats. So every format gets the same kernels, and a dead worker is back without reading the checkpoint.

Callers start with `job.py`, or with `service.py` over gRPC. `pipeline.py` lists the steps of a load.
"""
