"""Watches a service's actor. Ray restarts one that dies, but does not notice one that has stopped answering.

The controller watches the loaders and a cluster's gateway. That gateway, or `serve`, watches the controller.
"""

import asyncio
import contextlib
import logging
from typing import Any

import ray

from quantmesh_infer.control.ray import cluster
from quantmesh_infer.control.waiting import within
from quantmesh_infer.worker.process import CrashReport, ProcessInfo

logger = logging.getLogger(__name__)

# A running process counts as frozen after this long without an answer.
FROZEN_SECONDS = 10

# A new process has this long for its first answer.
START_SECONDS = 60

# A restarted process has this long for its first answer. The time doubles whenever it was too little.
_RESTART_SECONDS = 20
_MAX_DOUBLINGS = 4

_CRASH_REPORT_SECONDS = 3
_POLL_SECONDS = 1


async def watch_service(name: str, is_new: bool = False) -> None:
    """Has a frozen process replaced, and logs each loss with its cause. Returns when there is no actor of that name."""
    actor = await asyncio.to_thread(cluster.find_actor, name)
    role = name.partition("/")[0]
    timeout = START_SECONDS if is_new else FROZEN_SECONDS
    last_seen: ProcessInfo | None = None
    kills_since_answer = 0
    while actor:
        try:
            process = await _ping_through_restart(actor, name, timeout)
        except TimeoutError:
            if last_seen is None:
                logger.warning("The %s does not answer, and is restarted", role)
            await asyncio.to_thread(ray.kill, actor, no_restart=False)
            timeout = _RESTART_SECONDS * 2 ** min(kills_since_answer, _MAX_DOUBLINGS)
            kills_since_answer += 1
            continue
        if process is None:
            return
        if last_seen and last_seen.pid != process.pid:
            await _log_restart(actor, role, last_seen, was_frozen=kills_since_answer > 0)
        last_seen = process
        timeout = FROZEN_SECONDS
        kills_since_answer = 0
        await asyncio.sleep(_POLL_SECONDS)


async def _log_restart(actor: Any, role: str, lost: ProcessInfo, was_frozen: bool) -> None:
    crash = CrashReport()
    with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
        crash = await within(_CRASH_REPORT_SECONDS, actor.read_crash_report.remote(lost))
    cause = "stopped answering" if was_frozen else crash.cause
    logger.warning("The %s (pid %d) %s, and was restarted%s", role, lost.pid, cause, crash.quote_stderr())


async def _ping_through_restart(actor: Any, name: str, timeout: int) -> ProcessInfo | None:
    """Returns the process that answers, or None if the actor is gone for good. A frozen one raises `TimeoutError`."""
    try:
        return await within(timeout, _ping(actor))
    except ray.exceptions.RayError:
        # A call fails in the same way during a restart, and if the process froze before the first connection.
        return await within(max(timeout, _RESTART_SECONDS), _ping_until_answered(actor, name))


async def _ping_until_answered(actor: Any, name: str) -> ProcessInfo | None:
    while await asyncio.to_thread(cluster.find_actor, name):
        with contextlib.suppress(ray.exceptions.RayError):
            return await _ping(actor)
        await asyncio.sleep(_POLL_SECONDS)
    return None


async def _ping(actor: Any) -> ProcessInfo:
    process: ProcessInfo = await actor.ping.options(max_task_retries=0).remote()
    return process
