"""Describes the mesh for the page's view of it."""

import functools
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

_as_json = functools.partial(MessageToDict, always_print_fields_with_no_presence=True)


async def describe_mesh(router: Router, metrics: Metrics) -> Json:
    """Describes the mesh at one moment. The page works out rates from two such descriptions.

    `models` has what this gateway knows and the workers say. `controller` is None if the controller did not answer.
    """
    models = router.models
    loads, stats = await ask_mesh(router, models)
    return {
        "time": time.monotonic(),
        "models": [_describe_served(model, loads[model.name], metrics) for model in models],
        "controller": None if stats is None else _describe_controller(stats, router),
    }


def _describe_served(model: Model, loads: list[Load], metrics: Metrics) -> Json:
    names = [model.name, *model.route.adapters]
    return {
        "name": model.name,
        "context": model.route.max_model_len,
        "wanted": model.route.wanted,
        "adapters": sorted(model.route.adapters.keys() - model.route.adapter_problems.keys()),
        "asleep": model.is_asleep,
        "problem": model.route.problem,
        "replicas": [_as_json(load, preserving_proto_field_name=True) for load in loads],
        **{counter: metrics.total(counter, names) for counter in _COUNTERS},
    }


def _describe_controller(stats: Stats, router: Router) -> Json:
    """Describes what the controller knows, but for the processes and the options, which need the admin key."""
    return {
        "models": [_describe_deployed(model, stats, router) for model in stats.models],
        "failures": [
            {"name": failure.name, "base": failure.base, "cause": failure.cause} for failure in stats.failures
        ],
        "store_bytes": dict(stats.store_bytes),
    }


def _describe_deployed(model: ModelStatus, stats: Stats, router: Router) -> Json:
    """Describes a deployed model. It has no figures during its first load."""
    name = model.name
    return {
        "name": name,
        "problem": model.problem or _why_unusable(name, router),
        "replicas": [{field: getattr(replica, field) for field in _REPLICA_FIELDS} for replica in model.replicas],
        "wakes": stats.wakes.get(name),
        "restarts": stats.restarts.get(name),
        "weights": _as_json(stats.weights[name]) if name in stats.weights else None,
    }


def _why_unusable(name: str, router: Router) -> str:
    """Says why the gateway cannot serve a model whose replicas are well, as when its tokenizer cannot be built."""
    try:
        router.find(name)
    except QuantmeshError as error:
        return str(error) if isinstance(error, InternalError) else ""
    return ""
