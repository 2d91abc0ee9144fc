"""Gathers a mesh's options from flags, environment variables and a mesh file.

A guard is an option that protects the mesh, such as a key or a certificate. A guard that the user meant to set must
never be lost in silence, so one that is empty or still a placeholder is an error.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any

from quantmesh.mesh.placeholders import refuse_unexpanded
from quantmesh_protos.api_keys import parse_keys
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime.keys import SECRET_VARIABLE

logger = logging.getLogger(__name__)

_GUARDS = ("api_key", "admin_key", "ssl_certfile", "ssl_keyfile", "model_root")
# vLLM and llama-server take their guards from these variables. They count where the option has no other value.
_FOREIGN_GUARDS = {
    "api_key": ("VLLM_API_KEY", "LLAMA_API_KEY"),
    "ssl_certfile": ("LLAMA_ARG_SSL_CERT_FILE",),
    "ssl_keyfile": ("LLAMA_ARG_SSL_KEY_FILE",),
}
_KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"
_VARIABLES = {option: f"QUANTMESH_{option.upper()}" for option in MeshOptions.model_fields}
MESH_VARIABLES = frozenset((*_VARIABLES.values(), _KEY_FILE_VARIABLE)).union(*_FOREIGN_GUARDS.values())


def mesh_options(flags: Mapping[str, Any], in_file: Mapping[str, Any] | None = None) -> MeshOptions:
    """Gives the options of a mesh that a command may start. Flags override variables, which override the file.

    `flags` holds only those that the user gave, so `model_fields_set` tells a choice from a default.
    """
    given = {option: os.environ[variable] for option, variable in _VARIABLES.items() if os.environ.get(variable)}
    given |= {option: value for option, value in flags.items() if option in _VARIABLES}
    values = {**(in_file or {}), **given}
    for option in _GUARDS:
        if option in given:
            for value in _texts(option, given[option]):
                refuse_unexpanded(option, value)
        if option in values:
            _refuse_empty(option, values[option], is_in_file=option not in given)
        elif _VARIABLES[option] in os.environ:
            raise invalid(option, f"{_VARIABLES[option]} is set, and empty; give it a value, or unset it")
        elif foreign := _read_foreign(option):
            values[option] = foreign
    if "api_key" not in values and _KEY_FILE_VARIABLE in os.environ:
        raise invalid("api_key", f"{_KEY_FILE_VARIABLE} is not read; put the keys in {_VARIABLES['api_key']}")
    refuse_unexpanded(SECRET_VARIABLE, os.environ.get(SECRET_VARIABLE, ""))
    return MeshOptions(**values)


def _texts(option: str, value: Any) -> list[str]:
    """Gives a guard's value as text. For the API keys, it gives each of them."""
    _refuse_empty(option, value, is_in_file=False)
    return list((parse_keys(value) or {}).values()) if option == "api_key" else [str(value)]


def _refuse_empty(option: str, value: Any, is_in_file: bool) -> None:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    if any(item is None or not str(item).strip() for item in items):
        place = " in the file, where a value that begins with # or & needs quotes" if is_in_file else ""
        raise invalid(option, f"it is empty{place}; give it a value, or leave it out")


def _read_foreign(option: str) -> str | list[str] | None:
    """Reads a guard from the variables of vLLM and llama-server."""
    found = {name: os.environ[name] for name in _FOREIGN_GUARDS.get(option, ()) if name in os.environ}
    way_out = f"set {_VARIABLES[option]}"
    for name, value in found.items():
        if not value.strip():
            raise invalid(option, f"{name} is set, and empty; give it a value, or unset it")
        for part in (value, *value.split(",")):
            refuse_unexpanded(name, part)
    if len(set(found.values())) > 1:
        raise invalid(option, f"{' and '.join(found)} differ; {way_out}")
    if found:
        logger.warning("Note: %s is taken from %s", option, " and ".join(found))
    if "," in found.get("LLAMA_API_KEY", ""):
        return found["LLAMA_API_KEY"].split(",")
    return next(iter(found.values()), None)
