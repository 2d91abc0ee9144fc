"""Who may call the public ports, and the TLS on them."""

import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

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


def check_admin(key: str | None, peer: str, authorization: str | bytes | None) -> None:
    """A peer is "ipv4:HOST:PORT" or "ipv6:[HOST]:PORT"."""
    if is_loopback(unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")):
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
