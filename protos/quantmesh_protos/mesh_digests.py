"""Digests of mesh options, by which `apply` compares a file with a running mesh while no key changes hands."""

import hashlib
import json
import os
from collections.abc import Iterable

from quantmesh_protos.options import MeshOptions


def digest_options(mesh: MeshOptions, names: Iterable[str]) -> dict[str, str]:
    """Gives the digests of those options. Two spellings of one value have the same digest."""
    values = mesh.model_dump(mode="json")
    values["store"] = mesh.store and os.path.abspath(os.path.expanduser(mesh.store))
    values["allowed_origins"] = sorted(mesh.allowed_origins or ())
    values["ray_address"] = bool(mesh.ray_address)  # One cluster has many addresses.
    return {name: hashlib.sha256(json.dumps([name, values[name]]).encode()).hexdigest() for name in names}
