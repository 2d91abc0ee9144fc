"""Brings a running mesh to what a mesh file says.

The plan is made from the mesh's status and from `Admin.Compare`, for which a loader digests the files that each option
names. So a checkpoint that has been replaced under its old path counts as a change.
"""

import json
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from quantmesh.mesh.admin import MeshAdmin
from quantmesh.mesh.model_paths import with_whole_paths
from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.mesh_digests import digest_options
from quantmesh_protos.options import SCALING_OPTIONS, DeployOptions, MeshOptions
from quantmesh_protos.v1.admin_pb2 import ModelComparison, StatusResponse


@dataclass(frozen=True)
class Change:
    summary: str
    # This is None for something that is only pointed out to the user.
    make: Callable[[MeshAdmin], Awaitable[None]] | None = None
    # If the change is known to fail, this says why.
    problem: str = ""
    # A removal is made only if no change before it has failed.
    is_removal: bool = False


@dataclass(frozen=True)
class WrittenOptions:
    """The mesh options that a file sets, in the forms of `CompareRequest`, which hold no key."""

    digests: Mapping[str, str]
    api_keys: Mapping[str, str]

    @classmethod
    def of(cls, written: MeshOptions, names: Collection[str]) -> Self:
        return cls(digest_options(written, names), labels_by_digest(written.api_key) if "api_key" in names else {})


async def apply(
    mesh: MeshAdmin | None,
    models: Sequence[DeployOptions],
    written: WrittenOptions,
    prune: bool,
    dry_run: bool,
) -> None:
    """Prints each change, and makes it. One that fails does not hold up the other models.

    Without a mesh, it plans for an empty one.
    """
    key_changes = []
    if mesh:
        compared = await mesh.compare(models, written.digests, written.api_keys, dry_run)
        if compared.needs_restart:
            raise QuantmeshError(
                f"the mesh runs with another {', '.join(compared.needs_restart)} than the file has, and only a restart "
                "changes that; nothing was applied"
            )
        key_changes = [f"revoke the API key {label}" for label in compared.revoked_keys]
        key_changes += [f"add the API key {label}" for label in compared.added_keys]
        for summary in key_changes:
            print(summary, flush=True)
        changes = plan(await mesh.status(), models, compared.models, prune)
    else:
        changes = plan(StatusResponse(), models, [_look_for_files(model) for model in models], prune)

    await _make_changes(changes, None if dry_run else mesh)
    if mesh and prune and not dry_run:
        # Every model of the file is served now, so any failure that is left is of a name that is no longer wanted.
        for failure in (await mesh.status()).failures:
            if not failure.base:
                await mesh.undeploy(failure.name)
    if not key_changes and not any(change.make for change in changes):
        print("Nothing to change")


async def _make_changes(changes: Sequence[Change], mesh: MeshAdmin | None) -> None:
    """Prints the changes, and with a mesh makes them. All failures are raised together at the end."""
    failures: list[str] = []
    for change in changes:
        if change.is_removal and failures:
            print(f"do not {change.summary}, since another change fails", flush=True)
            continue
        print(change.summary, flush=True)
        action = change.summary.partition(": ")[0]
        if mesh and change.make:
            # It is tried even with a problem, since it may run on another node than the one that looked for its files.
            try:
                await change.make(mesh)
            except QuantmeshError as error:
                failures.append(f"{action}: {error}")
        elif change.problem:
            failures.append(f"{action}: {change.problem}")
    if failures:
        raise QuantmeshError("\nerror: ".join(failures))


def plan(
    status: StatusResponse, models: Sequence[DeployOptions], compared: Sequence[ModelComparison], prune: bool
) -> list[Change]:
    """Lists the changes. Removals come last, so that a failure leaves every model served."""
    running_options = {model.name: json.loads(model.options) for model in status.models if model.options}
    failed_adapters = {failure.name for failure in status.failures if failure.base}
    # Each of these two maps an adapter's name to its base's.
    loaded_adapters = {adapter: model.name for model in status.models for adapter in model.adapters}
    wanted_adapters = _wanted_adapters(models)
    wanted_models = {model.name for model in models}
    unlisted_models = running_options.keys() - wanted_models
    unlisted_adapters = loaded_adapters.keys() - wanted_adapters.keys()

    # The file may give an adapter the name of a running model, or a model the name of a loaded adapter.
    models_in_the_way = unlisted_models & wanted_adapters.keys()
    adapters_in_the_way = unlisted_adapters & wanted_models
    if not prune and (names_in_the_way := models_in_the_way | adapters_in_the_way):
        raise InvalidArgumentError(
            f"the name {min(names_in_the_way)!r} is taken by a model or an adapter that the file lacks; "
            "--prune removes that"
        )
    changes = [_undeploy(name) for name in sorted(models_in_the_way)]

    # A model that loses an adapter to another is replaced only after the other has taken the adapter over.
    late_replacements: list[Change] = []
    replaced_models = set()
    for model, comparison in zip(models, compared, strict=True):
        if model.name not in running_options:
            changes.append(_deploy(f"deploy {model.name}", model, comparison))
        elif reasons := _reasons_to_replace(running_options[model.name], model, comparison):
            adapters = [adapter for adapter, base in loaded_adapters.items() if base == model.name]
            moving = [adapter for adapter in adapters if wanted_adapters.get(adapter, model.name) != model.name]
            pruned = sorted(unlisted_adapters.intersection(adapters)) if prune else []
            reasons += [f"without the adapter {adapter}" for adapter in pruned]
            replacement = _deploy(f"replace {model.name}: {', '.join(reasons)}", model, comparison, [*moving, *pruned])
            if moving:
                late_replacements.append(replacement)
            else:
                changes.append(replacement)
            replaced_models.add(model.name)
        else:
            changes += _changes_in_place(running_options[model.name], model, comparison, failed_adapters)
    changes += late_replacements

    for adapter in sorted(unlisted_adapters - adapters_in_the_way):
        base = loaded_adapters[adapter]
        # The adapters of an unlisted model stay or go with it.
        if base not in wanted_models:
            continue
        if not prune:
            changes.append(Change(f"keep the adapter {adapter}: only --prune removes it"))
        elif base not in replaced_models:
            changes.append(_unload(adapter))
    for name in sorted(unlisted_models - models_in_the_way):
        changes.append(_undeploy(name) if prune else Change(f"keep {name}: only --prune removes it"))
    return changes


def _wanted_adapters(models: Sequence[DeployOptions]) -> dict[str, str]:
    """Returns the name of each adapter's base, by the adapter's name."""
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


def is_same_model(running: Mapping[str, Any], model: DeployOptions) -> bool:
    """Tells whether a model runs with these options, apart from its scaling and its adapters."""
    return _differences(running, model).keys() <= set(SCALING_OPTIONS)


def _reasons_to_replace(running: Mapping[str, Any], model: DeployOptions, comparison: ModelComparison) -> list[str]:
    if not is_same_model(running, model):
        return list(_differences(running, model).values())
    return [f"the files of its {option} have changed" for option in sorted(comparison.changed_files)]


def _changes_in_place(
    running: Mapping[str, Any], model: DeployOptions, comparison: ModelComparison, failed_adapters: Collection[str]
) -> list[Change]:
    """Lists the changes that need no new deployment: scaling, and loading adapters."""
    changes = []
    if comparison.problem:
        changes.append(Change(f"keep {model.name}: its files cannot be read", problem=comparison.problem))
    if differences := _differences(running, model):
        scaling = model.model_dump(include=set(SCALING_OPTIONS))
        summary = f"scale {model.name}: {', '.join(differences.values())}"
        changes.append(Change(summary, lambda mesh: mesh.scale(model.name, scaling)))
    loaded_paths = running.get("lora_modules") or {}
    for name, path in (with_whole_paths(model).lora_modules or {}).items():
        if loaded_paths.get(name) != path or name in comparison.changed_adapters or name in failed_adapters:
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
    """Looks for a model's files on this machine, for a cluster that has no loader yet."""
    from quantmesh_loader.sources.source import check_name

    try:
        for name in (model.model, model.tokenizer, model.speculation.model, *(model.lora_modules or {}).values()):
            if name:
                check_name(name)
    except QuantmeshError as error:
        return ModelComparison(problem=str(error))
    return ModelComparison()
