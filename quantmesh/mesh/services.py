"""Finds or starts the actors of the controller and the gateway, on the Ray that this process has joined.

They run on the head node, since the cluster does not outlive that. Importing this module imports Ray, which reads its
settings then. So callers import it only after `embedded_ray` or `discovery.ray_cluster` has made them.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantmesh.mesh.actors import CONTROLLER, GATEWAY, ControllerActor, GatewayActor
from quantmesh.mesh.admin import Endpoint
from quantmesh.mesh.gateways import GatewayAddresses
from quantmesh_infer.control import api_key_changes, mesh_settings
from quantmesh_infer.control.ray import cluster, records
from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.options import MeshOptions


@dataclass(frozen=True)
class ClusterGateway:
    actor: Any
    addresses: GatewayAddresses

    async def until_answering(self, model: str) -> None:
        await self.actor.until_answering.remote(model)


async def ensure_controller(
    mesh: MeshOptions, secret: str, allow_remote_code: bool, is_on_cluster: bool = True
) -> Endpoint:
    """Finds or starts the controller. It fails if a running one has other options than those that are given."""
    if cluster.find_actor(CONTROLLER) is None:
        records.share_secret(secret)
    actor = cluster.ensure_actor(
        ControllerActor, CONTROLLER, cluster.head_node_id(), mesh, allow_remote_code, is_on_cluster, restarts=True
    )
    endpoint = await _controller_endpoint(actor)

    record = records.get_json(CONTROLLER)
    if allow_remote_code and not record["remote_code"]:
        raise QuantmeshError(
            "this cluster's controller was started without --trust-remote-code, and that cannot change"
        )
    names = mesh_settings.CONTROLLER_OPTIONS
    running = mesh.model_copy(update={name: record[name] for name in names})
    conflicts = mesh_settings.conflicting(mesh, running, names)
    # That variable is each node's own, and every job inherits the head's. So it is not a wish of this command.
    if "store" in conflicts and mesh.store == os.environ.get("QUANTMESH_STORE"):
        conflicts.remove("store")
    _refuse_conflicts(CONTROLLER, conflicts)
    return endpoint


async def find_controller() -> Endpoint:
    actor = cluster.find_actor(CONTROLLER)
    if actor is None:
        raise UnavailableError("no mesh runs on this Ray cluster; start one with quantmesh deploy")
    return await _controller_endpoint(actor)


async def ensure_gateway(mesh: MeshOptions, controller: Endpoint, replaces_keys: bool = False) -> ClusterGateway:
    """Finds or starts the gateway. It fails if a running one has other options than those that are given.

    With `replaces_keys`, the API keys may differ, since the caller is about to put them in force.
    """
    if cluster.find_actor(GATEWAY) is None:
        api_key_changes.start_with(labels_by_digest(mesh.api_key))
    actor = cluster.ensure_actor(GatewayActor, GATEWAY, cluster.head_node_id(), mesh, controller.address, restarts=True)
    addresses = await actor.address.remote()
    if isinstance(addresses, QuantmeshError):
        cluster.kill_actors([GATEWAY])
        raise addresses
    conflicts = await actor.conflicting_options.remote(mesh)
    _refuse_conflicts(GATEWAY, [name for name in conflicts if name != "api_key" or not replaces_keys])
    return ClusterGateway(actor, addresses)


async def drain_gateway() -> None:
    """Waits until the cluster's gateway, if it has one, has sent its last replies."""
    if actor := cluster.find_actor(GATEWAY):
        await actor.drain.remote()


async def _controller_endpoint(actor: Any) -> Endpoint:
    return Endpoint(await actor.address.remote(), records.secret(), is_controller=True)


def _refuse_conflicts(service: str, option_names: Sequence[str]) -> None:
    if option_names:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in option_names)
        raise QuantmeshError(
            f"this cluster's {service} was started without this {flags}, and that cannot change; "
            "leave it out, or first run quantmesh stop"
        )
