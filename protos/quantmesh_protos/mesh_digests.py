"""Digests of mesh options, by which a command compares them with those of a running mesh and sends no key."""

import hashlib
import json
from collections.abc import Iterable

from quantmesh_protos.options import MeshOptions


def digest_options(mesh: MeshOptions, names: Iterable[str]) -> dict[str, str]:
    """Returns the digests of those options. Two spellings of one value have the same digest."""
    values = mesh.model_dump(mode="json")
    values["store"] = mesh.store_path
    values["allowed_origins"] = sorted(mesh.allowed_origins or ())
    values["ray_address"] = bool(mesh.ray_address)  # One cluster has many addresses.
    return {name: hashlib.sha256(json.dumps([name, values[name]]).encode()).hexdigest() for name in names}
