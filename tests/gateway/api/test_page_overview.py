"""The data of the page's mesh view tells what is unknown from what is zero."""

import asyncio
import json
import socket

from quantmesh_gateway.api.page.overview import describe_mesh
from quantmesh_gateway.routing.metrics import Metrics
from quantmesh_gateway.routing.router import Router
from quantmesh_protos.v1.admin_pb2 import LoadFailure, ModelStatus, Process, ReplicaStatus
from quantmesh_protos.v1.controller_pb2 import Stats


def describe(stats=None, unusable=()):
    """Describes a mesh whose controller gives those stats, or without them refuses every connection."""

    async def give_stats(seconds):
        return stats

    async def run(port):
        router = Router()
        router.follow(f"127.0.0.1:{port}", "secret")
        router._models = dict.fromkeys(unusable)
        router._unusable = dict(unusable)
        if stats is not None:
            router.ask_stats = give_stats
        try:
            return await describe_mesh(router, Metrics())
        finally:
            await router.close()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        return asyncio.run(run(deaf.getsockname()[1]))


def test_a_controller_that_is_away_differs_from_one_with_nothing_deployed():
    assert describe()["controller"] is None
    assert asyncio.run(describe_mesh(Router(), Metrics()))["controller"] is None
    assert describe(Stats())["controller"] == {"models": [], "failures": [], "store_bytes": {}}


def test_a_model_in_its_first_load_has_progress_and_no_figures():
    loading = ModelStatus(name="new", replicas=[ReplicaStatus(state="starting", progress="convert 40%")])
    [model] = describe(Stats(models=[loading]))["controller"]["models"]
    assert (model["replicas"][0]["state"], model["replicas"][0]["progress"]) == ("starting", "convert 40%")
    assert (model["weights"], model["restarts"], model["wakes"]) == (None, None, None)


def test_failures_and_crashes_come_with_their_causes_and_without_the_admins_details():
    replica = ReplicaStatus(state="restarting", last_restart_cause="rank 0 died", ranks=[Process(node="private")])
    crashing = ModelStatus(name="m", model="/private", options='{"private": 1}', replicas=[replica])
    failure = LoadFailure(name="broken", model="/private", cause="it has no config.json")
    controller = describe(Stats(models=[crashing], restarts={"m": 3}, failures=[failure]))["controller"]
    [model] = controller["models"]
    assert (model["restarts"], model["replicas"][0]["last_restart_cause"]) == (3, "rank 0 died")
    assert controller["failures"] == [{"name": "broken", "base": "", "cause": "it has no config.json"}]
    assert "private" not in json.dumps(controller)


def test_a_model_that_the_gateway_cannot_use_does_not_pass_for_one_that_loads():
    stats = Stats(models=[ModelStatus(name="m"), ModelStatus(name="new")])
    unusable, loading = describe(stats, {"m": "it is damaged"})["controller"]["models"]
    assert (unusable["problem"], loading["problem"]) == ("the tokenizer of 'm' cannot be used: it is damaged", "")
