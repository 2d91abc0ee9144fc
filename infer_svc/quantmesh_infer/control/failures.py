"""Remembers the deploys that failed, so that `status`, the page and requests for those names can say why."""

from quantmesh_infer.control.ray import cluster
from quantmesh_protos.v1.admin_pb2 import LoadFailure

_KEY = "failures"
_MOST = 256  # Beyond this many, the oldest is forgotten.
_CAUSE_CHARACTERS = 2000


class Failures:
    """Keeps them in Ray's store, which outlives the controller."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, str]] = cluster.get_json(_KEY)

    def add(self, name: str, model: str, cause: str) -> None:
        self._records.pop(name, None)
        printable = cause[:_CAUSE_CHARACTERS].encode(errors="replace").decode()
        self._records[name] = {"model": model, "cause": printable}
        self._records = dict(list(self._records.items())[-_MOST:])
        cluster.put_json(_KEY, self._records)

    def forget(self, name: str) -> bool:
        """Tells whether there was a failure of that name."""
        if was_there := bool(self._records.pop(name, None)):
            cluster.put_json(_KEY, self._records)
        return was_there

    def describe(self) -> list[LoadFailure]:
        return [LoadFailure(name=name, **record) for name, record in self._records.items()]
