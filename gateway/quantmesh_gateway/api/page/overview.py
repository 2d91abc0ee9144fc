"""Describes the mesh for the page's view of it."""

import time

from google.protobuf.json_format import MessageToDict

from quantmesh_gateway.routing.metrics import Metrics, ask_mesh
from quantmesh_gateway.routing.router import Model, Router
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import InternalError, QuantmeshError
from quantmesh_protos.v1.admin_pb2 import ModelStatus
from quantmesh_protos.v1.controller_pb2 import Stats
from quantmesh_protos.v1.worker_pb2 import Load

_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_hits")
_REPLICA_FIELDS = ("state", "progress", "problem", "last_restart_cause")


async def describe_mesh(router: Router, metrics: Metrics) -> Json:
    """The page works out rates from two such descriptions.

    `models` has what this gateway knows and the workers say. `controller` is None if the controller did not answer.
    """
    models = router.models
    loads, stats = await ask_mesh(router, models)
    return {
        "time": time.monotonic(),
        "models": [_served(model, loads[model.name], metrics) for model in models],
        "controller": None if stats is None else _from_controller(stats, router),
    }


def _served(model: Model, loads: list[Load], metrics: Metrics) -> Json:
    names = [model.name, *model.route.adapters]
    return {
        "name": model.name,
        "context": model.route.max_model_len,
        "wanted": model.route.wanted,
        "adapters": sorted(model.route.adapters.keys() - model.route.adapter_problems.keys()),
        "asleep": model.is_asleep,
        "problem": model.route.problem,
        "replicas": [MessageToDict(load, True, True) for load in loads],
        **{counter: metrics.total(counter, names) for counter in _COUNTERS},
    }


def _from_controller(stats: Stats, router: Router) -> Json:
    """Leaves out the processes and the options, which are for those who have the admin key."""
    return {
        "models": [_deployed(model, stats, router) for model in stats.models],
        "failures": [{"name": each.name, "base": each.base, "cause": each.cause} for each in stats.failures],
        "store_bytes": dict(stats.store_bytes),
    }


def _deployed(model: ModelStatus, stats: Stats, router: Router) -> Json:
    """A model has no figures during its first load."""
    name = model.name
    return {
        "name": name,
        "problem": model.problem or _why_unusable(name, router),
        "replicas": [{field: getattr(replica, field) for field in _REPLICA_FIELDS} for replica in model.replicas],
        "wakes": stats.wakes.get(name),
        "restarts": stats.restarts.get(name),
        "weights": MessageToDict(stats.weights[name], True) if name in stats.weights else None,
    }


def _why_unusable(name: str, router: Router) -> str:
    """The gateway may be unable to serve a model whose replicas are well, as when its tokenizer cannot be built."""
    try:
        router.find(name)
    except QuantmeshError as error:
        return str(error) if isinstance(error, InternalError) else ""
    return ""
