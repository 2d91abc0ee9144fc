"""The subcommands that start a mesh or change it. `app.py` says what each is for."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from quantmesh.cli.flags import (
    ImageFlag,
    JsonFlag,
    MaxTokensFlag,
    ModelArgument,
    SystemPromptFlag,
    TemperatureFlag,
    given_flags,
    pick,
    with_flags,
)
from quantmesh.mesh.guard_checks import mesh_options
from quantmesh_protos.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError
from quantmesh_protos.options import (
    DEFAULT_ADDRESS,
    MAX_REPLICAS,
    SCALING_OPTIONS,
    DeployOptions,
    MeshOptions,
    ModelOptions,
    StoreOptions,
)

if TYPE_CHECKING:
    from quantmesh.mesh.admin import MeshAdmin

T = TypeVar("T")

_Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:GRPC_PORT", help=f"A gateway of the mesh. Default: this Ray job's mesh, or {DEFAULT_ADDRESS}."
    ),
]
_CaFile = Annotated[
    str | None,
    typer.Option(
        envvar="QUANTMESH_SSL_CA_CERTS",
        help="Certificates to trust, for a gateway with TLS. An --address after https:// trusts the usual ones.",
    ),
]
# A command needs these mesh options in order to reach a running mesh.
_CONNECTION_OPTIONS = ("ray_address", "admin_key")
_SEVERAL = ("served_model_name", "api_key")
_TIMEOUT_HELP = "Seconds. Default: as the model was deployed."
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's served name.")]
_AdapterName = Annotated[str, typer.Argument(metavar="NAME", help="What requests call the adapter.")]
_Trust = Annotated[
    bool, typer.Option(help="Let deployments ask to run a checkpoint's own config and tokenizer classes.")
]


@with_flags(DeployOptions, MeshOptions, repeated=_SEVERAL)
def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help=ModelOptions.model_fields["model"].description)
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of several models, in place of MODEL.")] = None,
    **values: Any,
) -> None:
    if (model is None) == (config is None):
        context.fail("Give either MODEL or --config.")
    written = None
    folder = None
    if config is None:
        from quantmesh.mesh.folder_watch import WatchedFolder
        from quantmesh.mesh.model_folder import models_in

        options = pick(DeployOptions, values, model=model)
        mesh = mesh_options(given_flags(context, values))
        folder = WatchedFolder.open(options)
        models = folder.models if folder else models_in(options) or [options]
    else:
        from quantmesh.mesh.mesh_file import open_mesh_file

        flags = given_flags(context, values)
        for name in flags.keys() & DeployOptions.model_fields:
            raise InvalidArgumentError(f"with --config, {name} belongs in the file, under its model")
        models, mesh, written = open_mesh_file(config, flags)
    import uvloop

    from quantmesh.cli import serve
    from quantmesh_loader.sources.source import check_name

    if len(models) == 1:
        check_name(models[0].model)  # A typo should not wait for Ray to start.
    uvloop.run(serve.serve(models, mesh, written, folder, config))


@with_flags(DeployOptions, MeshOptions, repeated=_SEVERAL)
def deploy(
    context: typer.Context, model: ModelArgument, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any
) -> None:
    options = pick(DeployOptions, values, model=model)
    from quantmesh.mesh import discovery

    if cluster := discovery.cluster_address(address, values["ray_address"]):
        from quantmesh.mesh import on_cluster

        mesh = mesh_options(given_flags(context, values))
        return asyncio.run(on_cluster.deploy(cluster, options, mesh))
    startup_options = MeshOptions.model_fields.keys() - {"admin_key"}
    for name in startup_options & given_flags(context, values, variables=False).keys():
        raise InvalidArgumentError(
            f"{name} is for starting a mesh on a Ray cluster; a running one is named by --address"
        )
    _call(address, ssl_ca_certs, values, lambda running: running.deploy(options))
    print(f"Deployed {options.name}")


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def apply(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A mesh file, as for serve --config.")],
    dry_run: Annotated[bool, typer.Option(help="Only show what would change.")] = False,
    prune: Annotated[bool, typer.Option(help="Remove the models and adapters that the file does not list.")] = False,
    address: _Address = None,
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    from quantmesh.mesh import discovery, on_cluster
    from quantmesh.mesh.apply import WrittenOptions
    from quantmesh.mesh.apply import apply as apply_to
    from quantmesh.mesh.mesh_file import open_mesh_file

    flags = given_flags(context, values)
    models, mesh, written = open_mesh_file(file, flags, is_applied=True)
    in_file = WrittenOptions.of(written, written.model_fields_set)
    if cluster := discovery.cluster_address(address, mesh.ray_address):
        # This command may start the services, with its own flags and variables in place of the file's options.
        names = [name for name in written.model_fields_set if getattr(mesh, name) == getattr(written, name)]
        return asyncio.run(on_cluster.apply(cluster, models, mesh, WrittenOptions.of(written, names), prune, dry_run))

    def apply_with(admin_key: str | None) -> None:
        connection = {"admin_key": admin_key, "ray_address": mesh.ray_address}
        gateway = address or f"127.0.0.1:{mesh.grpc_port}"
        _call(gateway, ssl_ca_certs, connection, lambda running: apply_to(running, models, in_file, prune, dry_run))

    try:
        apply_with(mesh.admin_key)
    except UnauthenticatedError:
        if "admin_key" in flags or not mesh.admin_key:
            raise
        # The file's key may be a new one. The mesh's owner gets in without any, and hears that it needs a restart.
        apply_with(None)
    except UnavailableError as error:
        if address or "grpc_port" not in in_file.digests:
            raise
        raise UnavailableError(f"{error}. If the file's grpc_port is new, only a restart changes it") from None


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def scale(
    context: typer.Context,
    name: _Name,
    replicas: Annotated[
        int | None, typer.Option(min=0, max=MAX_REPLICAS, help="How many there should be. Alone, it ends autoscaling.")
    ] = None,
    min_replicas: Annotated[int | None, typer.Option(min=0, max=MAX_REPLICAS, help="0 lets it sleep.")] = None,
    max_replicas: Annotated[int | None, typer.Option(min=1, max=MAX_REPLICAS, help="The most, under load.")] = None,
    idle_timeout: Annotated[float | None, typer.Option(help=_TIMEOUT_HELP)] = None,
    placement_timeout: Annotated[float | None, typer.Option(help=_TIMEOUT_HELP)] = None,
    address: _Address = None,
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    changes = {option: context.params[option] for option in SCALING_OPTIONS if context.params[option] is not None}
    if not changes:
        context.fail("Give --replicas, --min-replicas, --max-replicas, --idle-timeout or --placement-timeout.")
    _call(address, ssl_ca_certs, values, lambda running: running.scale(name, changes))
    if min_replicas is not None or max_replicas is not None:
        print(f"{name} follows the demand")
    elif replicas is not None:
        print(f"{name} has {replicas} replica{'' if replicas == 1 else 's'}")
    else:
        print(f"{name} has its new {' and '.join(changes)}")


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def undeploy(name: _Name, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any) -> None:
    _call(address, ssl_ca_certs, values, lambda running: running.undeploy(name))
    print(f"Undeployed {name}")


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def load_adapter(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The served name of the model that it adapts.")],
    name: _AdapterName,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A PEFT folder, a GGUF file or a Hub id.")],
    address: _Address = None,
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    _call(address, ssl_ca_certs, values, lambda running: running.load_adapter(model, name, path))
    print(f"Loaded {name}")


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def unload_adapter(name: _AdapterName, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any) -> None:
    _call(address, ssl_ca_certs, values, lambda running: running.unload_adapter(name))
    print(f"Unloaded {name}")


@with_flags(MeshOptions, only=_CONNECTION_OPTIONS)
def status(
    address: _Address = None,
    ssl_ca_certs: _CaFile = None,
    as_json: JsonFlag = False,
    as_mesh_file: Annotated[
        bool, typer.Option("--mesh-file", help="Print a mesh file that starts what is running now.")
    ] = False,
    **values: Any,
) -> None:
    from google.protobuf.json_format import MessageToDict

    from quantmesh.cli import reports

    response = _call(address, ssl_ca_certs, values, lambda running: running.status())
    found = MessageToDict(response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    if as_mesh_file:
        from quantmesh.mesh.mesh_file_writer import write_mesh_file

        print(write_mesh_file(response, as_json), end="")
    elif as_json:
        print(json.dumps(found, indent=2))
    else:
        reports.print_status(found)


@with_flags(MeshOptions, only=("ray_address",))
def stop(**values: Any) -> None:
    from quantmesh.mesh import discovery, on_cluster

    cluster = discovery.cluster_address(None, values["ray_address"])
    if not cluster:
        raise InvalidArgumentError("stop is for a Ray job, or needs --ray-address; to end serve, send it SIGTERM")
    asyncio.run(on_cluster.stop(cluster))
    print("The mesh has stopped")


@with_flags(
    MeshOptions,
    only=tuple(MeshOptions.model_fields.keys() - {*StoreOptions.model_fields, "model_root"}),
    repeated=_SEVERAL,
)
def gateway(context: typer.Context, address: _Address = None, ssl_ca_certs: _CaFile = None, **values: Any) -> None:
    import uvloop

    from quantmesh.cli import serve
    from quantmesh.mesh import admin

    mesh = mesh_options(given_flags(context, values))
    uvloop.run(serve.gateway(mesh, admin.Endpoint(address, values["admin_key"], ssl_ca_certs)))


@with_flags(MeshOptions, only=("api_key",))
def chat(
    model: Annotated[str, typer.Option("--model", "--model-name", help="Default: the first that is served.")] = "",
    system_prompt: SystemPromptFlag = None,
    image: ImageFlag = None,
    temperature: TemperatureFlag = None,
    max_tokens: MaxTokensFlag = None,
    address: Annotated[str, typer.Option(metavar="HOST:GRPC_PORT", help="A gateway of the mesh.")] = DEFAULT_ADDRESS,
    ssl_ca_certs: _CaFile = None,
    **values: Any,
) -> None:
    from quantmesh.cli import chat
    from quantmesh_protos.v1.inference_pb2 import SamplingParams

    sampling = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    chat.chat(address, ssl_ca_certs, values["api_key"], model, sampling, system_prompt, image or ())


@with_flags(MeshOptions, only=(*StoreOptions.model_fields, "ray_address", "model_root"))
def controller(context: typer.Context, trust_remote_code: _Trust = False, **values: Any) -> None:
    mesh = mesh_options(given_flags(context, values))
    from quantmesh.mesh import on_cluster

    asyncio.run(on_cluster.start_controller(mesh, trust_remote_code))


@with_flags(MeshOptions, only=("host", "grpc_port", "store", "store_max_bytes"))
def loader(trust_remote_code: _Trust = False, **values: Any) -> None:
    from quantmesh.cli import serve

    asyncio.run(serve.loader(pick(MeshOptions, values), trust_remote_code))


def _call(
    address: str | None, ca_file: str | None, values: dict[str, Any], method: Callable[["MeshAdmin"], Awaitable[T]]
) -> T:
    """Finds the running mesh, and makes an Admin call on it."""
    from quantmesh.mesh import admin, discovery

    return discovery.call(admin.Endpoint(address, values["admin_key"], ca_file), values["ray_address"], method)
