"""Brings a running mesh to what a mesh file says."""

import json
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantmesh.mesh.admin import MeshAdmin
from quantmesh.mesh.model_paths import with_whole_paths
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import SCALING_OPTIONS, DeployOptions
from quantmesh_protos.v1.admin_pb2 import ModelComparison, StatusResponse


@dataclass(frozen=True)
class Change:
    summary: str
    make: Callable[[MeshAdmin], Awaitable[None]] | None = None  # None for what is only pointed out
    problem: str = ""  # why it is known to fail
    is_removal: bool = False  # It is made only if nothing before it has failed.


async def apply(
    mesh: MeshAdmin | None,
    models: Sequence[DeployOptions],
    mesh_options: Mapping[str, str],
    prune: bool,
    dry_run: bool,
) -> None:
    """Prints each change, and makes it. One that fails does not hold up the other models.

    `mesh_options` are the digests of those that the file sets. Without a mesh, it plans for an empty one.
    """
    if mesh:
        compared = await mesh.compare(models, mesh_options, dry_run)
        if compared.needs_restart:
            raise QuantmeshError(
                f"the mesh runs with another {', '.join(compared.needs_restart)} than the file has, and only a restart "
                "changes that; nothing was applied"
            )
        changes = plan(await mesh.status(), models, compared.models, prune)
    else:
        changes = plan(StatusResponse(), models, list(map(_look_for_files, models)), prune)

    failures: list[str] = []
    for change in changes:
        if change.is_removal and failures:
            print(f"do not {change.summary}, since another change fails", flush=True)
            continue
        print(change.summary, flush=True)
        if mesh and change.make and not dry_run:
            # It is tried even with a problem, since it may run on another node than the one that looked for its files.
            try:
                await change.make(mesh)
            except QuantmeshError as error:
                failures.append(f"{change.summary.partition(': ')[0]}: {error}")
        elif change.problem:
            failures.append(f"{change.summary.partition(': ')[0]}: {change.problem}")
    if failures:
        raise QuantmeshError("\nerror: ".join(failures))
    if mesh and prune and not dry_run:
        # Every model of the file is served now, so any failure that is left is of a name that is no longer wanted.
        for failure in (await mesh.status()).failures:
            if not failure.base:
                await mesh.undeploy(failure.name)
    if not any(change.make for change in changes):
        print("Nothing to change")


def plan(
    status: StatusResponse, models: Sequence[DeployOptions], compared: Sequence[ModelComparison], prune: bool
) -> list[Change]:
    """Lists the changes. Removals come last, so that a failure leaves every model served."""
    running = {model.name: json.loads(model.options) for model in status.models if model.options}
    loaded = {adapter: model.name for model in status.models for adapter in model.adapters}
    failed_adapters = {failure.name for failure in status.failures if failure.base}
    wanted = _wanted_adapters(models)
    names = {model.name for model in models}
    unlisted = sorted(running.keys() - names)

    in_the_way = sorted(wanted.keys() & unlisted | (loaded.keys() - wanted.keys()) & names)
    if in_the_way and not prune:
        raise InvalidArgumentError(
            f"the name {in_the_way[0]!r} is taken by a model or an adapter that the file lacks; --prune removes that"
        )
    changes = [_undeploy(name) for name in unlisted if name in wanted]
    giving_up: list[Change] = []  # These wait until other models have taken their adapters over.
    replaced = set()
    for model, comparison in zip(models, compared, strict=True):
        if model.name not in running:
            changes.append(_deploy(f"deploy {model.name}", model, comparison))
        elif reasons := _reasons_to_replace(running[model.name], model, comparison):
            present = [adapter for adapter, base in loaded.items() if base == model.name]
            moving = [adapter for adapter in present if wanted.get(adapter, model.name) != model.name]
            pruned = sorted(adapter for adapter in present if prune and adapter not in wanted)
            reasons += (f"without the adapter {adapter}" for adapter in pruned)
            change = _deploy(f"replace {model.name}: {', '.join(reasons)}", model, comparison, [*moving, *pruned])
            (giving_up if moving else changes).append(change)
            replaced.add(model.name)
        else:
            changes += _changes_in_place(running[model.name], model, comparison, failed_adapters)
    changes += giving_up

    for adapter, base in sorted(loaded.items()):
        if adapter in wanted or adapter in names or base not in names:
            continue
        if not prune:
            changes.append(Change(f"keep the adapter {adapter}: only --prune removes it"))
        elif base not in replaced:
            changes.append(_unload(adapter))
    for name in unlisted:
        if name not in wanted:
            changes.append(_undeploy(name) if prune else Change(f"keep {name}: only --prune removes it"))
    return changes


def _wanted_adapters(models: Sequence[DeployOptions]) -> dict[str, str]:
    """Gives the name of each adapter's base, by the adapter's name."""
    names = {model.name for model in models}
    bases: dict[str, str] = {}
    for model in models:
        for adapter in model.lora_modules or {}:
            if adapter in bases or adapter in names:
                raise InvalidArgumentError(f"the file gives the name {adapter!r} twice; rename one of them")
            bases[adapter] = model.name
    return bases


def _differences(running: Mapping[str, Any], model: DeployOptions) -> dict[str, str]:
    """Describes each option that differs, apart from the adapters."""
    wanted = with_whole_paths(model).model_dump(mode="json", exclude={"lora_modules"})
    return {
        key: f"{key} {json.dumps(running.get(key))} -> {json.dumps(value)}"
        for key, value in wanted.items()
        if value != running.get(key)
    }


def _reasons_to_replace(running: Mapping[str, Any], model: DeployOptions, comparison: ModelComparison) -> list[str]:
    differences = _differences(running, model)
    if differences.keys() - set(SCALING_OPTIONS):
        return list(differences.values())
    return [f"the files of its {option} have changed" for option in sorted(comparison.changed_files)]


def _changes_in_place(
    running: Mapping[str, Any], model: DeployOptions, comparison: ModelComparison, failed_adapters: Collection[str]
) -> list[Change]:
    changes = []
    if comparison.problem:
        changes.append(Change(f"keep {model.name}: its files cannot be read", problem=comparison.problem))
    if differences := _differences(running, model):
        scaling = model.model_dump(include=set(SCALING_OPTIONS))
        summary = f"scale {model.name}: {', '.join(differences.values())}"
        changes.append(Change(summary, lambda mesh: mesh.scale(model.name, scaling)))
    present = running.get("lora_modules") or {}
    for name, path in (with_whole_paths(model).lora_modules or {}).items():
        if present.get(name) != path or name in comparison.changed_adapters or name in failed_adapters:
            changes.append(_load(model.name, name, path, comparison.adapter_problems.get(name, "")))
    return changes


def _deploy(summary: str, model: DeployOptions, comparison: ModelComparison, dropped: Sequence[str] = ()) -> Change:
    problem = comparison.problem or next(iter(comparison.adapter_problems.values()), "")
    return Change(summary, lambda mesh: mesh.deploy(model, dropped, take_names=True), problem)


def _undeploy(name: str) -> Change:
    return Change(f"undeploy {name}", lambda mesh: mesh.undeploy(name), is_removal=True)


def _load(model: str, name: str, path: str, problem: str) -> Change:
    summary = f"load the adapter {name} for {model}"
    return Change(summary, lambda mesh: mesh.load_adapter(model, name, path, take_name=True), problem)


def _unload(name: str) -> Change:
    return Change(f"unload the adapter {name}", lambda mesh: mesh.unload_adapter(name), is_removal=True)


def _look_for_files(model: DeployOptions) -> ModelComparison:
    """Looks on this machine, for a cluster that has no loader yet."""
    from quantmesh_loader.sources.source import check_name

    try:
        for name in (model.model, model.tokenizer, model.speculation.model, *(model.lora_modules or {}).values()):
            if name:
                check_name(name)
    except QuantmeshError as error:
        return ModelComparison(problem=str(error))
    return ModelComparison()
