"""A private Ray on this machine, which listens on loopback and contacts nobody."""

import asyncio
import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from quantmesh_infer import devices, ray_sweeper

_SMALLEST_OBJECT_STORE = 80 << 20  # nothing of size goes through it
_READY_PROCESSES = 3  # Ray starts one for each CPU that it is told of: for the controller, a loader and a worker
# The autoscaler, the dashboard and the log forwarder take seconds to start, and `ray.init` has no switch for them.
_UNUSED_PROCESSES = ("start_monitor", "start_api_server", "start_log_monitor")
_MAX_TEMP_PATH = 20  # Ray puts sockets deep below its folder, and a socket's whole path has at most 107 bytes


@contextlib.asynccontextmanager
async def embedded_ray() -> AsyncIterator[None]:
    """Nothing may have imported Ray before, since it reads some of these settings on import."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were made")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes 127.0.0.1 the node's address, on Linux too
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",  # the opt-out is itself reported, unless the address is unusable
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it prints a stack trace on SIGTERM
        SPT_NOENV="1",  # or a process's title overwrites the environment that the sweeper knows it by
        RAY_worker_maximum_startup_concurrency=str(_READY_PROCESSES),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    folder = tempfile.mkdtemp(prefix="qm-", dir=None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH else "/tmp")
    sweeper = [sys.executable, "-P", "-m", ray_sweeper.__name__, folder]
    # Ray's processes are killed when the thread that started them ends, so one thread stays for the whole time.
    with subprocess.Popen(sweeper, stdin=subprocess.PIPE, start_new_session=True), ThreadPoolExecutor(1) as thread:
        try:
            await asyncio.wrap_future(thread.submit(_start, Path(folder)))
            yield
        finally:
            await asyncio.wrap_future(thread.submit(_stop))


def _start(folder: Path) -> None:
    import ray
    from ray._private.node import Node

    from quantmesh_infer.cluster import NAMESPACE

    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))  # stays put when the home folder moves
    # Ray asks cloud metadata services where it runs, unless this file is in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), ray_sweeper.MARK: str(folder)}
    skipped: dict[str, Any] = {name: lambda *_, **__: None for name in _UNUSED_PROCESSES if hasattr(Node, name)}
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(Node, **skipped):
        ray.init(
            address="local",
            num_cpus=_READY_PROCESSES,
            namespace=NAMESPACE,
            num_gpus=devices.count_gpus(),
            resources={"TPU": 0},  # or Ray may look for them over the network
            object_store_memory=_SMALLEST_OBJECT_STORE,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )


def _stop() -> None:
    import ray

    ray.shutdown(wait_for_processes=True)
