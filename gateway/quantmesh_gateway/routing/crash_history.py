"""Decides whether an output may be tried again after its worker has crashed, and whether in quarantine.

An output that was running on a lost replica, and got no token from it, may have killed it. It is then quarantined: it
runs in steps of its own, so that it cannot take others down. Only crashes in such steps count against it, and a token
clears it.

A gateway cannot see why a worker died. While workers also die without the output, a crash in its step says little, so
it gets more tries.
"""

import time
from collections import deque

# An output fails when this many workers have crashed in steps of its own. Each recent loss of a replica that did not
# have the output allows one more, up to the second number.
_FATAL_CRASHES = 2
_MOST_FATAL_CRASHES = 8
_RECENT_SECONDS = 60
# A worker can crash before it reports which outputs it was running. After this many crashes without a token, an output
# is quarantined all the same.
_CRASHES_BEFORE_QUARANTINE = 3


class RecentLosses:
    """Counts the replicas that a gateway has lost lately."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def note(self) -> None:
        self._times.append(time.monotonic())
        self._forget_old()

    def count(self) -> int:
        self._forget_old()
        return len(self._times)

    def _forget_old(self) -> None:
        while self._times and self._times[0] < time.monotonic() - _RECENT_SECONDS:
            self._times.popleft()


class CrashHistory:
    """Follows one output through its attempts. What speaks against it is counted since its last token."""

    def __init__(self, losses: RecentLosses) -> None:
        self.crashes_in_quarantine = 0
        self._losses = losses
        self._crashes = 0
        self._was_running = False
        self._has_step_to_itself = False
        self._attempts_without_token = 0

    @property
    def may_retry(self) -> bool:
        unrelated_losses = max(0, self._losses.count() - self._crashes)
        return self.crashes_in_quarantine < min(_FATAL_CRASHES + unrelated_losses, _MOST_FATAL_CRASHES)

    def begin_attempt(self) -> bool:
        """Notes that the output is submitted, and tells whether it must be quarantined."""
        is_quarantined = self._was_running or self._attempts_without_token >= _CRASHES_BEFORE_QUARANTINE
        self._attempts_without_token += 1
        return is_quarantined

    def note_running(self, has_step_to_itself: bool) -> None:
        """Takes the worker's notice that the output runs, which makes it a possible cause of the next crash."""
        self._was_running = True
        self._has_step_to_itself = has_step_to_itself

    def note_token(self) -> None:
        self._was_running = False
        self._has_step_to_itself = False
        self._attempts_without_token = 0
        self.crashes_in_quarantine = 0

    def note_crash(self) -> None:
        self._crashes += 1
        if self._has_step_to_itself:
            self.crashes_in_quarantine += 1
        self._has_step_to_itself = False
