"""A gateway's connection to a replica that never answers its questions."""

import asyncio
import contextlib

import pytest

from quantmesh_gateway.routing.connection import ReplicaConnection
from quantmesh_gateway.routing.crash_history import RecentLosses
from quantmesh_protos.runtime import channels
from quantmesh_protos.v1 import worker_pb2, worker_pb2_grpc


class SilentWorker(worker_pb2_grpc.WorkerServicer):
    def __init__(self):
        self.questions = asyncio.Queue()

    async def Run(self, commands, context):
        await context.send_initial_metadata(())
        await asyncio.Future()

    async def GetLoad(self, request, context):
        self.questions.put_nowait(request)
        await asyncio.Future()

    CountCached = GetLoad


@contextlib.asynccontextmanager
async def open_questions(losses=None):
    worker = SilentWorker()
    services = {worker_pb2.DESCRIPTOR: lambda server: worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)}
    async with channels.serve(services, "127.0.0.1", 0, None) as address:
        changed = asyncio.Event()
        replica = ReplicaConnection(address, "secret", changed.set, losses or RecentLosses())
        await changed.wait()
        questions = [replica.ask_load(600), replica.ask_cached(worker_pb2.Group(), 600)]
        asking = [asyncio.create_task(question) for question in questions]
        await worker.questions.get()
        await worker.questions.get()
        yield replica, asking


def test_a_replica_that_is_retired_while_it_is_asked_has_no_answer():
    async def retire():
        async with open_questions() as (replica, asking):
            replica.retire()
            return await asyncio.gather(*asking)

    assert asyncio.run(retire()) == [None, 0]


def test_whoever_asks_can_still_be_cancelled():
    async def cancel():
        async with open_questions() as (_, asking):
            asking[0].cancel()
            await asking[0]

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())


@pytest.mark.parametrize("is_retired", [False, True])
def test_a_replica_counts_as_lost_only_if_its_stream_breaks(is_retired):
    losses = RecentLosses()

    async def end():
        async with open_questions(losses) as (replica, _):
            if is_retired:
                replica.retire()
                await asyncio.wait([replica.task])
        while replica.ready:
            await asyncio.sleep(0.01)

    asyncio.run(end())
    assert losses.count() == (not is_retired)
