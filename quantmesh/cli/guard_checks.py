"""Catches guards that were meant to be set, and are not."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from quantmesh_protos.errors import invalid
from quantmesh_protos.options import MeshOptions

logger = logging.getLogger(__name__)

# Each guard, and what holds without it.
_WITHOUT = {
    "api_key": "the API takes requests without a key",
    "admin_key": "Admin takes calls over loopback only, without a key",
    "ssl_certfile": "there is no TLS",
    "model_root": "an Admin call may load any file",
}
_FOREIGN_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_][A-Z0-9_]*")


def check_guards(mesh: MeshOptions, in_file: Mapping[str, Any] | None = None) -> None:
    """Warns of empty guards and unexpanded variables. An empty API key is refused unless the host is loopback."""
    from quantmesh_gateway.api.access import is_loopback

    for name, consequence in _WITHOUT.items():
        value, variable = getattr(mesh, name), f"QUANTMESH_{name.upper()}"
        if value is not None:
            if name.endswith("_key") and _PLACEHOLDER.fullmatch(value):
                way_out = f"to take it from the environment, set {variable}"
                logger.warning("Warning: %s looks like a variable, and is used as it is written; %s", name, way_out)
            continue
        if name in (in_file or {}):
            cause = "it is empty in the file, where a value that begins with # needs quotes"
        elif os.environ.get(variable) == "":
            cause = f"{variable} is set, and empty"
        elif name == "api_key" and (foreign := next(filter(os.environ.get, _FOREIGN_KEYS), None)):
            logger.warning("Warning: %s is not read, so %s; set %s", foreign, consequence, variable)
            continue
        else:
            continue
        if name == "api_key" and not is_loopback(mesh.host):
            raise invalid(name, f"{cause}; give a key, or remove it to let in whoever reaches {mesh.host}")
        logger.warning("Warning: %s: %s, so %s", name, cause, consequence)
