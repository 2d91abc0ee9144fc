"""Brings a running mesh to what a mesh file says."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantmesh.cli.admin import MeshAdmin, with_whole_paths
from quantmesh_protos.options import SCALING_OPTIONS, DeployOptions


@dataclass(frozen=True)
class Change:
    summary: str
    make: Callable[[MeshAdmin], Awaitable[None]] | None  # None for what is only pointed out


async def apply(mesh: MeshAdmin | None, models: Sequence[DeployOptions], prune: bool, dry_run: bool) -> None:
    """Prints each change, and makes it. Without a mesh, it plans for an empty one."""
    served = (await mesh.status()).models if mesh else ()
    changes = plan({each.name: json.loads(each.options) for each in served if each.options}, models, prune)
    for change in changes:
        print(change.summary, flush=True)
        if mesh and change.make and not dry_run:
            await change.make(mesh)
    if not any(change.make for change in changes):
        print("Nothing to change")


def plan(running: Mapping[str, Mapping[str, Any]], models: Sequence[DeployOptions], prune: bool) -> list[Change]:
    """Lists the changes. Removals come last, so that a failure leaves every model served."""
    changes = [change for model in models for change in _changes(running.get(model.name), model)]
    for name in sorted(running.keys() - {model.name for model in models}):
        changes.append(_undeploy(name) if prune else Change(f"keep {name}: only --prune removes it", None))
    return changes


def _undeploy(name: str) -> Change:
    return Change(f"undeploy {name}", lambda mesh: mesh.undeploy(name))


def _changes(running: Mapping[str, Any] | None, model: DeployOptions) -> list[Change]:
    if running is None:
        return [Change(f"deploy {model.name}", lambda mesh: mesh.deploy(model))]
    wanted = json.loads(with_whole_paths(model).model_dump_json())
    differing = [key for key in wanted if wanted[key] != running.get(key) and key != "lora_modules"]
    said = ", ".join(f"{key} {json.dumps(running.get(key))} -> {json.dumps(wanted[key])}" for key in differing)
    if set(differing) - set(SCALING_OPTIONS):
        return [Change(f"replace {model.name}: {said}", lambda mesh: mesh.deploy(model))]
    scaling = {key: wanted[key] for key in SCALING_OPTIONS}
    changes = [Change(f"scale {model.name}: {said}", lambda mesh: mesh.scale(model.name, scaling))] if differing else []
    present, adapters = running.get("lora_modules") or {}, wanted["lora_modules"] or {}
    changes += (_unload(name) for name in present if name not in adapters)
    changes += (_load(model.name, name, path) for name, path in adapters.items() if present.get(name) != path)
    return changes


def _load(model: str, name: str, path: str) -> Change:
    return Change(f"load the adapter {name} for {model}", lambda mesh: mesh.load_adapter(model, name, path))


def _unload(name: str) -> Change:
    return Change(f"unload the adapter {name}", lambda mesh: mesh.unload_adapter(name))
