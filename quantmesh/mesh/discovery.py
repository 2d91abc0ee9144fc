"""Finds a running mesh: at a gateway's address, or through the Ray cluster that it runs on."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from quantmesh.mesh.admin import Endpoint, MeshAdmin, connect
from quantmesh_infer.control.ray import internals
from quantmesh_infer.control.ray.records import NAMESPACE
from quantmesh_protos import errors

T = TypeVar("T")

_CONNECT_SECONDS = 10


def cluster_address(address: str | None, ray_address: str | None) -> str | None:
    """Returns the Ray cluster to find the mesh on, unless a gateway is named. Ray sets RAY_ADDRESS in its jobs."""
    return None if address else ray_address or os.environ.get("RAY_ADDRESS")


@contextlib.asynccontextmanager
async def find_mesh(endpoint: Endpoint, ray_address: str | None) -> AsyncIterator[tuple[MeshAdmin, str | None]]:
    """Connects to a mesh. It also yields the mesh's secret, if it was found through Ray."""
    secret = None
    if cluster := cluster_address(endpoint.address, ray_address):
        async with ray_cluster(cluster):
            from quantmesh.mesh import services

            endpoint = await services.find_controller()
            secret = endpoint.key
    async with connect(endpoint) as mesh_admin:
        yield mesh_admin, secret


def call(endpoint: Endpoint, ray_address: str | None, method: Callable[[MeshAdmin], Awaitable[T]]) -> T:
    """Finds a mesh and calls one method of its `Admin`, for a command that has no event loop."""

    async def run() -> T:
        async with find_mesh(endpoint, ray_address) as (mesh_admin, _):
            return await method(mesh_admin)

    return asyncio.run(run())


@contextlib.asynccontextmanager
async def ray_cluster(address: str) -> AsyncIterator[None]:
    """Joins a cluster that is already running, and never starts one."""
    if address == "local" or "://" in address:
        raise errors.InvalidArgumentError(f"ray_address: give a running head's HOST:PORT, or auto, not {address!r}")
    if address != "auto":
        _check_reachable(address)
    os.environ.setdefault(internals.NO_SIGNAL_HANDLER_VARIABLE, "1")
    import ray

    try:
        # On another thread than the main one, Ray leaves the signal handlers alone.
        await asyncio.to_thread(
            ray.init, address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR
        )
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise errors.UnavailableError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails quickly if nothing listens there. Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise errors.UnavailableError(f"no Ray cluster answers at {address}: {error}") from None
