"""Compares the mesh options that a command was given with those that the services were started with.

`deploy` refuses an option that a running service lacks, and `apply` names those that need a restart. Both compare
digests, so that two spellings of one value are equal, and no key is stored or sent.
"""

import contextlib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantmesh_infer.control import api_key_changes
from quantmesh_infer.control.ray import records
from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.mesh_digests import digest_options, digest_value
from quantmesh_protos.options import MeshOptions, StoreOptions

_CONTROLLER_KEY = "settings/controller"
_GATEWAY_KEY = "settings/gateway"
_IS_IN_SERVE_KEY = "settings/is-in-serve"
_TLS_FILES_KEY = "settings/tls-files"
_MESH_FILE_KEY = "settings/mesh-file"
_CONTROLLER_VALUES_KEY = "settings/controller-values"
_GATEWAY_VALUES_KEY = "settings/gateway-values"

# These options are settled when the controller starts, and all the others when the gateway does.
CONTROLLER_OPTIONS = (*StoreOptions.model_fields, "model_root")
GATEWAY_OPTIONS = tuple(name for name in MeshOptions.model_fields if name not in (*CONTROLLER_OPTIONS, "ray_address"))


def record_controller(mesh: MeshOptions, is_on_cluster: bool) -> None:
    # A Ray job is on a cluster without naming it.
    running = mesh.model_copy(update={"ray_address": "auto" if is_on_cluster else None})
    records.put_json(_CONTROLLER_KEY, digest_options(running, (*CONTROLLER_OPTIONS, "ray_address")))
    records.put_json(_CONTROLLER_VALUES_KEY, _shown_values(mesh, (*CONTROLLER_OPTIONS, "ray_address")))


def record_gateway(mesh: MeshOptions, is_in_serve: bool = False) -> None:
    """Records the options of the mesh's first gateway. A mesh file says nothing about further ones."""
    records.put_json(_GATEWAY_KEY, digest_options(mesh, GATEWAY_OPTIONS))
    records.put_json(_GATEWAY_VALUES_KEY, _shown_values(mesh, GATEWAY_OPTIONS))
    records.put_json(_IS_IN_SERVE_KEY, is_in_serve)
    paths = {"ssl_certfile": mesh.ssl_certfile, "ssl_keyfile": mesh.ssl_keyfile}
    records.put_json(_TLS_FILES_KEY, {name: (path, _digest_file(path)) for name, path in paths.items() if path})


def describe() -> dict[str, Any]:
    """Gives the running mesh's options that are not the defaults. A label stands in place of each key."""
    values: dict[str, Any] = records.get_json(_CONTROLLER_VALUES_KEY) | records.get_json(_GATEWAY_VALUES_KEY)
    if labels := sorted(api_key_changes.read().current.values()):
        values["api_key"] = labels
    return values


def _shown_values(mesh: MeshOptions, names: Collection[str]) -> dict[str, Any]:
    values = mesh.model_dump(mode="json", include=set(names) - {"api_key"}, exclude_defaults=True)
    if "store" in values and not values["store"].startswith("~"):
        values["store"] = mesh.store_path
    if "admin_key" in values:
        values["admin_key"] = "admin"
    return values


def is_gateway_in_serve() -> bool:
    """Tells whether the mesh's first gateway was last started by `serve`, in its own process. It may have ended."""
    return bool(records.get_json(_IS_IN_SERVE_KEY))


def record_mesh_file(written: Mapping[str, str]) -> None:
    """Records the digests of the options in the mesh file that was last served or applied."""
    records.put_json(_MESH_FILE_KEY, dict(written))


def needing_restart(written: Mapping[str, str]) -> list[str]:
    """Lists the options that only a restart would change, given the digests of those in a mesh file.

    API keys are replaced without one. But a file that has none does not open a running mesh to everyone.
    """
    names = {*_changed_by_file(written), *_replaced_tls_files(written)}
    return sorted(names - ({"api_key"} & written.keys()))


def replaces_api_keys(written: Mapping[str, str]) -> bool:
    return "api_key" in written and "api_key" in _changed_by_file(written)


def conflicting(given: MeshOptions, running: MeshOptions, names: Sequence[str]) -> list[str]:
    """Lists those of `names` that a command was given, and for which a service runs with another value."""
    given_names = [name for name in names if name in given.model_fields_set and getattr(given, name) is not None]
    conflicts = _differing(digest_options(running, names), digest_options(given, given_names), written_before={})
    conflicts = [name for name in conflicts if name != "api_key"]
    # A job may have one of the mesh's keys in its environment, as a client does.
    if "api_key" in given_names and not labels_by_digest(given.api_key).keys() <= api_key_changes.read().current.keys():
        conflicts.append("api_key")
    return conflicts


def _changed_by_file(written: Mapping[str, str]) -> list[str]:
    running = records.get_json(_CONTROLLER_KEY) | records.get_json(_GATEWAY_KEY)
    if "api_key" in running:
        running["api_key"] = digest_value("api_key", api_key_changes.read().current)
    return _differing(running, written, written_before=records.get_json(_MESH_FILE_KEY))


def _differing(running: Mapping[str, str], written: Mapping[str, str], written_before: Mapping[str, str]) -> list[str]:
    """Lists the options whose running value is not the one that the user now asks for. All values are digests.

    `written_before` is what the mesh file said when it was last used. A flag or a variable overrides the file. So an
    option that the file has not changed is never listed, whatever runs, and nor is one that the file never had.
    """
    defaults = digest_options(MeshOptions(), running)
    names = []
    for name, running_value in running.items():
        if name in written:
            differs = written[name] not in (running_value, written_before.get(name))
        else:
            was_removed_from_file = written_before.get(name) == running_value
            # Without `ray_address`, a command finds the same cluster through its Ray job.
            differs = was_removed_from_file and running_value != defaults[name] and name != "ray_address"
        if differs:
            names.append(name)
    return names


def _replaced_tls_files(names: Collection[str]) -> list[str]:
    """Lists those of the options whose file has been replaced under its path, as a renewed certificate is."""
    recorded = records.get_json(_TLS_FILES_KEY).items()
    return [name for name, (path, digest) in recorded if name in names and _digest_file(path) not in (digest, "")]


def _digest_file(path: str) -> str:
    """Returns "" for a file that cannot be read, since the gateway may run on another machine."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""
