"""Remembers the mesh options that the services were started with, so that `apply` can tell which need a restart."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

from quantmesh_infer.control.ray import cluster
from quantmesh_protos.mesh_digests import digest_options
from quantmesh_protos.options import MeshOptions

_CONTROLLER = "settings/controller"
_GATEWAY = "settings/gateway"
_IS_IN_SERVE = "settings/is-in-serve"
_TLS_FILES = "settings/tls-files"
_MESH_FILE = "settings/mesh-file"
# These options are settled when the controller starts, and all the others when the gateway does.
CONTROLLER_OPTIONS = ("store", "store_max_bytes", "model_root")
GATEWAY_OPTIONS = tuple(name for name in MeshOptions.model_fields if name not in (*CONTROLLER_OPTIONS, "ray_address"))


def record_controller(mesh: MeshOptions, is_on_cluster: bool) -> None:
    # A Ray job is on a cluster without naming it.
    running = mesh.model_copy(update={"ray_address": "auto" if is_on_cluster else None})
    cluster.put_json(_CONTROLLER, digest_options(running, (*CONTROLLER_OPTIONS, "ray_address")))


def record_gateway(mesh: MeshOptions, is_in_serve: bool = False) -> None:
    """Records the options of the mesh's first gateway. A mesh file says nothing about further ones."""
    cluster.put_json(_GATEWAY, digest_options(mesh, GATEWAY_OPTIONS))
    cluster.put_json(_IS_IN_SERVE, is_in_serve)
    paths = {"ssl_certfile": mesh.ssl_certfile, "ssl_keyfile": mesh.ssl_keyfile}
    cluster.put_json(_TLS_FILES, {name: (path, _digest_file(path)) for name, path in paths.items() if path})


def is_gateway_in_serve() -> bool:
    """Tells whether the mesh's first gateway was last started by `serve`, in its own process. It may have ended."""
    return bool(cluster.get_json(_IS_IN_SERVE))


def record_mesh_file(written: Mapping[str, str]) -> None:
    """Records the digests of the options in the mesh file that was last served or applied."""
    cluster.put_json(_MESH_FILE, dict(written))


def needing_restart(written: Mapping[str, str]) -> list[str]:
    """Lists the options that a restart with this mesh file would change."""
    running = cluster.get_json(_CONTROLLER) | cluster.get_json(_GATEWAY)
    names = differing(running, cluster.get_json(_MESH_FILE), written)
    return sorted({*names, *_replaced_tls_files(written)})


def differing(running: Mapping[str, str], earlier: Mapping[str, str], written: Mapping[str, str]) -> list[str]:
    """Compares the options that a mesh file has now with those that run, and with those that it had `earlier`.

    A flag or a variable overrides the file. So an option that the file has not changed needs no restart, whatever runs,
    and nor does one that it never had.
    """
    defaults = digest_options(MeshOptions(), running)
    names = []
    for name, value in running.items():
        if name in written:
            differs = written[name] not in (value, earlier.get(name))
        else:
            # Without `ray_address`, a command finds the same cluster through its Ray job.
            differs = earlier.get(name) == value != defaults[name] and name != "ray_address"
        if differs:
            names.append(name)
    return names


def _replaced_tls_files(names: Collection[str]) -> list[str]:
    """Lists those of the options whose file has been replaced under its path, as a renewed certificate is."""
    recorded = cluster.get_json(_TLS_FILES).items()
    return [name for name, (path, digest) in recorded if name in names and _digest_file(path) not in (digest, "")]


def _digest_file(path: str) -> str:
    """Gives "" for a file that cannot be read, since the gateway may run on another machine."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""
