"""Digests of mesh options, by which a command compares them with those of a running mesh and sends no key."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.options import MeshOptions


def digest_options(mesh: MeshOptions, names: Iterable[str]) -> dict[str, str]:
    """Returns the digests of those options. Two spellings of one value have the same digest."""
    values = mesh.model_dump(mode="json")
    values["store"] = mesh.store_path
    values["allowed_origins"] = sorted(mesh.allowed_origins or ())
    values["ray_address"] = bool(mesh.ray_address)  # One cluster has many addresses.
    values["api_key"] = labels_by_digest(mesh.api_key)
    return {name: digest_value(name, values[name]) for name in names}


def digest_value(name: str, value: Any) -> str:
    return hashlib.sha256(json.dumps([name, value], sort_keys=True).encode()).hexdigest()
