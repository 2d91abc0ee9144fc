"""The control plane: it decides which replicas should run, and keeps them running.

Each part imports only the ones below it.

    admin_service, controller_service   The gRPC services, for operators and for gateways.
    controller                          Deploys, scales and removes models, and saves each change.
    adapters                            Loads and unloads LoRA adapters on running models.
    autoscaler, shares                  Decide how many replicas there are, and how much of a node each gets.
    replicas/                           Starts, watches and restarts the replicas.
    registry, deployment, replica       The state that all of those work on.
    ray/                                All that touches Ray.

Background tasks run under `tasks.supervise`, which logs a failure and starts the task again.
"""
