"""Turns a model of Ollama's folder into a deployment, with its name, its parameters and its system message."""

import json
from pathlib import Path
from typing import Any

from quantmesh.mesh.model_folder import options_for
from quantmesh_gateway.api.ollama.requests import DEFAULT_SAMPLING, OllamaGenerate
from quantmesh_loader.sources import ollama
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import DeployOptions
from quantmesh_protos.sampling import OVERRIDE_KEYS


def options_of(given: DeployOptions, name: str, root: Path, manifest: Path) -> DeployOptions:
    """Gives a model's options. Those that the user has `given` for the whole folder win over the model's."""
    model = ollama.read_model(root, manifest)
    changes: dict[str, Any] = {}
    if model.generates:
        if not model.has_template and not given.chat_template:
            raise InvalidArgumentError(
                "its file has no Jinja chat template, and Ollama's Go templates cannot be used; "
                f"deploy {model.weights} with --chat-template"
            )
        changes["override_generation_config"] = _generation_config(model) | (given.override_generation_config or {})
        changes["default_system_prompt"] = given.default_system_prompt or model.system_prompt or None
    else:
        changes = dict.fromkeys(["override_generation_config", "default_chat_template_kwargs", "default_system_prompt"])
    context = model.parameters.get("num_ctx")
    if isinstance(context, int) and 1 < context < model.context and not given.max_model_len:
        changes["max_model_len"] = context
    if model.projector and given.max_images:
        changes["mmproj"] = str(model.projector)
    names = [name, name.removesuffix(":latest")] if name.endswith(":latest") else [name]
    return options_for(given, names, model.weights, **changes)


def _generation_config(model: ollama.OllamaModel) -> dict[str, Any]:
    """Reads the parameters as a request's `options` are read, so that the same ones are honoured or refused."""
    body = OllamaGenerate.read(json.dumps({"prompt": "", "raw": True, "options": model.parameters}).encode())
    sampling = DEFAULT_SAMPLING | dict(body.generation_request().sampling)
    return {OVERRIDE_KEYS[name]: value for name, value in sampling.items()}
