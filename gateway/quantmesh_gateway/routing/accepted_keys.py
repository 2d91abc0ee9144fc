"""The API keys that a gateway takes: those that it was started with, as `apply` has since changed them."""

from collections.abc import Collection, Mapping

from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_protos.api_keys import digest_key, labels_by_digest
from quantmesh_protos.errors import UnauthenticatedError
from quantmesh_protos.runtime.keys import bearer_token


class AcceptedKeys:
    def __init__(self, keys: Mapping[str, str] | None) -> None:
        self._initial = labels_by_digest(keys)
        self._labels = self._initial
        # This stays true even if all of the gateway's keys are revoked.
        self.are_required = bool(keys)

    def update(self, added: Mapping[str, str], revoked: Collection[str]) -> None:
        labels = {**self._initial, **added}
        self._labels = {digest: label for digest, label in labels.items() if digest not in revoked}
        self.are_required |= bool(added)

    def refusal(self, *authorizations: str | bytes | None) -> UnauthenticatedError | None:
        if self.are_required and not self._find(authorizations):
            return UnauthenticatedError("the API key is missing or wrong; send it as Authorization: Bearer KEY")
        return None

    def identify(self, record: RequestRecord, *authorizations: str | bytes | None) -> None:
        """Notes in a request's record which key it bears, if any."""
        record.key_digest = self._find(authorizations)
        record.key_label = self._labels.get(record.key_digest, "")

    def _find(self, authorizations: Collection[str | bytes | None]) -> str:
        # Only digests are compared, so the time that this takes says nothing about a key.
        digests = (digest_key(bearer_token(authorization)) for authorization in authorizations)
        return next((digest for digest in digests if digest in self._labels), "")
