"""The mesh's records. They are kept in Ray's own key-value store, so that they outlive any of the mesh's processes."""

import json
from typing import Any

from quantmesh_infer.control.ray import internals

# The mesh's records and its named actors are both in this namespace.
NAMESPACE = "quantmesh"
_SECRET_KEY = "secret"


def put(key: str, value: bytes) -> None:
    internals.kv_put(NAMESPACE, key, value)


def get(key: str) -> bytes | None:
    return internals.kv_get(NAMESPACE, key)


def delete(key: str) -> None:
    internals.kv_delete(NAMESPACE, key)


def delete_all() -> None:
    internals.kv_delete(NAMESPACE, "", is_prefix=True)


def put_json(key: str, value: Any) -> None:
    put(key, json.dumps(value).encode())


def get_json(key: str) -> Any:
    """Reads a record. A missing one reads as an empty object."""
    return json.loads(get(key) or "{}")


def share_secret(secret: str) -> None:
    """Stores the mesh's secret, unless one is already there. Ray's own token guards it."""
    internals.kv_put(NAMESPACE, _SECRET_KEY, secret.encode(), overwrite=False)


def secret() -> str:
    """Reads the mesh's secret, which is stored before the first service starts."""
    value = get(_SECRET_KEY)
    assert value
    return value.decode()
