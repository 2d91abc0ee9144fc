"""Mutual TLS that needs no set-up: whoever knows a secret derives the same certificate authority from it.

The services of a mesh use it whenever they are not on loopback.
"""

import datetime
import functools
import hmac
from dataclasses import dataclass

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Every member presents this name, whatever its address is. Only the authority's signature counts.
_MEMBER = "member.quantmesh.invalid"
_AUTHORITY = "quantmesh"
CHANNEL_OPTIONS = (("grpc.ssl_target_name_override", _MEMBER),)
# The certificates last as long as the secret does, so a node's wrong clock cannot shut it out.
_VALID_FROM = datetime.datetime(1970, 1, 2, tzinfo=datetime.UTC)
_VALID_UNTIL = datetime.datetime(9999, 1, 1, tzinfo=datetime.UTC)


@dataclass(frozen=True)
class _Identity:
    """The parts of a member's identity, each in PEM."""

    authority: bytes
    key: bytes
    certificate: bytes


def server_credentials(secret: str) -> grpc.ServerCredentials:
    identity = _derive_identity(secret)
    pairs = [(identity.key, identity.certificate)]
    return grpc.ssl_server_credentials(pairs, identity.authority, require_client_auth=True)


def channel_credentials(secret: str) -> grpc.ChannelCredentials:
    """Gives credentials for a channel, which also needs `CHANNEL_OPTIONS`."""
    identity = _derive_identity(secret)
    return grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)


@functools.lru_cache(maxsize=8)
def _derive_identity(secret: str) -> _Identity:
    authority_key = _derive_key(secret)
    member_key = ec.generate_private_key(ec.SECP256R1())
    authority = _certify(_AUTHORITY, authority_key, authority_key, x509.BasicConstraints(ca=True, path_length=0))
    member = _certify(_MEMBER, member_key, authority_key, x509.SubjectAlternativeName([x509.DNSName(_MEMBER)]))
    key = member_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return _Identity(authority, key, member)


def _derive_key(secret: str) -> ec.EllipticCurvePrivateKey:
    curve = ec.SECP256R1()
    number = int.from_bytes(hmac.digest(secret.encode(), b"quantmesh certificate authority", "sha512"))
    return ec.derive_private_key(number % (curve.group_order - 1) + 1, curve)


def _certify(
    name: str, key: ec.EllipticCurvePrivateKey, authority_key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=_VALID_UNTIL,
    )
    certificate = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)
