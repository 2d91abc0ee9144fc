"""Everything that the mesh needs of Ray and that Ray does not document.

No other module may use Ray's private names. Because of this one, pyproject.toml has an upper bound on Ray's version.
Before you raise it, run tests/infer/control/test_ray_internals.py and tests/release/test_manners.py on the new release.

Importing this module does not import Ray, which reads its settings when it is imported.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

# Only the head node has this resource.
HEAD_NODE_RESOURCE = "node:__internal_head__"

# Ray's workers have a niceness of 15 by default, which lets any other program starve a server.
NICENESS_VARIABLE = "RAY_worker_niceness"

# Without this, Ray prints a stack trace on SIGTERM.
NO_SIGNAL_HANDLER_VARIABLE = "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"

# A Ray job has these variables. They describe a runtime environment that is meant for the job's own cluster.
JOB_VARIABLES = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")

# A Ray cannot run without either of these processes.
VITAL_PROCESSES = ("gcs_server", "raylet")

# Ray's parts wait 30 seconds for each other by default, which is too little on a busy machine.
_STARTUP_TIMEOUT_SECONDS = 120
_REMEMBERED_DEATHS = 200

# The autoscaler, the dashboard and the log forwarder take seconds to start, and `ray.init` has no switch for them.
_UNUSED_STARTERS = ("start_monitor", "start_api_server", "start_log_monitor")

# The raylet waits until its agents have published these ports.
_AGENT_PORTS = (
    "METRICS_AGENT_PORT_NAME",
    "METRICS_EXPORT_PORT_NAME",
    "DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "RUNTIME_ENV_AGENT_PORT_NAME",
)
_NO_PORT = -1


def kv_put(namespace: str, key: str, value: bytes, overwrite: bool = True) -> None:
    """Writes to the key-value store of Ray's head. No documented store outlives the death of every actor."""
    _kv()._internal_kv_put(key, value, overwrite=overwrite, namespace=namespace)


def kv_get(namespace: str, key: str) -> bytes | None:
    value: bytes | None = _kv()._internal_kv_get(key, namespace=namespace)
    return value


def kv_delete(namespace: str, key: str, is_prefix: bool = False) -> None:
    _kv()._internal_kv_del(key, del_by_prefix=is_prefix, namespace=namespace)


def _kv() -> ModuleType:
    return importlib.import_module("ray.experimental.internal_kv")


def embedded_settings(prestarted_workers: int, preloaded_modules: list[str]) -> dict[str, str]:
    """Returns the undocumented variables that keep an embedded Ray on loopback, quick to start and small."""
    return {
        # This makes 127.0.0.1 the node's address, on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray reports an opt-out from usage statistics too, unless the address is unusable.
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Under `uv run`, Ray would copy the working folder for its workers.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_enable_metrics_collection": "0",
        # For a dashboard that does not run here, Ray would keep a record of 100,000 calls and of as many dead actors.
        "RAY_task_events_report_interval_ms": "0",
        "RAY_maximum_gcs_destroyed_actor_cached_count": str(_REMEMBERED_DEATHS),
        "RAY_maximum_gcs_dead_worker_cached_count": str(_REMEMBERED_DEATHS),
        NO_SIGNAL_HANDLER_VARIABLE: "1",
        "RAY_preload_python_modules": ",".join(preloaded_modules),
        "RAY_worker_maximum_startup_concurrency": str(prestarted_workers),
        # The raylet races its own object store's socket, and by default sleeps for a second when it loses.
        "RAY_raylet_client_connect_timeout_milliseconds": "10",
        "RAY_raylet_client_num_connect_attempts": "1000",
        "RAY_gcs_server_port_wait_time_s": str(_STARTUP_TIMEOUT_SECONDS),
        "RAY_worker_register_timeout_seconds": str(_STARTUP_TIMEOUT_SECONDS),
        "RAY_agent_register_timeout_ms": str(1000 * _STARTUP_TIMEOUT_SECONDS),
    }


def disable_cloud_probe(home: Path) -> None:
    """Keeps a Ray with this home folder from asking cloud metadata services where it runs."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")


@contextlib.contextmanager
def lean_start(with_agents: bool) -> Iterator[None]:
    """Makes a `ray.init` inside this block leave out the processes that the mesh does not use.

    The agents serve only the dashboard and runtime environments, and are slow to start.
    """
    from ray._private import node, services, utils, worker

    with contextlib.ExitStack() as stack:
        for starter in _UNUSED_STARTERS:
            stack.enter_context(_replaced(node.Node, starter, _do_nothing))
        # Ray would print pages of its own state for each process that dies. The mesh logs one line instead.
        stack.enter_context(_replaced(worker, "listen_error_messages", _do_nothing))
        if not with_agents:
            start_process = services.start_ray_process

            def start_without_agents(command: list[str], *args: Any, **kwargs: Any) -> Any:
                return start_process(_with_idle_agents(command), *args, **kwargs)

            stack.enter_context(_replaced(services, "start_ray_process", start_without_agents))
            # Ray would import the dashboard's slow dependencies, only to see whether they are installed.
            stack.enter_context(_replaced(utils, "get_dashboard_dependency_error", ImportError))
        yield


def _with_idle_agents(command: list[str]) -> list[str]:
    """Gives the raylet's command idle stand-ins for its agents. Any other command is returned as it is."""
    flags = dict(argument.split("=", 1) for argument in command if "=" in argument)
    if "--dashboard_agent_command" not in flags:
        return command
    core = importlib.import_module("ray._raylet")
    for port_name in _AGENT_PORTS:
        core.persist_port(flags["--session_dir"], flags["--node_id"], getattr(core, port_name), _NO_PORT)
    return [re.sub(r"^(--\w+_agent_command=).*", r'\1sh -c "exec cat"', argument) for argument in command]


@contextlib.contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces an attribute for the length of the block. It fails if Ray no longer has that attribute."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
