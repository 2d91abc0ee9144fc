"""Watches a service's actor. Ray restarts one that dies, but does not notice one that has stopped answering."""

import asyncio
import contextlib
import logging
from typing import Any

import ray

from quantmesh_infer.control.ray import cluster
from quantmesh_infer.worker.process import Place, Remains
from quantmesh_protos.runtime.tasks import within

logger = logging.getLogger(__name__)

FROZEN_SECONDS = 10  # without an answer
START_SECONDS = 60  # for a new process to give its first
_RESTART_SECONDS = 20  # the same after a restart; it doubles each time that this is too little
_EXAMINE_SECONDS = 3
_PAUSE_SECONDS = 1


async def watch_service(name: str, is_new: bool = False) -> None:
    """Has a frozen process replaced, and logs each loss with its cause. Returns when there is no actor of that name."""
    actor, role = await asyncio.to_thread(cluster.find_actor, name), name.partition("/")[0]
    last_seen: Place | None = None
    patience, kills = START_SECONDS if is_new else FROZEN_SECONDS, 0
    while actor:
        try:
            try:
                place = await within(patience, _ask_place(actor))
            except ray.exceptions.RayError:
                place = await within(max(patience, _RESTART_SECONDS), _until_reached(actor, name))
        except TimeoutError:
            if last_seen is None:
                logger.warning("The %s does not answer, and is restarted", role)
            await asyncio.to_thread(ray.kill, actor, no_restart=False)
            patience, kills = _RESTART_SECONDS * 2 ** min(kills, 4), kills + 1
            continue
        if place is None:
            return
        if last_seen and last_seen.pid != place.pid:
            remains = Remains()
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                remains = await within(_EXAMINE_SECONDS, actor.examine.remote(last_seen))
            cause = "stopped answering" if kills else remains.cause
            logger.warning("The %s (pid %d) %s, and was restarted%s", role, last_seen.pid, cause, remains.quoted())
        last_seen, patience, kills = place, FROZEN_SECONDS, 0
        await asyncio.sleep(_PAUSE_SECONDS)


async def _ask_place(actor: Any) -> Place | None:
    place: Place = await actor.where.options(max_task_retries=0).remote()
    return place


async def _until_reached(actor: Any, name: str) -> Place | None:
    """Waits until a service answers.

    None if it is gone for good. Calls fail alike during a restart, and if it froze before the first connection.
    """
    while await asyncio.to_thread(cluster.find_actor, name):
        with contextlib.suppress(ray.exceptions.RayError):
            return await _ask_place(actor)
        await asyncio.sleep(_PAUSE_SECONDS)
    return None
