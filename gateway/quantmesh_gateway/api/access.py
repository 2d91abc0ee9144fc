"""Who may call the public ports, and the TLS on them."""

import enum
import hmac
import ipaddress
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc

from quantmesh_protos.errors import PermissionDeniedError, UnauthenticatedError, UnavailableError, invalid
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.runtime.local_users import is_loopback, socket_users

STARTING = "the mesh is still starting; try again shortly"
OWNER_ONLY = (
    "Admin takes only the quantmesh commands of the user who runs the mesh, over loopback, "
    "unless the gateway has an --admin-key"
)
_WRONG_ADMIN_KEY = "the admin key is missing or wrong; give it with --admin-key"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Caller(enum.Enum):
    """Who makes an Admin call."""

    # The owner is the user who runs the mesh, and so can read every file that it can.
    OWNER = enum.auto()
    # An admin is someone else who may change the mesh. Their local files must lie in the model root.
    ADMIN = enum.auto()
    # A visitor is another user of this machine, on a mesh without keys. Only the status is open to them.
    VISITOR = enum.auto()


@dataclass(frozen=True)
class Tls:
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def read_tls(options: MeshOptions) -> Tls | None:
    if not options.ssl_certfile:
        if options.ssl_keyfile:
            raise invalid("ssl_keyfile", "it needs --ssl-certfile")
        return None
    chain = Path(options.ssl_certfile)
    key = Path(options.ssl_keyfile or options.ssl_certfile)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        key_and_chain = (key.read_bytes(), chain.read_bytes())
        context.load_cert_chain(chain, key, password="")
    except ssl.SSLError:
        problem = "give a PEM certificate, with its own unencrypted key in that file or in --ssl-keyfile"
        raise invalid("ssl_certfile", problem) from None
    except OSError as error:
        raise invalid("ssl_certfile", f"{error.filename} cannot be read: {error.strerror}") from None
    return Tls(context, grpc.ssl_server_credentials([key_and_chain]))


def site_refusal(
    options: MeshOptions, has_api_key: bool, host: str | None, origin: str | None
) -> PermissionDeniedError | None:
    """Keeps other sites' pages from a keyless server on loopback, which a browser on this machine can reach.

    A page names its site in Origin, or in Host if its name was made to resolve to this machine.
    """
    allowed = options.allowed_origins or ()
    if has_api_key or not is_loopback(options.host) or "*" in allowed:
        return None
    way_out = "list its site in --allowed-origins, or guard the server with --api-key"
    # An editor's or a desktop program's origin has a scheme of its own, which no web page can have.
    from_web = origin and origin.startswith(("http:", "https:", "null"))
    if origin and from_web and origin not in allowed and not _is_local(_hostname(origin)):
        return PermissionDeniedError(f"the Origin {origin!r:.100} may not call this server; {way_out}")
    name = _hostname(f"//{host or 'localhost'}")
    if not (_is_local(name) or _is_address(name) or name in map(_hostname, allowed)):
        return PermissionDeniedError(f"the Host {host!r:.100} is not this server's name; {way_out}")
    return None


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url


def _is_local(name: str) -> bool:
    return is_loopback(name) or name.endswith(".localhost")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def identify_admin(
    options: MeshOptions, has_api_key: bool, port: int, secret: str, peer: str, metadata: Mapping[str, Any]
) -> Caller:
    """Says who makes an Admin call, and refuses one that has no right.

    `port` is the gateway's gRPC port, and `peer` is "ipv4:HOST:PORT" or "ipv6:[HOST]:PORT".
    """
    host, peer_port = channels.split_address(unquote(peer).partition(":")[2])
    is_local = is_loopback(host) and not any(header in metadata for header in _PROXY_HEADERS)
    gives_admin_key = bool(options.admin_key) and "authorization" in metadata
    if gives_admin_key and not keys.matches(metadata["authorization"], options.admin_key or ""):
        raise UnauthenticatedError(_WRONG_ADMIN_KEY)
    if is_local and (token := metadata.get(keys.OWNER_HEADER)):
        if not secret:
            raise UnavailableError(STARTING)
        if hmac.compare_digest(token.encode(), keys.owner_token(secret, port).encode()):
            return Caller.OWNER
    if not gives_admin_key:
        if options.admin_key:
            raise UnauthenticatedError(_WRONG_ADMIN_KEY)
        if has_api_key or not is_local:
            raise PermissionDeniedError(OWNER_ONLY)
    if is_local and socket_users(peer_port, port) == {os.geteuid()}:
        return Caller.OWNER
    return Caller.ADMIN if gives_admin_key or options.model_root else Caller.VISITOR
