"""One request to /v1/responses, together with the stored items that it refers to."""

import json

from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.responses.store import ResponseStore, StoredResponse
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos import limits
from quantmesh_protos.errors import TooLargeError, invalid

WHY_NOT_STORED = "it was made with another key or with store: false, or it was deleted, evicted or lost in a restart"
_SEND_ALL = "send the whole conversation as input"


class ResolvedRequest:
    """Looks a request's references up at once, so that no eviction can take them while it runs."""

    def __init__(self, request: ResponsesRequest, store: ResponseStore, key_digest: str) -> None:
        self.request = request
        self.model = request.model
        self.stream = request.stream
        self.referenced_bytes = 0
        self._store = store
        self._key_digest = key_digest
        self._earlier = self._previous_items()
        self._input = [self._resolve_item(item, f"input[{index}]") for index, item in enumerate(request.items())]

    def generation_request(self) -> GenerationRequest:
        earlier = [json.loads(item) for item in self._earlier]
        return self.request.generation_request(earlier, [json.loads(item) for item in self._input])

    def store_response(self, response: Json) -> None:
        """Stores the finished response, unless the request has asked not to."""
        if self.request.store is not False:
            items = [*self._earlier, *self._input, *map(_encode, response["output"])]
            stored = StoredResponse(_encode(response), items, [item["id"] for item in response["output"]])
            self._store.keep(self._key_digest, response["id"], stored)

    def _previous_items(self) -> list[bytes]:
        response_id = self.request.previous_response_id
        if not response_id:
            return []
        previous = self._store.find(self._key_digest, response_id)
        if not previous:
            error = invalid("previous_response_id", f"{response_id!r:.80} is not found: {WHY_NOT_STORED}; {_SEND_ALL}")
            error.code = "previous_response_not_found"
            raise error
        return [self._count_referenced(item) for item in previous.items]

    def _resolve_item(self, item: Json, field: str) -> bytes:
        is_bare_id = item.get("type") is None and "id" in item and "role" not in item
        if item.get("type") != "item_reference" and not is_bare_id:
            return _encode(item)
        item_id = item.get("id")
        found = self._store.find_item(self._key_digest, item_id) if isinstance(item_id, str) else None
        if not found:
            raise invalid(field, f"the item_reference {item_id!r:.80} is not found: {WHY_NOT_STORED}; {_SEND_ALL}")
        return self._count_referenced(found)

    def _count_referenced(self, item: bytes) -> bytes:
        self.referenced_bytes += len(item)
        if self.referenced_bytes > limits.BODY_BYTES:
            raise TooLargeError(
                f"the stored items that a request refers to may have {limits.BODY_BYTES:,} bytes at most"
            )
        return item


def _encode(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
