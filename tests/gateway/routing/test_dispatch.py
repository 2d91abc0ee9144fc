"""Which replica gets a request. The workers are real, and so are the streams to them."""

import asyncio
import contextlib
import functools

from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Router
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_infer.worker.service import serve_worker
from quantmesh_protos.runtime import channels
from quantmesh_protos.v1 import controller_pb2, controller_pb2_grpc
from tests.support import loading, tiny


class Controller(controller_pb2_grpc.ControllerServicer):
    """Routes one model to some replicas."""

    def __init__(self, text, replicas):
        self._text = text
        self._replicas = replicas

    async def WatchRoutes(self, request, context):
        route = {"name": "m", "text_id": "t", "vocab_size": 323, "max_model_len": 1024, "wanted": 2}
        yield controller_pb2.Routes(routes=[route | {"replicas": self._replicas}])
        await asyncio.Future()

    async def GetText(self, request, context):
        return self._text


async def router_with_two_replicas(stack, folder):
    replicas = []
    for _ in range(2):
        address, _ = await stack.enter_async_context(serve_worker(loading.engine(folder, threads=1), "127.0.0.1", "s"))
        replicas.append(address)
    with loading.entry(folder) as entry:
        controller = Controller(entry.manifest.text, replicas)
    register = functools.partial(controller_pb2_grpc.add_ControllerServicer_to_server, controller)
    serving = channels.serve({controller_pb2.DESCRIPTOR: register}, "127.0.0.1", 0, None)
    router = Router()
    router.follow(await stack.enter_async_context(serving), "s")
    stack.push_async_callback(router.close)
    await router.until_answering("m", 2)
    return router


def test_catching_up_waits_for_the_tokenizer_of_a_replaced_model(llama):
    class Replacing(Controller):
        def __init__(self, text):
            super().__init__(text, [])
            self.replaced = asyncio.Event()

        async def WatchRoutes(self, request, context):
            if not self.replaced.is_set():
                yield controller_pb2.Routes(routes=[{"name": "m", "text_id": "old", "wanted": 1}], revision=1)
                await self.replaced.wait()
            yield controller_pb2.Routes(routes=[{"name": "m", "text_id": "new", "wanted": 1}], revision=2)
            await asyncio.Future()

        async def GetText(self, request, context):
            await asyncio.sleep(0.2 * self.replaced.is_set())
            return self._text

    async def text_after_a_replacement():
        with loading.entry(llama) as entry:
            controller = Replacing(entry.manifest.text)
        register = functools.partial(controller_pb2_grpc.add_ControllerServicer_to_server, controller)
        serving = channels.serve({controller_pb2.DESCRIPTOR: register}, "127.0.0.1", 0, None)
        async with serving as address, contextlib.AsyncExitStack() as stack:
            router = Router()
            router.follow(address, "s")
            stack.push_async_callback(router.close)
            await router.until(lambda: router.models)
            controller.replaced.set()
            await router.catch_up()
            return router.find("m").text_id

    assert asyncio.run(text_after_a_replacement()) == "new"


def test_a_request_goes_where_its_prefix_is_unless_that_is_far_busier(llama):
    reversed_tokens = tiny.TOKENS[::-1]
    prompts = [tiny.TOKENS, reversed_tokens, *[[*reversed_tokens, 5]] * 6]

    async def loads_after_each_prompt():
        async with contextlib.AsyncExitStack() as stack:
            router = await router_with_two_replicas(stack, llama)
            dispatcher = Dispatcher(router, 100)
            model = router.find("m")
            loads = []
            for prompt in prompts:
                request = GenerationRequest([prompt], {"max_tokens": 16})
                # Only the first piece is read, so the request stays open and counts as load.
                running = await stack.enter_async_context(dispatcher.generate(model, request, 0, RequestRecord("", "")))
                await anext(running)
                loads.append([replica.load for replica in model.replicas])
            return loads

    assert asyncio.run(loads_after_each_prompt()) == [[1, 0], [1, 1], [1, 2], [1, 3], [1, 4], [1, 5], [1, 6], [2, 6]]
