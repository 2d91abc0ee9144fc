"""The `Inference` gRPC service."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc

from quantmesh_gateway.codec import Codec, Prompt
from quantmesh_gateway.dispatch import Dispatcher
from quantmesh_protos import channels, sampling
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1 import inference_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]


class Inference(inference_pb2_grpc.InferenceServicer):
    """The streams are written, not yielded: gRPC would leave a cancelled generator for the garbage collector."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._router = dispatcher, dispatcher.router

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        prompt = list(request.tokens.ids) if request.HasField("tokens") else request.text
        await self._stream(request, lambda codec: codec.completion_prompt(prompt), context)

    async def Chat(self, request: pb.ChatRequest, context: _Context) -> None:  # type: ignore[override]
        messages = [{"role": message.role, "content": message.content} for message in request.messages]
        await self._stream(request, lambda codec: codec.chat_prompt(messages), context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        async with channels.report_errors(context):
            codec = self._router.find(request.model).text.codec
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            return pb.TokenizeResponse(token_ids=await asyncio.to_thread(codec.encode, request.text, special))

    async def ListModels(self, request: pb.ListModelsRequest, context: _Context) -> pb.ListModelsResponse:
        models = [pb.ModelInfo(name=m.name, max_model_len=m.text.max_model_len) for m in self._router.models]
        return pb.ListModelsResponse(models=models)

    async def _stream(
        self, request: pb.GenerateRequest | pb.ChatRequest, make_prompt: Callable[[Codec], Prompt], context: _Context
    ) -> None:
        async with channels.report_errors(context):
            params = sampling.from_message(request.sampling)
            pieces = await self._dispatcher.start(self._router.find(request.model), make_prompt, params)
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    await context.write(piece)
