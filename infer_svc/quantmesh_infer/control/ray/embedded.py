"""A private Ray on this machine, which listens on loopback and contacts nobody."""

import asyncio
import contextlib
import importlib
import logging
import os
import re
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from quantmesh_infer.control.ray import sweeper
from quantmesh_infer.engine.backends import devices
from quantmesh_infer.worker import process
from quantmesh_protos.errors import UnavailableError
from quantmesh_protos.runtime import memory

_SMALLEST_OBJECT_STORE = 80 << 20  # nothing of size goes through it
_READY_PROCESSES = 3  # Ray starts one for each CPU that it is told of: for the controller, a loader and a worker
# The autoscaler, the dashboard and the log forwarder take seconds to start, and `ray.init` has no switch for them.
_UNUSED_PROCESSES = ("start_monitor", "start_api_server", "start_log_monitor")
_AGENT_PORTS = [
    f"{of}_PORT_NAME" for of in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT")
]
_RUNTIME_ENVIRONMENTS = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")  # they are meant for another Ray
_VITAL_PROCESSES = ("gcs_server", "raylet")
_FROZEN_SECONDS = 30
_ATTEMPTS = 3
_PATIENCE_SECONDS = 120  # of Ray's parts for each other, where it can be set; a busy machine needs more than their 30
_MAX_TEMP_PATH = 18  # Ray puts sockets deep below its folder, and a socket's whole path has at most 107 bytes


@contextlib.asynccontextmanager
async def embedded_ray() -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Starts a private Ray.

    Gives a watch on it, which fails if it stops. Nothing may have imported Ray, which reads its settings then.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were made")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes 127.0.0.1 the node's address, on Linux too
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",  # the opt-out is itself reported, unless the address is unusable
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # under `uv run`, Ray would copy the working folder for its workers
        RAY_preload_python_modules="quantmesh_protos.options,quantmesh_protos.runtime.channels",
        RAY_enable_metrics_collection="0",
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it prints a stack trace on SIGTERM
        SPT_NOENV="1",  # or a process's title overwrites the environment that the sweeper knows it by
        RAY_worker_maximum_startup_concurrency=str(_READY_PROCESSES),
        # The raylet races its own object store's socket, and would sleep for a second when it loses.
        RAY_raylet_client_connect_timeout_milliseconds="10",
        RAY_raylet_client_num_connect_attempts="1000",
        RAY_gcs_server_port_wait_time_s=str(_PATIENCE_SECONDS),
        RAY_worker_register_timeout_seconds=str(_PATIENCE_SECONDS),
        RAY_agent_register_timeout_ms=str(1000 * _PATIENCE_SECONDS),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    importlib.import_module("ray")  # at once, so that its processes start while the caller does its own imports
    os.environ[process.NICENESS_VARIABLE] = "0"
    folder = tempfile.mkdtemp(prefix="qm-", dir=None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH else "/tmp")
    command = [sys.executable, "-P", "-m", sweeper.__name__, folder]
    # Ray's processes are killed when the thread that started them ends, so one thread stays for the whole time.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True), ThreadPoolExecutor(1) as thread:
        try:
            await asyncio.wrap_future(thread.submit(_start_patiently, Path(folder)))
            vital = _vital_processes()
            yield lambda: _watch(vital)
        finally:
            await asyncio.wrap_future(thread.submit(_stop))


def _vital_processes() -> dict[str, psutil.Process]:
    found = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found[child.name()] = child
    return {name: found[name] for name in _VITAL_PROCESSES}


async def _watch(vital: dict[str, psutil.Process]) -> None:
    oom_kills, stopped = memory.oom_kills(), 0
    while True:
        await asyncio.sleep(1)
        states = {name: _state(each) for name, each in vital.items()}
        stopped = stopped + 1 if psutil.STATUS_STOPPED in states.values() else 0
        for name, state in states.items():
            if state == psutil.STATUS_ZOMBIE or (state == psutil.STATUS_STOPPED and stopped > _FROZEN_SECONDS):
                died = process.Remains(out_of_memory=memory.oom_kills() > oom_kills).cause
                cause = died if state == psutil.STATUS_ZOMBIE else "is frozen"
                raise UnavailableError(f"Ray's {name} {cause}, and the mesh cannot run without it; start it again")
        oom_kills = memory.oom_kills()


def _state(child: psutil.Process) -> str:
    try:
        return child.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def _start_patiently(folder: Path) -> None:
    """Starts Ray, and tries again if it fails. Some of Ray's waits cannot be set, and run out on a busy machine."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return _start(folder, with_agents=attempt > 1)  # in case another release of Ray needs them
        except Exception as error:  # Ray raises nothing narrower
            if attempt == _ATTEMPTS:
                reason = str(error).strip().partition("\n")[0].partition(". ")[0]
                raise UnavailableError(
                    f"Ray did not start in {_ATTEMPTS} attempts ({reason:.200}); "
                    f"the load average is {os.getloadavg()[0]:.0f}, so try again when the machine is less busy"
                ) from None
            _stop()
            sweeper.kill_marked(str(folder))


def _start(folder: Path, with_agents: bool) -> None:
    import ray
    from ray._private.node import Node

    from quantmesh_infer.control.ray.cluster import NAMESPACE

    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))  # stays put when the home folder moves
    # Ray asks cloud metadata services where it runs, unless this file is in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), sweeper.MARK: str(folder)}
    variables[process.HOME_VARIABLE] = os.path.expanduser("~")
    skipped: dict[str, Any] = {name: lambda *_, **__: None for name in _UNUSED_PROCESSES if hasattr(Node, name)}
    # Ray would print pages of its own state for each process that dies, where the mesh says one line.
    unheard = mock.patch("ray._private.worker.listen_error_messages", create=True)
    agents = contextlib.nullcontext() if with_agents else _without_agents()
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(Node, **skipped), unheard, agents:
        for name in _RUNTIME_ENVIRONMENTS:
            os.environ.pop(name, None)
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
            _temp_dir=str(folder / "r"),  # Ray opens its own folder to everyone, so it lies in one that is closed
        )


@contextlib.contextmanager
def _without_agents() -> Iterator[None]:
    """Gives the raylet idle stand-ins for its agents, which are slow to start and serve nothing that is used."""
    from ray._private import services

    start_process, core = services.start_ray_process, importlib.import_module("ray._raylet")

    def start_with_stand_ins(command: list[str], *more: Any, **options: Any) -> Any:
        flags = {name: value for name, _, value in (each.partition("=") for each in command)}
        if "--dashboard_agent_command" in flags:
            for name in _AGENT_PORTS:  # the raylet waits for these, and -1 says that there is none
                core.persist_port(flags["--session_dir"], flags["--node_id"], getattr(core, name), -1)
            command = [re.sub(r"^(--\w+_agent_command=).*", r'\1sh -c "exec cat"', each) for each in command]
        return start_process(command, *more, **options)

    minimal = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)  # it imports them to see
    with mock.patch.object(services, "start_ray_process", start_with_stand_ins), minimal:
        yield


def _stop() -> None:
    import ray

    ray.shutdown(wait_for_processes=True)
