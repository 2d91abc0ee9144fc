"""What a node that is short of memory gives up. The deployments are real, and have stand-ins for replicas."""

import asyncio
from types import SimpleNamespace

from quantmesh_infer.control import autoscaler
from quantmesh_infer.control.deployment import Deployment
from quantmesh_protos.options import DeployOptions


def test_the_least_recently_used_idle_model_sleeps_and_then_its_entry_goes(monkeypatch):
    monkeypatch.setattr(autoscaler, "_RELIEF_SECONDS", 0)
    steps = []

    async def resize(deployment, count):
        steps.append(f"{deployment.options.name} to {count}")
        deployment.replicas.clear()

    async def evict(node, path):
        steps.append(f"evict {path}")

    async def run():
        (started := asyncio.Future()).set_result(None)
        serving = {}
        for name, least in (("fixed", None), ("busy", 0), ("new", 0), ("old", 0)):
            replica = SimpleNamespace(started=True, first_start=started, nodes=lambda: {"node"})
            options = DeployOptions(model=name, min_replicas=least)
            serving[name] = Deployment(options, entries={"node": name}, replicas=[replica])
        scaler = autoscaler.Autoscaler(serving, resize, SimpleNamespace(evict_from_memory=evict))
        for demand in ({"busy": 1, "new": 1}, {"busy": 1}):
            scaler.report("gateway", demand)
        for _ in range(6):
            scaler.relieve("node")
            await asyncio.sleep(0.01)

    asyncio.run(run())
    assert steps == ["old to 0", "new to 0", "evict old", "evict new"]
