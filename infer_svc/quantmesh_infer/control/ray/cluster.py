"""Starts, finds and ends the mesh's named actors, and answers questions about the cluster's nodes."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quantmesh_infer.control.ray import internals
from quantmesh_infer.control.ray.records import NAMESPACE


def ensure_actor(actor_class: type, name: str, node_id: str, *args: Any, restarts: bool = False) -> Any:
    """Finds the actor of that name, or starts it on a node as `actor_class(*args)`.

    The actor reserves no resources, and outlives its creator. With `restarts`, Ray restarts it whenever it dies.
    """
    options: dict[str, Any] = {}
    if restarts:
        options.update(max_restarts=-1, max_task_retries=-1)
    if internals.NICENESS_VARIABLE not in os.environ:
        options["runtime_env"] = {"env_vars": {internals.NICENESS_VARIABLE: "0"}}
    configured = _as_remote(actor_class).options(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        **options,
    )
    return configured.remote(*args)


@functools.cache
def _as_remote(actor_class: type) -> Any:
    """Wraps a class for Ray only once, because Ray never frees a class that it is given."""
    return ray.remote(actor_class)


def find_actor(name: str) -> Any:
    """Returns the actor of that name, or None."""
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def actor_names(prefix: str) -> list[str]:
    return [name for name in ray.util.list_named_actors() if str(name).startswith(prefix)]


def kill_actors(names: Iterable[str]) -> None:
    """Ends those of the named actors that exist. Ray does not restart them."""
    for name in names:
        if actor := find_actor(name):
            ray.kill(actor)


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def head_node_id() -> str:
    """Returns the id of the head node, or of this node if Ray names no head."""
    for node in ray.nodes():
        if node["Alive"] and internals.HEAD_NODE_RESOURCE in node["Resources"]:
            return str(node["NodeID"])
    return str(ray.get_runtime_context().get_node_id())
