"""What `deploy`, `apply` and `controller` start on a running Ray cluster. It outlives the command, until `stop`.

Each function imports `services` only once it has joined the cluster, because that import makes Ray read its settings.
"""

import asyncio
from collections.abc import Sequence

from quantmesh.mesh import admin, discovery
from quantmesh.mesh.apply import WrittenOptions
from quantmesh.mesh.apply import apply as apply_to
from quantmesh.mesh.gateways import print_addresses
from quantmesh_infer.control import mesh_settings
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import keys


async def deploy(cluster: str, options: DeployOptions, mesh: MeshOptions) -> None:
    async with discovery.ray_cluster(cluster):
        from quantmesh.mesh import services

        controller = await services.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code=False)
        gateway = await services.ensure_gateway(mesh, controller)
        async with admin.connect(controller) as mesh_admin:
            await mesh_admin.deploy(options)
        await gateway.until_answering(options.name)
    print(f"Deployed {options.name}")
    print_addresses(gateway.addresses, mesh, options.name)


async def apply(
    cluster: str,
    models: Sequence[DeployOptions],
    mesh: MeshOptions,
    written: WrittenOptions,
    prune: bool,
    dry_run: bool,
) -> None:
    """Applies a mesh file, and first starts any service that is missing."""
    async with discovery.ray_cluster(cluster):
        from quantmesh.mesh import services

        if dry_run:
            try:
                controller = await services.find_controller()
            except UnavailableError:
                await apply_to(None, models, written, prune, dry_run)
                return
        else:
            controller = await services.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code=False)

        gateway = None
        async with admin.connect(controller) as mesh_admin:
            # While `serve` runs, the file describes its gateway, and no second one may open beside that.
            if not dry_run and not await _is_serve_running(mesh_admin):
                gateway = await services.ensure_gateway(mesh, controller, replaces_keys=bool(written.api_keys))
            await apply_to(mesh_admin, models, written, prune, dry_run)
        if gateway:
            for model in models:
                await gateway.until_answering(model.name)
            print_addresses(gateway.addresses, mesh)


async def start_controller(mesh: MeshOptions, allow_remote_code: bool) -> None:
    async with discovery.ray_cluster(discovery.cluster_address(None, mesh.ray_address) or "auto"):
        from quantmesh.mesh import services

        controller = await services.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code)
        print(f"Controller: {controller.address}")


async def stop(cluster: str) -> None:
    """Lets the open requests finish, and then ends all of the mesh's processes."""
    async with discovery.ray_cluster(cluster):
        from quantmesh.mesh import actors, services
        from quantmesh_infer.control.teardown import remove_mesh

        async with admin.connect(await services.find_controller()) as mesh_admin:
            if await _is_serve_running(mesh_admin):
                raise QuantmeshError("quantmesh serve runs this mesh; send that SIGTERM first")
            served = [model.name for model in (await mesh_admin.status()).models if model.options]
            await asyncio.gather(*map(mesh_admin.undeploy, served))
        await services.drain_gateway()
        remove_mesh([actors.CONTROLLER, actors.GATEWAY])


async def _is_serve_running(mesh_admin: admin.MeshAdmin) -> bool:
    return mesh_settings.is_gateway_in_serve() and (await mesh_admin.status()).gateways > 0
