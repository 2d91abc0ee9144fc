"""One request to /v1/responses, together with the stored items that it refers to."""

import json

from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.responses.store import ResponseStore, Stored
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos import limits
from quantmesh_protos.errors import TooLargeError, invalid

NOT_STORED = "it was made with another key or with store: false, or it was deleted, evicted or lost in a restart"
_SEND_ALL = "send the whole conversation as input"


class Turn:
    """Looks the references up when it is made, so that no eviction can take them from a running request."""

    def __init__(self, request: ResponsesRequest, store: ResponseStore, key_digest: str) -> None:
        self.request = request
        self.model = request.model
        self.stream = request.stream
        self.recalled_bytes = 0
        self._store = store
        self._key_digest = key_digest
        self._earlier = self._find_earlier()
        self._input = [self._find_item(item, f"input[{at}]") for at, item in enumerate(request.items())]

    def generation_request(self) -> GenerationRequest:
        earlier = [json.loads(item) for item in self._earlier]
        return self.request.generation_request(earlier, [json.loads(item) for item in self._input])

    def keep(self, response: Json) -> None:
        """Stores the finished response, unless the request has asked not to."""
        if self.request.store is not False:
            items = [*self._earlier, *self._input, *map(_encode, response["output"])]
            stored = Stored(_encode(response), items, [item["id"] for item in response["output"]])
            self._store.keep(self._key_digest, response["id"], stored)

    def _find_earlier(self) -> list[bytes]:
        if not (response_id := self.request.previous_response_id):
            return []
        if not (previous := self._store.find(self._key_digest, response_id)):
            error = invalid("previous_response_id", f"{response_id!r:.80} is not found: {NOT_STORED}; {_SEND_ALL}")
            error.code = "previous_response_not_found"
            raise error
        return [self._count(item) for item in previous.items]

    def _find_item(self, item: Json, field: str) -> bytes:
        is_bare_id = item.get("type") is None and "id" in item and "role" not in item
        if item.get("type") != "item_reference" and not is_bare_id:
            return _encode(item)
        item_id = item.get("id")
        if not isinstance(item_id, str) or not (found := self._store.find_item(self._key_digest, item_id)):
            raise invalid(field, f"the item_reference {item_id!r:.80} is not found: {NOT_STORED}; {_SEND_ALL}")
        return self._count(found)

    def _count(self, item: bytes) -> bytes:
        self.recalled_bytes += len(item)
        if self.recalled_bytes > limits.BODY_BYTES:
            raise TooLargeError(
                f"the stored items that a request refers to may have {limits.BODY_BYTES:,} bytes at most"
            )
        return item


def _encode(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
