"""Who may call `Admin`, and which files they may name. A stand-in controller says which root it would hold them to."""

import asyncio
import contextlib
import functools
import os
import socket

import grpc
import pytest
from anyio.from_thread import start_blocking_portal

from quantmesh import QuantmeshError
from quantmesh.mesh import admin
from quantmesh_gateway.api.access import identify_admin
from quantmesh_gateway.api.server import serve_gateway
from quantmesh_gateway.routing.accepted_keys import AcceptedKeys
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_loader.sources.model_root import check_path, check_within
from quantmesh_protos.options import MeshOptions, ModelOptions
from quantmesh_protos.runtime import channels, guards, keys
from quantmesh_protos.runtime.local_users import socket_users
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc, controller_pb2, controller_pb2_grpc

NOBODY = 65534
ANY_FILE = ""
NO_FILES = keys.NO_FILES
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="making a socket for another user needs root")


def socket_of(user):
    """The kernel counts a socket as its owner's, so no process of that user is needed."""
    made = socket.socket()
    os.fchown(made.fileno(), user, -1)
    return made


class Controller:
    def __init__(self, model_root):
        self.model_root = model_root
        self.roots = []

    async def Undeploy(self, request, context):
        self.roots.append(keys.model_root_for(tuple(context.invocation_metadata()), self.model_root))
        return pb.UndeployResponse()

    async def Status(self, request, context):
        return pb.StatusResponse(models=[{"name": "m", "options": "{}"}])

    async def WatchRoutes(self, request, context):
        yield controller_pb2.Routes()

    def __getattr__(self, name):
        return self.Undeploy


@contextlib.asynccontextmanager
async def gateway_and_controller(options):
    controller = Controller(options.get("model_root", ""))
    services = {
        pb.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, controller),
        controller_pb2.DESCRIPTOR: functools.partial(controller_pb2_grpc.add_ControllerServicer_to_server, controller),
    }
    async with (
        guards.serve_to_mesh(services, "127.0.0.1", 0, keys.mesh_secret()) as controller_address,
        serve_gateway(MeshOptions(port=0, grpc_port=0, **options)) as gateway,
    ):
        gateway.router.secret = keys.mesh_secret()
        gateway.router.controller = channels.open_mesh_channel(controller_address, keys.mesh_secret())
        yield gateway, controller


@pytest.fixture(scope="module")
def with_mesh():
    """Gives a function that calls `use(address)` on a mesh with some options. Tests with the same ones share it.

    The function gives what `use` returns, or else the model root of the call that it made, or else the call's status.
    """
    with start_blocking_portal() as portal, contextlib.ExitStack() as meshes:

        @functools.cache
        def open_mesh(**options):
            return meshes.enter_context(portal.wrap_async_context_manager(gateway_and_controller(options)))

        def call(use, **options):
            gateway, controller = open_mesh(**options)
            controller.roots.clear()
            try:
                return portal.call(use, gateway.grpc_address) or controller.roots.pop()
            except grpc.RpcError as error:
                return error.code().name

        yield call


def program(*metadata):
    """Makes a call as a program with generated stubs does."""

    async def use(address):
        async with channels.open_async_channel(address) as channel:
            await admin_pb2_grpc.AdminStub(channel).Undeploy(pb.UndeployRequest(), metadata=metadata)

    return use


def command(key=None):
    """Makes a call as the quantmesh command does."""

    async def use(address):
        async with admin.connect(admin.Endpoint(address, key)) as mesh:
            await mesh.undeploy("m")

    return use


def as_another_user(use):
    """Passes the caller's connection on from a socket that is another user's."""

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def relayed(address):
        async def relay(reader, writer):
            far = socket_of(NOBODY)
            far.connect(channels.split_address(address))
            far_reader, far_writer = await asyncio.open_connection(sock=far)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
            return await use(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")

    return relayed


@pytest.mark.parametrize(
    ("options", "metadata", "outcome"),
    [
        ({}, (), ANY_FILE),
        ({}, [("x-forwarded-for", "192.0.2.1")], "PERMISSION_DENIED"),
        ({"admin_key": "admin"}, (), "UNAUTHENTICATED"),
        ({"admin_key": "admin"}, keys.bearing("admin"), ANY_FILE),
        ({"admin_key": "admin"}, [(keys.OWNER_HEADER, "guessed")], "UNAUTHENTICATED"),
        ({"admin_key": "admin", "api_key": "api"}, keys.bearing("api"), "UNAUTHENTICATED"),
        ({"api_key": "api"}, (), "PERMISSION_DENIED"),
        ({"api_key": "api"}, keys.bearing("api"), "PERMISSION_DENIED"),
    ],
)
def test_once_a_key_is_set_loopback_is_not_enough(with_mesh, options, metadata, outcome):
    assert with_mesh(program(*metadata), **options) == outcome


@pytest.mark.parametrize("options", [{}, {"api_key": "api"}, {"admin_key": "admin"}])
def test_the_owners_commands_need_no_key(with_mesh, options):
    assert with_mesh(command(), **options) == ANY_FILE


def test_a_wrong_key_is_refused_even_from_the_owner(with_mesh):
    with pytest.raises(QuantmeshError, match="admin key is missing or wrong"):
        with_mesh(command("wrong"), admin_key="admin")


@as_root
@pytest.mark.parametrize(
    ("options", "key", "outcome"),
    [
        ({}, None, "PERMISSION_DENIED"),
        ({"model_root": "/models"}, None, "/models"),
        ({"admin_key": "admin"}, "admin", NO_FILES),
        ({"admin_key": "admin", "model_root": "/models"}, "admin", "/models"),
    ],
)
def test_another_user_gets_only_the_files_of_the_model_root(with_mesh, options, key, outcome):
    assert with_mesh(as_another_user(program(*keys.bearing(key))), **options) == outcome


@as_root
def test_another_user_sees_the_status_of_a_keyless_mesh_without_its_options(with_mesh):
    async def status(address):
        async with admin.connect(admin.Endpoint(address)) as mesh:
            return [(model.name, model.options) for model in (await mesh.status()).models]

    assert with_mesh(status) == [("m", "{}")]
    assert with_mesh(as_another_user(status)) == [("m", "")]


@as_root
def test_the_owners_token_goes_to_no_other_users_port_and_to_no_other_machine():
    for user, is_sent in ((os.geteuid(), True), (NOBODY, False)):
        with socket_of(user) as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            port = listener.getsockname()[1]
            assert bool(admin.owner_proof(f"127.0.0.1:{port}")) == is_sent
            assert not admin.owner_proof(f"https://mesh.example:{port}")


def test_a_socket_that_was_closed_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as caller:
            ports = caller.getsockname()[1], listener.getsockname()[1]
            assert socket_users(*ports) == {os.geteuid()}
        assert socket_users(*ports) == {None}


def test_from_another_machine_only_the_admin_key_counts():
    token = {keys.OWNER_HEADER: keys.owner_token("secret", 50051), "authorization": "Bearer "}
    assert identify_admin(MeshOptions(), False, 50051, "secret", "ipv6:%5B::ffff:127.0.0.1%5D:5", token).name == "OWNER"
    with pytest.raises(QuantmeshError, match="unless the gateway has an --admin-key"):
        identify_admin(MeshOptions(), False, 50051, "secret", "ipv4:192.0.2.1:5", token)


def test_without_a_root_every_option_that_names_a_file_is_refused_whether_or_not_it_exists(tmp_path):
    (tmp_path / "private").write_text("{{ private }}")
    for file in (str(tmp_path / "private"), str(tmp_path / "absent"), os.devnull):
        named = [{option: file} for option in ("model", "tokenizer", "chat_template")]
        for options in (*named, {"quant_kwargs": {"calibration": file}}, {"speculative_config": {"model": file}}):
            with pytest.raises(QuantmeshError, match="only the mesh's owner may load local files"):
                check_within(ModelOptions(**{"model": "owner/model"} | options), NO_FILES)
        with pytest.raises(QuantmeshError, match="only the mesh's owner may load local files"):
            check_path("adapter", file, NO_FILES)
    check_within(ModelOptions(model="owner/model", chat_template="{{ messages }}", revision="refs/pr/1"), NO_FILES)


@pytest.mark.parametrize(
    "options",
    [{"trust_remote_code": True}, {"revision": "../../token"}, {"engine_kwargs": {"seed": 1}, "engine": "vllm"}],
)
def test_a_bounded_caller_has_no_other_way_to_a_file(tmp_path, options):
    with pytest.raises(QuantmeshError, match=f"^{next(iter(options))}: "):
        check_within(ModelOptions(model="owner/model", **options), str(tmp_path))


def test_callers_are_told_apart_by_the_key_that_admitted_them():
    def digest(accepted, key):
        record = RequestRecord("id", "route")
        AcceptedKeys(accepted).identify(record, f"Bearer {key}")
        return record.key_digest

    accepted = {"ann": "first", "bob": "second"}
    assert len({digest(accepted, "first"), digest(accepted, "second"), ""}) == 3
    assert digest(None, "first") == ""
