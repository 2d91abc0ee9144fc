"""Remembers the deploys that failed, so that `status`, the page and requests for those names can say why."""

from quantmesh_infer.control.ray import records
from quantmesh_protos.v1.admin_pb2 import LoadFailure

_KEY = "failures"
# Beyond this many failures, the oldest is forgotten.
_MAX_FAILURES = 256
_CAUSE_CHARACTERS = 2000


class FailedDeploys:
    """Keeps the failures in Ray's store, which outlives the controller."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, str]] = records.get_json(_KEY)

    def add(self, name: str, model: str, cause: str) -> None:
        self._by_name.pop(name, None)
        printable = cause[:_CAUSE_CHARACTERS].encode(errors="replace").decode()
        self._by_name[name] = {"model": model, "cause": printable}
        self._by_name = dict(list(self._by_name.items())[-_MAX_FAILURES:])
        records.put_json(_KEY, self._by_name)

    def forget(self, name: str) -> bool:
        """Forgets the failure of that name, and tells whether there was one."""
        if was_there := bool(self._by_name.pop(name, None)):
            records.put_json(_KEY, self._by_name)
        return was_there

    def describe(self) -> list[LoadFailure]:
        return [LoadFailure(name=name, **record) for name, record in self._by_name.items()]
