"""What `deploy`, `apply` and `controller` start on a running Ray cluster. It outlives the command."""

from collections.abc import Mapping, Sequence

from quantmesh.cli.serve import print_addresses
from quantmesh.mesh import admin, discovery
from quantmesh.mesh.apply import apply as apply_to
from quantmesh_protos.errors import UnavailableError
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import keys


async def deploy(cluster: str, options: DeployOptions, mesh: MeshOptions) -> None:
    async with discovery.ray_cluster(cluster):
        from quantmesh.mesh import actors  # after Ray's settings are made

        controller = await actors.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code=False)
        gateway, addresses = await actors.ensure_gateway(mesh, controller)
        async with admin.connect(controller) as mesh_admin:
            await mesh_admin.deploy(options)
        await gateway.until_answering.remote(options.name)
    print(f"Deployed {options.name}")
    print_addresses(*addresses, options.name, mesh)


async def apply(
    cluster: str,
    models: Sequence[DeployOptions],
    mesh: MeshOptions,
    written: Mapping[str, str],
    prune: bool,
    dry_run: bool,
) -> None:
    async with discovery.ray_cluster(cluster):
        from quantmesh.mesh import actors
        from quantmesh_infer.control import mesh_settings

        if dry_run:
            try:
                controller = await actors.find_controller()
            except UnavailableError:
                return await apply_to(None, models, written, prune, dry_run)
        else:
            controller = await actors.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code=False)
        async with admin.connect(controller) as mesh_admin:
            # While `serve` runs, the file describes its gateway, and no second one may open beside that.
            if dry_run or (mesh_settings.is_gateway_in_serve() and (await mesh_admin.status()).gateways):
                return await apply_to(mesh_admin, models, written, prune, dry_run)
            gateway, addresses = await actors.ensure_gateway(mesh, controller)
            await apply_to(mesh_admin, models, written, prune, dry_run)
        for model in models:
            await gateway.until_answering.remote(model.name)
        print_addresses(*addresses, None, mesh)


async def start_controller(mesh: MeshOptions, allow_remote_code: bool) -> None:
    async with discovery.ray_cluster(discovery.cluster_address(None, mesh.ray_address) or "auto"):
        from quantmesh.mesh import actors

        started = await actors.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code)
        print(f"Controller: {started.address}")
