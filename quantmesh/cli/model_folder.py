"""Finds the models in a folder that holds several, for `serve`."""

from pathlib import Path

from quantmesh_loader.sources.selection import gguf_models
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.options import DeployOptions


def models_in(given: DeployOptions) -> list[DeployOptions]:
    """Gives each model the folder's options, and lets it sleep. There are none if MODEL is itself a model."""
    folder = Path(given.model).expanduser()
    if not folder.is_dir() or (folder / "config.json").exists():
        return []
    inside = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    found = {
        name: folder / file for name, file in gguf_models([each.name for each in inside if each.is_file()]).items()
    }
    checkpoints = [path for path in inside if (path / "config.json").is_file()]
    for path in (*checkpoints, *(path for path in inside if path not in checkpoints and any(path.glob("*.gguf")))):
        if found.setdefault(path.name, path) != path:
            raise InvalidArgumentError(f"{path} and {found[path.name]} would have the same name; rename one")
    if len(found) < 2 and not checkpoints:
        return []
    if given.served_model_name:
        raise invalid("served_model_name", f"{given.model} is a folder of models, which are named as their files are")
    if given.lora_modules:
        raise invalid("lora_modules", f"{given.model} is a folder of models; add each adapter with load-adapter")
    changes: dict[str, object] = {"min_replicas": given.min_replicas or 0}
    return [
        given.model_copy(update=changes | {"model": str(found[name]), "served_model_name": name})
        for name in sorted(found)
    ]
