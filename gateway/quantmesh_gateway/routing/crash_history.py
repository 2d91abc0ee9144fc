"""Decides whether an output may be tried again after its worker has crashed, and whether in quarantine.

An output that was running on a lost replica, and got no token from it, may have killed it. It is then quarantined: it
runs in steps of its own, so that it cannot take others down. Only crashes in such steps count against it, and a token
clears it.
"""

# An output fails when this many workers have crashed in steps of its own.
_FATAL_CRASHES = 2
# A worker can crash before it reports which outputs it was running. After this many crashes without a token, an output
# is quarantined all the same.
_CRASHES_BEFORE_QUARANTINE = 3


class CrashHistory:
    """Follows one output through its attempts. Everything is counted since its last token."""

    def __init__(self) -> None:
        self._was_running = False
        self._has_step_to_itself = False
        self._attempts_without_token = 0
        self._crashes_in_quarantine = 0

    @property
    def may_retry(self) -> bool:
        return self._crashes_in_quarantine < _FATAL_CRASHES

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
        self._crashes_in_quarantine = 0

    def note_crash(self) -> None:
        if self._has_step_to_itself:
            self._crashes_in_quarantine += 1
        self._has_step_to_itself = False
