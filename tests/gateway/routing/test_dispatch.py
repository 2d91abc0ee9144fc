"""Which replica gets a request. The workers are real, and so are the streams to them."""

import asyncio
import contextlib

from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Router
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_infer.worker.service import serve_worker
from quantmesh_protos.runtime import channels
from quantmesh_protos.v1 import controller_pb2, controller_pb2_grpc
from tests.support import loading, tiny


def test_a_request_goes_where_its_prefix_is_unless_that_is_far_busier(llama):
    addresses = []

    class Routes(controller_pb2_grpc.ControllerServicer):
        async def WatchRoutes(self, request, context):
            route = {"name": "m", "text_id": "t", "vocab_size": 323, "max_model_len": 1024, "wanted": 2}
            yield controller_pb2.Routes(routes=[route | {"replicas": addresses}])
            await asyncio.Future()

        async def GetText(self, request, context):
            with loading.entry(llama) as entry:
                return entry.manifest.text

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(2):
                addresses.append(
                    (await stack.enter_async_context(serve_worker(loading.engine(llama, threads=1), "127.0.0.1", "s")))[
                        0
                    ]
                )
            services = {
                controller_pb2.DESCRIPTOR: lambda s: controller_pb2_grpc.add_ControllerServicer_to_server(Routes(), s)
            }
            router = Router()
            router.follow(await stack.enter_async_context(channels.serve(services, "127.0.0.1", 0, None)), "s")
            stack.push_async_callback(router.close)
            await router.until_answering("m", 2)
            model, loads = router.find("m"), []
            for prompt in [tiny.TOKENS, tiny.TOKENS[::-1], *[[*tiny.TOKENS[::-1], 5]] * 6]:
                opened = Dispatcher(router, 100).generate(
                    model, GenerationRequest([prompt], {"max_tokens": 16}), 0, RequestRecord("", "")
                )
                await anext(await stack.enter_async_context(opened))  # it stays open
                loads.append([replica.load for replica in model.replicas])
            return loads

    assert asyncio.run(run()) == [[1, 0], [1, 1], [1, 2], [1, 3], [1, 4], [1, 5], [1, 6], [2, 6]]
