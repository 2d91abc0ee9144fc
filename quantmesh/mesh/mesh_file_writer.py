"""Writes a running mesh as a mesh file. A key becomes a variable, so that the file can be shown and still guards."""

import json
import re
from typing import Any

import yaml

from quantmesh.mesh.placeholders import escape
from quantmesh_protos.errors import PermissionDeniedError, QuantmeshError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.v1.admin_pb2 import StatusResponse


def write_mesh_file(status: StatusResponse, as_json: bool = False) -> str:
    if not status.mesh_options:
        raise PermissionDeniedError("only the mesh's owner, or a caller with the admin key, may see its options")
    models = [_model_options(json.loads(model.options)) for model in status.models if model.options]
    if not models:
        raise QuantmeshError("the mesh has no model, and a mesh file needs one")
    document = {name: escape(name, value) for name, value in json.loads(status.mesh_options).items()}
    if labels := document.get("api_key"):
        document["api_key"] = {label: _variable(f"QUANTMESH_KEY_{label}") for label in labels}
    if "admin_key" in document:
        document["admin_key"] = _variable("QUANTMESH_ADMIN_KEY")
    document["models"] = models
    return (
        json.dumps(document, indent=2) + "\n"
        if as_json
        else yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    )


def _model_options(running: dict[str, Any]) -> dict[str, Any]:
    # A file cannot ask for no replicas, so a model that was scaled to zero is written as one that sleeps.
    if running["replicas"] == 0:
        running |= {"replicas": 1, "min_replicas": 0}
    values = DeployOptions(**running).model_dump(mode="json", exclude_defaults=True)
    return {name: escape(name, value) for name, value in values.items()}


def _variable(name: str) -> str:
    return "${" + re.sub(r"\W", "_", name.upper()) + "}"
