"""The subcommands that start a mesh or change it."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from quantmesh.flags import JsonFlag, ModelArgument, given_flags, pick, with_flags
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import MAX_REPLICAS, DeployOptions, MeshOptions, ModelOptions

app = typer.Typer()
store_app = typer.Typer(no_args_is_help=True, help="List or clear this machine's shard store.")

_Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:GRPC_PORT", help="A gateway of the mesh. Default: this Ray job's mesh, or 127.0.0.1:50051."
    ),
]
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's served name.")]
_Trust = Annotated[
    bool, typer.Option(help="Let deployments ask to run a checkpoint's own config and tokenizer classes.")
]


@app.command()
@with_flags(DeployOptions, MeshOptions)
def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help=ModelOptions.model_fields["model"].description)
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of several models, in place of MODEL.")] = None,
    **values: Any,
) -> None:
    """Run a whole mesh on this machine."""
    if (model is None) == (config is None):
        context.fail("Give either MODEL or --config.")
    if config is None:
        models, mesh = [pick(DeployOptions, values, model=model)], pick(MeshOptions, values)
    else:
        from quantmesh.mesh_file import read_mesh_file

        flags = given_flags(context, values)
        for name in flags.keys() & DeployOptions.model_fields:
            raise InvalidArgumentError(f"with --config, {name} belongs in the file, under its model")
        models, mesh = read_mesh_file(config, flags)
    import uvloop

    from quantmesh import serve
    from quantmesh_loader.source import check_name

    for each in models:
        check_name(each.model)  # a typo should not wait for Ray to start
    uvloop.run(serve.serve(models, mesh))


@app.command()
@with_flags(DeployOptions, MeshOptions)
def deploy(context: typer.Context, model: ModelArgument, address: _Address = None, **values: Any) -> None:
    """Add a model to a mesh, or replace the one of its name. On a Ray cluster, start whatever services are missing."""
    options, mesh = pick(DeployOptions, values, model=model), pick(MeshOptions, values)
    from quantmesh import admin

    async def on_cluster(cluster: str) -> None:
        from quantmesh.serve import print_addresses

        async with admin.ray_cluster(cluster):
            from quantmesh import actors

            controller = await actors.ensure_controller(mesh, allow_remote_code=False)
            gateway, addresses = await actors.ensure_gateway(mesh, controller)
            async with admin.connect(controller) as mesh_admin:
                await mesh_admin.deploy(options)
            await gateway.until_answering.remote(options.name)
        print(f"Deployed {options.name}")
        print_addresses(*addresses, options.name)

    if cluster := admin.cluster_address(address, mesh.ray_address):
        asyncio.run(on_cluster(cluster))
    else:
        for name in given_flags(context, values, variables=False).keys() & MeshOptions.model_fields:
            raise InvalidArgumentError(
                f"{name} is for starting a mesh on a Ray cluster; a running one is named by --address"
            )
        _call(address, None, "deploy", options)
        print(f"Deployed {options.name}")


@app.command()
@with_flags(MeshOptions, only=("ray_address",))
def scale(
    name: _Name,
    replicas: Annotated[int, typer.Option(min=0, max=MAX_REPLICAS, help="How many there should be.")],
    placement_timeout: Annotated[
        float | None, typer.Option(help="Seconds. Default: as the model was deployed.")
    ] = None,
    address: _Address = None,
    **values: Any,
) -> None:
    """Change a model's number of replicas. Surplus ones finish their requests first."""
    _call(address, values["ray_address"], "scale", name, replicas, placement_timeout)
    print(f"{name} has {replicas} replica{'' if replicas == 1 else 's'}")


@app.command()
@with_flags(MeshOptions, only=("ray_address",))
def undeploy(name: _Name, address: _Address = None, **values: Any) -> None:
    """Remove a model, once its requests have finished."""
    _call(address, values["ray_address"], "undeploy", name)
    print(f"Undeployed {name}")


@app.command()
@with_flags(MeshOptions, only=("ray_address",))
def status(address: _Address = None, as_json: JsonFlag = False, **values: Any) -> None:
    """Show each model's replicas and their ranks."""
    from google.protobuf.json_format import MessageToDict

    from quantmesh import reports

    response = _call(address, values["ray_address"], "status")
    found = MessageToDict(response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    print(json.dumps(found, indent=2)) if as_json else reports.print_status(found)


@app.command()
@with_flags(MeshOptions, only=("host", "port", "grpc_port", "ray_address"))
def gateway(address: _Address = None, **values: Any) -> None:
    """Run one more gateway for a mesh."""
    import uvloop

    from quantmesh import serve

    uvloop.run(serve.gateway(pick(MeshOptions, values), address))


@app.command()
@with_flags(MeshOptions, only=("store", "store_max_bytes", "ray_address"))
def controller(trust_remote_code: _Trust = False, **values: Any) -> None:
    """Start a Ray cluster's controller ahead of any deploy, to settle what its loaders may do."""
    mesh = pick(MeshOptions, values)
    from quantmesh import admin

    async def start() -> None:
        async with admin.ray_cluster(admin.cluster_address(None, mesh.ray_address) or "auto"):
            from quantmesh import actors

            print(f"Controller: {await actors.ensure_controller(mesh, trust_remote_code)}")

    asyncio.run(start())


@app.command()
@with_flags(MeshOptions, only=("host", "grpc_port", "store", "store_max_bytes"))
def loader(trust_remote_code: _Trust = False, **values: Any) -> None:
    """Run a loader alone, to fill this machine's store. A mesh starts its own."""
    from quantmesh import serve

    asyncio.run(serve.loader(pick(MeshOptions, values), trust_remote_code))


@store_app.command("ls")
@with_flags(MeshOptions, only=("store",))
def list_store(as_json: JsonFlag = False, **values: Any) -> None:
    """Show the entries, the most recently used first."""
    from quantmesh import reports
    from quantmesh_loader.store import Store

    entries = Store(values["store"]).describe()
    for entry in entries:
        entry["last_used"] = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(entry["last_used"]))
    print(json.dumps({"entries": entries}, indent=2)) if as_json else reports.print_store(entries)


@store_app.command()
@with_flags(MeshOptions, only=("store",))
def prune(**values: Any) -> None:
    """Remove every entry that nothing is using."""
    from quantmesh_loader.store import Store

    sizes = Store(values["store"]).prune()
    print(f"Removed {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes) / 1e6:,.1f} MB")


def _call(address: str | None, ray_address: str | None, method: str, *arguments: Any) -> Any:
    from quantmesh import admin

    async def call() -> Any:
        async with admin.find_mesh(address, ray_address) as mesh_admin:
            return await getattr(mesh_admin, method)(*arguments)

    return asyncio.run(call())
