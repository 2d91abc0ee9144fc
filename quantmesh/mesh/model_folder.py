"""Turns a folder of models into the deployments that `serve` starts."""

from pathlib import Path
from typing import Any

from quantmesh_loader.sources.local_models import find_models
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import DeployOptions


def models_in(given: DeployOptions) -> list[DeployOptions]:
    """Lists the models in the folder that `given` names, or none if that is itself a model.

    Each gets the folder's options, and may sleep while it is idle.
    """
    folder = Path(given.model).expanduser()
    found = find_models(folder) if folder.is_dir() else {}
    if len(found) > 1 and given.served_model_name:
        raise invalid("served_model_name", f"{given.model} is a folder of models, which are named as their files are")
    if len(found) > 1 and given.lora_modules:
        raise invalid("lora_modules", f"{given.model} is a folder of models; add each adapter with load-adapter")
    if len(found) == 1 and all(path.is_file() and path.parent == folder for path in found.values()):
        return []
    return [options_for(given, given.served_model_name or name, path) for name, path in found.items()]


def options_for(given: DeployOptions, names: str | list[str], path: Path, **changes: Any) -> DeployOptions:
    """Gives the options of one of a folder's models."""
    changes |= {"model": str(path), "served_model_name": names, "min_replicas": given.min_replicas or 0}
    return DeployOptions(**given.model_dump() | changes)
