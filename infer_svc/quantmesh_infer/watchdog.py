"""Watches a service's actor. Ray restarts one that dies, but does not notice one that has stopped answering."""

import asyncio
import logging

import ray

from quantmesh_infer import cluster
from quantmesh_infer.process import Place, Remains
from quantmesh_protos.tasks import within

logger = logging.getLogger(__name__)

FROZEN_SECONDS = 10  # without an answer
START_SECONDS = 60  # for a new process to give its first
_PAUSE_SECONDS = 1


async def watch_service(name: str, is_new: bool = False) -> None:
    """Has a frozen process replaced, and logs each loss with its cause. Returns when there is no actor of that name."""
    actor, role = await asyncio.to_thread(cluster.find_actor, name), name.partition("/")[0]
    last_seen: Place | None = None
    patience, froze = START_SECONDS if is_new else FROZEN_SECONDS, False
    while actor:
        try:
            place: Place = await within(patience, actor.where.options(max_task_retries=0).remote())
            if last_seen and last_seen.pid != place.pid:
                remains: Remains = await within(FROZEN_SECONDS, actor.examine.remote(last_seen))
                cause = "stopped answering" if froze else remains.cause
                logger.warning("The %s (pid %d) %s, and was restarted%s", role, last_seen.pid, cause, remains.quoted())
            last_seen, patience, froze = place, FROZEN_SECONDS, False
        except TimeoutError:
            if last_seen is None:
                logger.warning("The %s does not answer, and is restarted", role)
            await asyncio.to_thread(ray.kill, actor, no_restart=False)
            patience, froze = START_SECONDS, True
        except ray.exceptions.RayError:  # it is being restarted, or is gone for good
            actor, patience = await asyncio.to_thread(cluster.find_actor, name), START_SECONDS
        await asyncio.sleep(_PAUSE_SECONDS)
