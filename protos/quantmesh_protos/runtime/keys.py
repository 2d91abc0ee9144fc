"""Sends and checks bearer keys, and keeps the secret by which the services of a mesh recognize each other."""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Collection
from typing import Any

from quantmesh_protos.errors import invalid
from quantmesh_protos.runtime.cache_folder import cache_folder

Metadata = tuple[tuple[str, str], ...]

SECRET_VARIABLE = "QUANTMESH_MESH_SECRET"
_SECRET_FILE = "mesh-secret"
# A gateway adds the first to each Admin call that it passes on, and the second unless the mesh's owner made the call.
FORWARDED = ("x-forwarded-by", "gateway")
NOT_FROM_OWNER = ("x-forwarded-caller", "other")
# A caller that may load no local file gets this as its model root.
NO_FILES = os.devnull
OWNER_HEADER = "x-quantmesh-owner"


def bearing(key: str | None) -> Metadata:
    """Returns the gRPC metadata that presents a key, or none if there is no key."""
    if key and not (key.isascii() and key.isprintable()):
        raise invalid("key", "it may hold only printable ASCII characters")
    return (("authorization", f"Bearer {key}"),) if key else ()


def bearer_token(authorization: str | bytes | None) -> bytes:
    """Gives the key that an Authorization header presents. It is empty if there is none."""
    given = authorization.encode() if isinstance(authorization, str) else authorization or b""
    scheme, _, token = given.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def matches(authorization: str | bytes | None, key: str) -> bool:
    """Tells, in constant time, whether an Authorization header presents the key."""
    return bool(key) and hmac.compare_digest(bearer_token(authorization), key.encode())


def owner_token(secret: str, port: int) -> str:
    """Derives the token that the owner's commands present to the gateway on a port. It is valid for no other port."""
    return hmac.new(secret.encode(), f"owner of port {port}".encode(), "sha256").hexdigest()


def model_root_for(metadata: Collection[Any], model_root: str) -> str:
    """Gives the folder that bounds the local files of an Admin call at the controller, or "" if nothing does.

    A call that no gateway passed on bore the mesh's secret itself, so it comes from the owner.
    """
    if NOT_FROM_OWNER in metadata:
        return model_root or NO_FILES
    return model_root if FORWARDED in metadata else ""


def known_secret() -> str:
    """Gets the mesh's secret from the environment, or from this user's file. It is "" if neither has one."""
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return given
    try:
        return (cache_folder() / _SECRET_FILE).read_text().strip()
    except OSError:
        return ""


def mesh_secret() -> str:
    """Gets the secret that the mesh's services share. If there is none, it makes one that only this user can read."""
    if known := known_secret():
        return known
    path = cache_folder() / _SECRET_FILE
    fresh = secrets.token_hex(32)
    with contextlib.suppress(OSError):  # Without a home folder, the secret lasts as long as this mesh.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            print(fresh, file=file, flush=True)
            os.link(file.name, path)  # The file appears whole, and the first writer wins.
    return known_secret() or fresh
