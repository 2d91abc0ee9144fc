"""Who may call the public ports, and the TLS on them."""

import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import grpc

from quantmesh_protos import keys
from quantmesh_protos.errors import PermissionDeniedError, UnauthenticatedError, invalid
from quantmesh_protos.options import MeshOptions


@dataclass(frozen=True)
class Tls:
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def read_tls(options: MeshOptions) -> Tls | None:
    if not options.ssl_certfile:
        if options.ssl_keyfile:
            raise invalid("ssl_keyfile", "it needs --ssl-certfile")
        return None
    chain, key = (Path(options.ssl_certfile), Path(options.ssl_keyfile or options.ssl_certfile))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        pair = key.read_bytes(), chain.read_bytes()
        context.load_cert_chain(chain, key, password="")
    except ssl.SSLError:
        problem = "give a PEM certificate, with its own unencrypted key in that file or in --ssl-keyfile"
        raise invalid("ssl_certfile", problem) from None
    except OSError as error:
        raise invalid("ssl_certfile", f"{error.filename} cannot be read: {error.strerror}") from None
    return Tls(context, grpc.ssl_server_credentials([pair]))


def api_refusal(key: str | None, authorization: str | bytes | None) -> UnauthenticatedError | None:
    if key and not keys.matches(authorization, key):
        return UnauthenticatedError("the API key is missing or wrong; send it as Authorization: Bearer KEY")
    return None


def site_refusal(options: MeshOptions, host: str | None, origin: str | None) -> PermissionDeniedError | None:
    """Keeps other sites' pages from a keyless server on loopback, which a browser on this machine can reach.

    A page names its site in Origin, or in Host if its name was made to resolve to this machine.
    """
    allowed = options.allowed_origins or ()
    if options.api_key or not is_loopback(options.host) or "*" in allowed:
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


def check_admin(options: MeshOptions, peer: str, authorization: str | bytes | None) -> None:
    """Refuses an Admin call that has no right. A peer is "ipv4:HOST:PORT" or "ipv6:[HOST]:PORT"."""
    key, host = options.admin_key, unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    if is_loopback(host) and not options.admin_key_on_loopback:
        return
    if not key:
        raise PermissionDeniedError("Admin takes calls over loopback only, unless the gateway has an --admin-key")
    if not keys.matches(authorization, key):
        raise UnauthenticatedError("the admin key is missing or wrong; give it with --admin-key")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
