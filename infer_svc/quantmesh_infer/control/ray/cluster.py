"""What the mesh keeps in Ray itself, so that it outlives any of its own processes: names, records and reservations."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import ray
from ray.experimental import internal_kv

from quantmesh_infer.worker.process import NICENESS_VARIABLE

NAMESPACE = "quantmesh"
_GROUP_PREFIX = f"{NAMESPACE}/"


def put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


def get(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=NAMESPACE)
    return value


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=NAMESPACE)


def put_json(key: str, value: Any) -> None:
    put(key, json.dumps(value).encode())


def get_json(key: str) -> Any:
    return json.loads(get(key) or "{}")


def share_secret(secret: str) -> None:
    """Stores the mesh's secret in Ray, whose own token guards it, unless one is already there."""
    internal_kv._internal_kv_put("secret", secret.encode(), overwrite=False, namespace=NAMESPACE)


def secret() -> str:
    """Gets the mesh's secret, which is stored before the first service starts."""
    value = get("secret")
    assert value
    return value.decode()


def detached(kind: type, name: str, **options: Any) -> Any:
    """Prepares a named actor that reserves nothing. `.remote(...)` then finds it, or makes it."""
    if NICENESS_VARIABLE not in os.environ:
        options["runtime_env"] = {"env_vars": {NICENESS_VARIABLE: "0"}}
    named = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    return _actor_class(kind).options(num_cpus=0, **named, **options)


@functools.cache
def _actor_class(kind: type) -> Any:
    """Wraps a class for Ray once, since Ray keeps every class that it is given, for good."""
    return ray.remote(kind)


def service(kind: type, name: str, node_id: str) -> Any:
    """As `detached`, on one node, and restarted whenever it dies."""
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    return detached(kind, name, scheduling_strategy=place, max_restarts=-1, max_task_retries=-1)


def find_actor(name: str) -> Any:
    """Finds a named actor, or gives None."""
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def actor_names(prefix: str) -> list[str]:
    return [name for name in ray.util.list_named_actors() if str(name).startswith(prefix)]


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def reserve(name: str, bundles: list[dict[str, float]]) -> Any:
    """The placement group of that name. Its bundles share a node where they can."""
    with contextlib.suppress(ValueError):
        return ray.util.get_placement_group(_GROUP_PREFIX + name)
    return ray.util.placement_group(bundles, "PACK", _GROUP_PREFIX + name, "detached")


def release(name: str) -> None:
    """Removes a placement group."""
    with contextlib.suppress(ValueError):
        ray.util.remove_placement_group(ray.util.get_placement_group(_GROUP_PREFIX + name))


def reservations() -> set[str]:
    groups: Mapping[str, Any] = ray.util.placement_group_table()
    live = (group["name"] for group in groups.values() if group["state"] != "REMOVED")
    return {name.removeprefix(_GROUP_PREFIX) for name in live if name.startswith(_GROUP_PREFIX)}
