"""A gateway that has never seen a conversation sends it to the node whose store has it. The workers are real."""

import asyncio
import contextlib

import httpx
import pytest

from quantmesh_gateway.api.server import serve_gateway
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_infer.control.capabilities import capabilities
from quantmesh_infer.worker.service import serve_worker
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels
from quantmesh_protos.v1 import controller_pb2
from tests.support import loading, prefixes
from tests.support.local_gateway import SECRET, stand_in_controller
from tests.support.server import NO_CERTIFICATES

NODES = ("127.0.0.1", "127.0.0.2", "127.0.0.3")


async def cached_tokens_through_a_new_gateway(llama, engines, prompts):
    with loading.entry(llama) as entry:
        text = entry.manifest.text
    route = controller_pb2.Route(name="m", text_id="t", wanted=len(engines), capabilities=capabilities(text))
    route.vocab_size = engines[0].vocab_size
    route.max_model_len = engines[0].max_model_len
    async with contextlib.AsyncExitStack() as stack:
        for engine, node in zip(engines, NODES, strict=True):
            address, _ = await stack.enter_async_context(serve_worker(engine, node, SECRET))
            route.replicas.append(address)
        services = stand_in_controller(route, text)
        controller = await stack.enter_async_context(channels.serve(services, "127.0.0.1", 0, None))
        gateway = await stack.enter_async_context(serve_gateway(MeshOptions(port=0, grpc_port=0)))
        gateway.router.follow(controller, SECRET)
        await gateway.router.until_answering("m", len(engines))
        client = await stack.enter_async_context(httpx.AsyncClient(base_url=gateway.url, verify=NO_CERTIFICATES))
        replies = [await client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}) for prompt in prompts]
        return [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_each_conversation_goes_to_its_node(llama, tmp_path, order):
    histories = [prefixes.prompt(200, seed) for seed in range(3)]
    salt = GenerationRequest([], {}).worker_salt
    for node, history in zip(order, histories, strict=True):
        prefixes.ask(llama, tmp_path / str(node), history, {"cache_salt": salt, "max_tokens": 1})
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(prefixes.engine(llama, tmp_path / str(node))) for node in range(3)]
        next_turns = [[*history, *prefixes.prompt(50, seed=9)] for history in histories]
        assert asyncio.run(cached_tokens_through_a_new_gateway(llama, engines, next_turns)) == [192] * 3
