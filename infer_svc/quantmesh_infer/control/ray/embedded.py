"""A private Ray on this machine, which listens on loopback and contacts nobody.

By default Ray listens on every interface, asks cloud metadata services where it runs, and posts a usage report even
after an opt-out. This one has a random token and none of that traffic. Much of that needs `internals.py`.
"""

import asyncio
import contextlib
import importlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from quantmesh_infer.control.ray import internals, sweeper
from quantmesh_infer.control.ray.records import NAMESPACE
from quantmesh_infer.engine.backends import devices
from quantmesh_infer.worker import process
from quantmesh_protos.errors import UnavailableError
from quantmesh_protos.runtime import memory

# This is the least that Ray allows. Nothing large goes through its object store.
_OBJECT_STORE_BYTES = 80 << 20

# Ray starts a process ahead of need for each CPU that it is told of. The controller, a loader and a
# worker take these.
_PRESTARTED_PROCESSES = 3
_PRELOADED_MODULES = ["quantmesh_protos.options", "quantmesh_protos.runtime.channels"]

# Ray puts sockets deep below its folder, and a socket's whole path may have at most 107 bytes.
_MAX_TEMP_PATH_LENGTH = 18

_FROZEN_SECONDS = 30
_START_ATTEMPTS = 3


@contextlib.asynccontextmanager
async def embedded_ray() -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Starts a private Ray, and yields a function that runs until that Ray stops, and then fails.

    Nothing may have imported Ray before, because Ray reads its settings then.
    """
    _import_configured_ray()
    is_temp_path_short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH
    folder = tempfile.mkdtemp(prefix="qm-", dir=None if is_temp_path_short else "/tmp")
    sweeper_command = [sys.executable, "-P", "-m", sweeper.__name__, folder]
    with (
        subprocess.Popen(sweeper_command, stdin=subprocess.PIPE, start_new_session=True),
        # Ray's processes are killed when the thread that started them ends, so one thread stays for the whole time.
        ThreadPoolExecutor(1) as thread,
    ):
        try:
            await asyncio.wrap_future(thread.submit(_start_with_retries, Path(folder)))
            vital_processes = _find_vital_processes()
            yield lambda: _watch(vital_processes)
        finally:
            await asyncio.wrap_future(thread.submit(_stop))


def _import_configured_ray() -> None:
    """Imports Ray before the first `await`, so that its processes start while the caller does its own imports."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were made")
    os.environ.update(
        internals.embedded_settings(_PRESTARTED_PROCESSES, _PRELOADED_MODULES),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        # Without this, a process's title overwrites the environment by which the sweeper recognizes it.
        SPT_NOENV="1",
    )
    importlib.import_module("ray")
    os.environ[internals.NICENESS_VARIABLE] = "0"


def _start_with_retries(folder: Path) -> None:
    """Starts Ray. Some of its timeouts cannot be set and run out on a busy machine, so a failure is not final."""
    for attempt in range(1, _START_ATTEMPTS + 1):
        try:
            # Later attempts start Ray's agents too, in case it was their absence that failed.
            return _start(folder, with_agents=attempt > 1)
        except Exception as error:  # Ray raises nothing narrower.
            if attempt == _START_ATTEMPTS:
                first_line = str(error).strip().partition("\n")[0]
                first_sentence = first_line.partition(". ")[0]
                raise UnavailableError(
                    f"Ray did not start in {_START_ATTEMPTS} attempts ({first_sentence:.200}); "
                    f"the load average is {os.getloadavg()[0]:.0f}, so try again when the machine is less busy"
                ) from None
            _stop()
            sweeper.kill_marked(str(folder))


def _start(folder: Path, with_agents: bool) -> None:
    import ray

    # Ray's processes get `folder` as their home. The Hub's cache and the user's packages must stay where they are.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    internals.disable_cloud_probe(folder)
    variables: dict[str, str | None] = {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        process.HOME_VARIABLE: os.path.expanduser("~"),
        sweeper.MARK_VARIABLE: str(folder),
        **dict.fromkeys(internals.JOB_VARIABLES),
    }
    with _environment(variables), internals.lean_start(with_agents):
        ray.init(
            address="local",
            num_cpus=_PRESTARTED_PROCESSES,
            namespace=NAMESPACE,
            num_gpus=devices.count_gpus(),
            # Without a count, Ray may look for TPUs over the network.
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            # Ray opens its own folder to everyone, so it goes inside one that is closed.
            _temp_dir=str(folder / "r"),
        )


def _stop() -> None:
    import ray

    ray.shutdown(wait_for_processes=True)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables for the length of the block. A value of None unsets one."""
    previous = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _find_vital_processes() -> dict[str, psutil.Process]:
    children = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            children[child.name()] = child
    return {name: children[name] for name in internals.VITAL_PROCESSES}


async def _watch(vital_processes: Mapping[str, psutil.Process]) -> None:
    """Fails when one of the processes has died, or has been stopped for too long."""
    stopped_seconds = 0
    while True:
        oom_kills = memory.oom_kills()
        await asyncio.sleep(1)
        states = {name: _state(child) for name, child in vital_processes.items()}
        stopped_seconds = stopped_seconds + 1 if psutil.STATUS_STOPPED in states.values() else 0
        for name, state in states.items():
            if state == psutil.STATUS_ZOMBIE:
                cause = process.CrashReport(out_of_memory=memory.oom_kills() > oom_kills).cause
            elif state == psutil.STATUS_STOPPED and stopped_seconds > _FROZEN_SECONDS:
                cause = "is frozen"
            else:
                continue
            raise UnavailableError(f"Ray's {name} {cause}, and the mesh cannot run without it; start it again")


def _state(child: psutil.Process) -> str:
    try:
        return child.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
