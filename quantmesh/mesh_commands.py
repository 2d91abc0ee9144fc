"""The subcommands that start a mesh or change it."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from quantmesh.flags import JsonFlag, ModelArgument, given_flags, pick, with_flags
from quantmesh_protos import keys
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
_CaFile = Annotated[
    str | None,
    typer.Option(
        envvar="QUANTMESH_SSL_CA_CERTS",
        help="Certificates to trust, for a gateway with TLS. An --address after https:// trusts the usual ones.",
    ),
]
_FINDING = ("ray_address", "admin_key")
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
def deploy(
    context: typer.Context, model: ModelArgument, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any
) -> None:
    """Add a model to a mesh, or replace the one of its name. On a Ray cluster, start whatever services are missing."""
    options, mesh = pick(DeployOptions, values, model=model), pick(MeshOptions, values)
    from quantmesh import admin

    async def on_cluster(cluster: str) -> None:
        from quantmesh.serve import print_addresses

        async with admin.ray_cluster(cluster):
            from quantmesh import actors

            controller = await actors.ensure_controller(mesh, keys.mesh_secret(), allow_remote_code=False)
            gateway, addresses = await actors.ensure_gateway(mesh, controller)
            async with admin.connect(controller) as mesh_admin:
                await mesh_admin.deploy(options)
            await gateway.until_answering.remote(options.name)
        print(f"Deployed {options.name}")
        print_addresses(*addresses, options.name, mesh)

    if cluster := admin.cluster_address(address, mesh.ray_address):
        asyncio.run(on_cluster(cluster))
    else:
        for name in given_flags(context, values, variables=False).keys() & MeshOptions.model_fields.keys() - {
            "admin_key"
        }:
            raise InvalidArgumentError(
                f"{name} is for starting a mesh on a Ray cluster; a running one is named by --address"
            )
        _call(address, ssl_ca_certs, values, "deploy", options)
        print(f"Deployed {options.name}")


@app.command()
@with_flags(MeshOptions, only=_FINDING)
def scale(
    name: _Name,
    replicas: Annotated[int, typer.Option(min=0, max=MAX_REPLICAS, help="How many there should be.")],
    placement_timeout: Annotated[
        float | None, typer.Option(help="Seconds. Default: as the model was deployed.")
    ] = None,
    address: _Address = None,
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    """Change a model's number of replicas. Surplus ones finish their requests first."""
    _call(address, ssl_ca_certs, values, "scale", name, replicas, placement_timeout)
    print(f"{name} has {replicas} replica{'' if replicas == 1 else 's'}")


@app.command()
@with_flags(MeshOptions, only=_FINDING)
def undeploy(name: _Name, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any) -> None:
    """Remove a model, once its requests have finished."""
    _call(address, ssl_ca_certs, values, "undeploy", name)
    print(f"Undeployed {name}")


@app.command()
@with_flags(MeshOptions, only=_FINDING)
def status(address: _Address = None, ssl_ca_certs: _CaFile = None, as_json: JsonFlag = False, **values: Any) -> None:
    """Show each model's replicas and their ranks."""
    from google.protobuf.json_format import MessageToDict

    from quantmesh import reports

    response = _call(address, ssl_ca_certs, values, "status")
    found = MessageToDict(response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    print(json.dumps(found, indent=2)) if as_json else reports.print_status(found)


@app.command()
@with_flags(MeshOptions, only=tuple(MeshOptions.model_fields.keys() - {"store", "store_max_bytes", "model_root"}))
def gateway(address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any) -> None:
    """Run one more gateway for a mesh."""
    import uvloop

    from quantmesh import admin, serve

    uvloop.run(serve.gateway(pick(MeshOptions, values), admin.Endpoint(address, values["admin_key"], ssl_ca_certs)))


@app.command()
@with_flags(MeshOptions, only=("api_key",))
def chat(
    model: Annotated[str, typer.Option("--model", "--model-name", help="Default: the first that is served.")] = "",
    system_prompt: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="For each reply.")] = None,
    address: Annotated[str, typer.Option(metavar="HOST:GRPC_PORT", help="A gateway of the mesh.")] = "127.0.0.1:50051",
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    """Talk to a served model in the terminal, and see its tokens per second."""
    from quantmesh.chat import converse
    from quantmesh_protos.v1 import inference_pb2 as pb

    request = pb.ChatRequest(model=model, sampling=pb.SamplingParams(temperature=temperature, max_tokens=max_tokens))
    if system_prompt:
        request.messages.add(role="system", content=system_prompt)
    converse(address, ssl_ca_certs, values["api_key"], request)


@app.command()
@with_flags(MeshOptions, only=("store", "store_max_bytes", "ray_address", "model_root"))
def controller(trust_remote_code: _Trust = False, **values: Any) -> None:
    """Start a Ray cluster's controller ahead of any deploy, to settle what its loaders may do."""
    mesh = pick(MeshOptions, values)
    from quantmesh import admin

    async def start() -> None:
        async with admin.ray_cluster(admin.cluster_address(None, mesh.ray_address) or "auto"):
            from quantmesh import actors

            started = await actors.ensure_controller(mesh, keys.mesh_secret(), trust_remote_code)
            print(f"Controller: {started.address}")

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


def _call(address: str | None, ca_file: str | None, values: dict[str, Any], method: str, *arguments: Any) -> Any:
    from quantmesh import admin

    async def call() -> Any:
        async with admin.find_mesh(admin.Endpoint(address, values["admin_key"], ca_file), values["ray_address"]) as (
            mesh_admin,
            _,
        ):
            return await getattr(mesh_admin, method)(*arguments)

    return asyncio.run(call())
