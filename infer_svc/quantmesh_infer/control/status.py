"""Describes the models and the failures of a mesh, for `status` and for the gateways' page."""

import json

from quantmesh_infer.control.controller import Controller
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.worker.process import ProcessInfo
from quantmesh_protos.v1.admin_pb2 import LoadFailure, ModelStatus, Process, ReplicaStatus


def describe_models(controller: Controller) -> list[ModelStatus]:
    """Lists the models that are served, starting or draining."""
    models: dict[str, ModelStatus] = {}
    for name, deployment in (*controller.models.serving.items(), *controller.models.pending.items()):
        model = models.setdefault(name, ModelStatus(name=name, model=deployment.options.model))
        model.replicas.extend(map(_describe_replica, deployment.replicas))
    for name, deployment in controller.models.serving.items():
        paths = {adapter.name: adapter.path for adapter in deployment.served_adapters.values()}
        model = models[name]
        model.asleep = deployment.is_asleep
        model.options = json.dumps(deployment.asked | {"lora_modules": paths or None})
        model.adapters.update(paths)
        model.problem = "" if deployment.replicas else deployment.last_problem
    for replica, name in controller.replicas.draining.items():
        if replica.started:
            models.setdefault(name, ModelStatus(name=name)).replicas.append(_describe_replica(replica))
    return list(models.values())


def describe_failures(controller: Controller) -> list[LoadFailure]:
    """Lists the deploys that failed, and then the adapters that could not be loaded again."""
    return controller.models.failures.describe() + [
        LoadFailure(name=adapter.name, model=adapter.path, cause=adapter.problem, base=name)
        for name, deployment in controller.models.serving.items()
        for adapter in deployment.served_adapters.values()
        if adapter.problem
    ]


def describe_process(process: ProcessInfo) -> Process:
    return Process(pid=process.pid, node=process.host)


def _describe_replica(replica: Replica) -> ReplicaStatus:
    return ReplicaStatus(
        state=replica.state,
        ranks=map(describe_process, replica.processes),
        restarts=replica.restarts,
        problem=replica.problem,
        last_restart_cause=replica.last_restart_cause,
        progress=replica.load_progress,
        kernels=replica.started.kernels if replica.started else "",
    )
