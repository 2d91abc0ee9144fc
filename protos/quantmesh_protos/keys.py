"""Keys on the wire, and the secret by which the mesh's own services know each other."""

import contextlib
import hmac
import os
import secrets
import tempfile

from quantmesh_protos.cache_folder import cache_folder
from quantmesh_protos.errors import invalid

Metadata = tuple[tuple[str, str], ...]

SECRET_VARIABLE = "QUANTMESH_MESH_SECRET"
FORWARDED = ("x-forwarded-by", "gateway")


def bearing(key: str | None) -> Metadata:
    if key and not (key.isascii() and key.isprintable()):
        raise invalid("key", "it may hold only printable ASCII characters")
    return (("authorization", f"Bearer {key}"),) if key else ()


def matches(authorization: str | bytes | None, key: str) -> bool:
    given = authorization.encode() if isinstance(authorization, str) else authorization or b""
    scheme, _, token = given.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), key.encode())


def mesh_secret() -> str:
    """Gets the secret that the mesh's services share.

    From the environment, or from a file that only this user can read, which is made when it is first needed.
    """
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return given
    path = cache_folder() / "mesh-secret"
    fresh = secrets.token_hex(32)
    with contextlib.suppress(OSError):  # without a home folder, the secret lasts as long as this mesh
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
                print(fresh, file=file, flush=True)
                os.link(file.name, path)  # whole or not at all, and the first writer wins
        return path.read_text().strip() or fresh
    return fresh
