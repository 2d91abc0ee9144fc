"""The Loader service, over gRPC."""

import asyncio
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from quantmesh_loader import job
from quantmesh_loader.entries.store import Store
from quantmesh_loader.service import serve_loader
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import retry
from quantmesh_protos.runtime.channels import open_async_channel
from quantmesh_protos.runtime.keys import bearing, mesh_secret
from quantmesh_protos.v1.loader_pb2 import LoadRequest
from quantmesh_protos.v1.loader_pb2_grpc import LoaderStub
from tests.support.loading import is_held
from tests.support.server import command


def with_loader(store, use):
    async def run():
        async with serve_loader(mesh_secret(), str(store)) as address, open_async_channel(address) as channel:
            await use(channel)

    asyncio.run(run())


async def load(channel, model):
    request = LoadRequest(options=ModelOptions(model=model).model_dump_json())
    call = LoaderStub(channel).Load(request, metadata=bearing(mesh_secret()))
    events = []
    while not events or not events[-1].HasField("loaded"):
        events.append(await call.read())
    return call, [event.progress for event in events if event.HasField("progress")], events[-1].loaded


def test_a_load_reports_progress_and_holds_its_entry_until_it_is_cancelled(llama, tmp_path):
    async def use(channel):
        others = set(psutil.Process().children())
        call, progress, loaded = await load(channel, llama)
        assert {step.stage for step in progress} == {"convert"}
        assert progress[-1].done_bytes == progress[-1].total_bytes == (Path(loaded.path) / "rank-0.bin").stat().st_size
        assert not loaded.reused
        assert is_held(loaded.path)
        call.cancel()
        assert await retry.wait_until(lambda: set(psutil.Process().children()) <= others, delay=0.02, timeout=30)
        assert not is_held(loaded.path)

        call, progress, again = await load(channel, llama)
        assert (progress, again.path, again.reused) == ([], loaded.path, True)
        assert is_held(loaded.path)
        call.cancel()
        assert await retry.wait_until(lambda: not is_held(loaded.path), delay=0.02, timeout=30)

    with_loader(tmp_path, use)


def test_a_load_that_waits_sends_heartbeats_and_a_version_reaches_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_POLL_SECONDS", 0.05)

    async def use(channel):
        request = LoadRequest(options=ModelOptions(model=llama).model_dump_json())
        with Store(str(tmp_path)).locked():
            call = LoaderStub(channel).Load(request, metadata=bearing(mesh_secret()))
            assert [(await call.read()).WhichOneof("event") for _ in range(2)] == [None, None]
        while not (await call.read()).HasField("loaded"):
            pass
        request.version = "another"
        with pytest.raises(grpc.RpcError, match="has changed since it was deployed") as caught:
            await anext(
                event
                async for event in LoaderStub(channel).Load(request, metadata=bearing(mesh_secret()))
                if event.HasField("loaded")
            )
        assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION

    with_loader(tmp_path, use)


def test_the_loader_command_serves_alone(llama, tmp_path):
    async def use(address):
        async with open_async_channel(address) as channel:
            return (await load(channel, llama))[2].path

    with subprocess.Popen(
        command("loader", "--grpc-port", 0, "--store", tmp_path), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert Path(asyncio.run(use(process.stdout.readline().split()[1]))).parent == tmp_path
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_failed_load_has_a_status_and_the_service_goes_on(tmp_path):
    async def use(channel):
        (tmp_path / "text.gguf").write_text("hello")
        for name, code in [("absent.gguf", grpc.StatusCode.NOT_FOUND), ("text.gguf", grpc.StatusCode.INVALID_ARGUMENT)]:
            with pytest.raises(grpc.RpcError, match=name) as caught:
                await load(channel, tmp_path / name)
            assert caught.value.code() == code
        request = health_pb2.HealthCheckRequest(service="quantmesh.v1.Loader")
        assert (
            await health_pb2_grpc.HealthStub(channel).Check(request)
        ).status == health_pb2.HealthCheckResponse.SERVING

    with_loader(tmp_path / "store", use)
