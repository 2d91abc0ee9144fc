"""What a node that is short of memory gives up. The deployments and replicas are real, but have no workers."""

import asyncio
from types import SimpleNamespace

from quantmesh_infer.control import autoscaler
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.worker.messages import RankInfo
from quantmesh_infer.worker.process import ProcessInfo
from quantmesh_protos.options import DeployOptions


def running_replica():
    replica = Replica.create("deployment", uses_gpu=False, has_caller=False)
    replica.started = RankInfo("127.0.0.1:1", vocab_size=8, max_model_len=8, kernels="", notices=[])
    replica.processes = [ProcessInfo(pid=1, node_id="node", host="127.0.0.1", stderr="", oom_kills=0)]
    return replica


def test_the_least_recently_used_idle_model_sleeps_and_then_its_entry_goes(monkeypatch):
    monkeypatch.setattr(autoscaler, "_MEMORY_SETTLE_SECONDS", 0)
    steps = []

    async def resize(deployment, count):
        steps.append(f"{deployment.options.name} to {count}")
        deployment.replicas.clear()

    async def evict(node, path):
        steps.append(f"evict {path}")

    async def run():
        serving = {}
        for name, min_replicas in (("fixed", None), ("busy", 0), ("new", 0), ("old", 0)):
            replica = running_replica()
            options = DeployOptions(model=name, min_replicas=min_replicas)
            serving[name] = Deployment(options, entries={"node": name}, replicas=[replica])
        scaler = autoscaler.Autoscaler(serving, resize, SimpleNamespace(evict_from_memory=evict))
        for demand in ({"busy": 1, "new": 1}, {"busy": 1}):
            scaler.report("gateway", demand)
        for _ in range(6):
            scaler.free_memory("node")
            await asyncio.sleep(0.01)

    asyncio.run(run())
    assert steps == ["old to 0", "new to 0", "evict old", "evict new"]
