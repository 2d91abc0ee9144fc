"""Explains why a replica failed: to a waiting caller, in `status`, and in the log."""

import asyncio
import functools
import logging

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.worker.process import CrashReport, ProcessInfo
from quantmesh_protos.errors import InternalError, QuantmeshError, UnavailableError
from quantmesh_protos.runtime import tasks

logger = logging.getLogger(__name__)


class FailureReporter:
    def __init__(self, context: ControllerContext, deployment: Deployment, replica: Replica) -> None:
        self._context = context
        self._deployment = deployment
        self._replica = replica
        # The event loop holds its tasks only weakly, so this keeps them alive.
        self._crash_report_tasks: set[asyncio.Task[None]] = set()

    async def error_for_caller(self, error: Exception) -> QuantmeshError:
        """Returns the error with which a `deploy` or a `scale` fails."""
        if isinstance(error, RankLostError):
            process = self._lost_process(error)
            crash = await self._read_crash_report(process)
            return InternalError(f"a replica could not start: {error.describe(process, crash)}{crash.quote_stderr()}")
        if isinstance(error, QuantmeshError):
            return error
        return InternalError(f"a replica could not start: {error!r}")

    def record(self, error: Exception) -> None:
        """Records a failure after which the replica starts again. The restart does not wait for a crash report."""
        replica = self._replica
        summary = self._summarize(error)
        is_repeated = summary == replica.problem
        replica.problem = summary
        # The first such error may come from a race with whoever is changing the files.
        replica.needs_user = is_repeated and _is_for_user(error)
        event = "could not start"
        if replica.started:
            event = "is restarting"
            replica.restarts += 1
            replica.last_restart_cause = summary
            self._deployment.restarts += 1

        if isinstance(error, RankLostError):
            add_details = functools.partial(self._add_crash_report, error, self._lost_process(error), summary, event)
            task = tasks.supervise("examines a lost worker", add_details)
            self._crash_report_tasks.add(task)
            task.add_done_callback(self._crash_report_tasks.discard)
        elif not is_repeated:
            unexpected = None if isinstance(error, QuantmeshError) else error
            logger.warning("A replica of %r %s: %s", self._deployment.options.name, event, summary, exc_info=unexpected)

    async def _add_crash_report(
        self, loss: RankLostError, process: ProcessInfo | None, summary: str, event: str
    ) -> None:
        """Logs a lost worker's real cause, and puts that wherever the first summary still stands."""
        crash = await self._read_crash_report(process)
        cause = loss.describe(process, crash)
        logger.warning("A replica of %r %s: %s%s", self._deployment.options.name, event, cause, crash.quote_stderr())
        if self._replica.problem == summary:
            self._replica.problem = cause
        if self._replica.last_restart_cause == summary:
            self._replica.last_restart_cause = cause
            self._context.publish()

    def _summarize(self, error: Exception) -> str:
        if isinstance(error, RankLostError):
            return error.describe(self._lost_process(error), CrashReport())
        return str(error) if isinstance(error, QuantmeshError) else repr(error)

    def _lost_process(self, loss: RankLostError) -> ProcessInfo | None:
        """Returns None if the workers were lost before they had all answered once."""
        processes = self._replica.processes
        return processes[loss.rank] if processes else None

    async def _read_crash_report(self, process: ProcessInfo | None) -> CrashReport:
        return await self._context.loaders.read_crash_report(process) if process else CrashReport()


def _is_for_user(error: Exception) -> bool:
    """Tells whether only the user can mend the cause, as with a checkpoint that has been deleted."""
    return isinstance(error, QuantmeshError) and not isinstance(error, InternalError | UnavailableError)
