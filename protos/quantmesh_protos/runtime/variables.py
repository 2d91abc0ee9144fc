"""Keeps variables that a container platform sets by itself from being read as settings."""

import os

_PORT_VARIABLES = ("QUANTMESH_PORT", "QUANTMESH_GRPC_PORT", "VLLM_PORT")


def drop_service_links() -> None:
    """Unsets the `NAME_PORT=tcp://HOST:PORT` that Kubernetes puts in every pod for each Service called NAME."""
    for name in _PORT_VARIABLES:
        if os.environ.get(name, "").startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]
