"""The YAML file of `quantmesh serve --config`: mesh options, and under `models` a list of model options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmesh.cli.guard_checks import check_guards
from quantmesh_protos.documents import read_document
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.validation import suggest


def read_mesh_file(path: Path, flags: Mapping[str, Any]) -> tuple[list[DeployOptions], MeshOptions]:
    """Reads a mesh file. `flags` are mesh options that override the file's."""
    document = read_document(path)
    place = str(path)
    try:
        values = _options(document)
        for key in values.keys() - {"models", *MeshOptions.model_fields}:
            way_out = (
                "put it in a model"
                if key in DeployOptions.model_fields
                else suggest(key, ["models", *MeshOptions.model_fields])
            )
            raise InvalidArgumentError(f"there is no mesh option {key!r}; {way_out}")
        listed = values.pop("models", None)
        if not isinstance(listed, list) or not listed:
            raise InvalidArgumentError("models should be a list of at least one model")
        mesh = MeshOptions(**values | dict(flags))
        check_guards(mesh, values)
        models: dict[str, DeployOptions] = {}
        for index, given in enumerate(listed):
            place = f"{path}: model {index + 1}"
            model = DeployOptions(**_options({"model": given} if isinstance(given, str) else given))
            if models.setdefault(model.name, model) is not model:
                raise InvalidArgumentError(f"the name {model.name!r} is taken; give it a served_model_name")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{place}: {error}") from None
    return list(models.values()), mesh


def _options(given: Any) -> dict[str, Any]:
    """Checks one section of options. Names may have hyphens, as flags do."""
    if not isinstance(given, dict):
        raise InvalidArgumentError(f"expected options with their values, not {given!r:.60}")
    options = {
        str(key).replace("-", "_").replace("vllm_quantization", "quantization"): value for key, value in given.items()
    }
    if len(options) < len(given):
        raise InvalidArgumentError("an option is given twice, in two spellings")
    return options
