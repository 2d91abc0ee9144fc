"""The `Inference` gRPC service."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from quantmesh_gateway.api import access, grpc_requests
from quantmesh_gateway.api.keep_alive import KeepAlive
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.pooling import PoolingRequest, Vectors, best_first
from quantmesh_protos import limits
from quantmesh_protos.errors import OverloadedError, QuantmeshError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels, guards
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1 import inference_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]
_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]


class Inference(inference_pb2_grpc.InferenceServicer):
    """Answers the `Inference` calls.

    The streams are written, not yielded: gRPC would leave a cancelled generator for the garbage collector.
    """

    def __init__(self, dispatcher: Dispatcher, options: MeshOptions) -> None:
        self._dispatcher = dispatcher
        self._router = dispatcher.router
        self._options = options

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        await self._stream("Generate", request, grpc_requests.read_generate, context)

    async def Chat(self, request: pb.ChatRequest, context: _Context) -> None:  # type: ignore[override]
        await self._stream("Chat", request, grpc_requests.read_chat, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        async with _recorded(self._dispatcher, "Tokenize", context):
            model = await self._router.open(request.model or request.chat.model)

            def tokenize() -> pb.TokenizeResponse:
                given = grpc_requests.read_conversation(request.chat) if request.HasField("chat") else request.text
                prompt = model.text.encoder.prompt(given, grpc_requests.adds_special_tokens(request))
                return pb.TokenizeResponse(token_ids=prompt.token_ids)

            return await self._dispatcher.offload(request.ByteSize(), tokenize)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: _Context) -> pb.DetokenizeResponse:
        async with _recorded(self._dispatcher, "Detokenize", context):
            model = await self._router.open(request.model)
            text = await self._dispatcher.offload(request.ByteSize(), model.text.detokenize, request.token_ids)
            return pb.DetokenizeResponse(text=text)

    async def ListModels(self, request: pb.ListModelsRequest, context: _Context) -> pb.ListModelsResponse:
        async with _recorded(self._dispatcher, "ListModels", context):
            models = [
                pb.ModelInfo(
                    name=model.name,
                    max_model_len=model.route.max_model_len,
                    parent=model.adapter and model.route.name,
                    capabilities=model.capabilities,
                )
                for model in self._router.offered
            ]
            return pb.ListModelsResponse(models=models)

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        async with _recorded(self._dispatcher, "Embed", context) as record:
            vectors = await self._pool(request, grpc_requests.read_embed, record)

            def reply() -> pb.EmbedResponse:
                embeddings = [pb.Embedding(values=vector) for vector in vectors.tolist()]
                return pb.EmbedResponse(embeddings=embeddings, usage=pb.Usage(prompt_tokens=record.prompt_tokens))

            return await self._dispatcher.offload(vectors.nbytes, reply)

    async def Rerank(self, request: pb.RerankRequest, context: _Context) -> pb.RerankResponse:
        async with _recorded(self._dispatcher, "Rerank", context) as record:
            scores = await self._pool(request, grpc_requests.read_rerank, record)
            ranked = best_first(scores, request.top_n)
            results = [pb.RankedDocument(index=index, relevance_score=score) for index, score in ranked]
            return pb.RerankResponse(results=results, usage=pb.Usage(prompt_tokens=record.prompt_tokens))

    async def _pool(
        self,
        request: pb.EmbedRequest | pb.RerankRequest,
        read: Callable[[Any], PoolingRequest],
        record: access_log.RequestRecord,
    ) -> Vectors:
        model = await self._router.open(request.model, wake=True)
        size = request.ByteSize()
        with self._dispatcher.holding(size):
            parsed = await self._dispatcher.offload(size, read, request)
            return await self._dispatcher.pool(model, parsed, size, record)

    async def _stream(
        self,
        method: str,
        request: pb.GenerateRequest | pb.ChatRequest,
        read: Callable[[Any], GenerationRequest],
        context: _Context,
    ) -> None:
        async def send(piece: pb.Completion) -> None:
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await context.write(piece)
            except TimeoutError:
                # The call is dropped, since no status would reach a client that does not read.
                raise asyncio.CancelledError from None

        async def relay(record: access_log.RequestRecord) -> None:
            model = await self._router.open(request.model, wake=True)
            size = request.ByteSize()
            with self._dispatcher.holding(size):
                parsed = await self._dispatcher.offload(size, read, request)
                async with self._dispatcher.generate(model, parsed, size, record) as running:
                    async for piece in running:
                        await keep_alive.write(piece, piece)

        # The headers open the stream. HTTP/2's pings would not keep it alive, since proxies do not pass them on.
        keep_alive = KeepAlive(send, lambda index: pb.Completion(index=index))
        async with _recorded(self._dispatcher, method, context) as record:
            authorizations = [value for name, value in context.invocation_metadata() or () if name == "authorization"]
            record.key_digest = access.key_digest(self._options, *authorizations)
            await keep_alive.during(relay(record))


class InferenceGuard(guards.Guard):
    """Checks the API key of gRPC calls. `Admin` checks its callers itself, since that depends on where they are."""

    def __init__(self, dispatcher: Dispatcher, key: str | None) -> None:
        super().__init__(functools.partial(_refusal, key))
        self._dispatcher = dispatcher

    async def refuse(self, context: _Context, method: str, error: QuantmeshError) -> None:
        name = method.rpartition("/")[2]
        async with _recorded(self._dispatcher, name if name in _SERVICE.methods_by_name else "other", context):
            raise error


def _refusal(key: str | None, method: str, authorization: str | bytes | None) -> QuantmeshError | None:
    return None if method.startswith("/quantmesh.v1.Admin/") else access.api_refusal(key, authorization)


@contextlib.asynccontextmanager
async def _recorded(dispatcher: Dispatcher, method: str, context: _Context) -> AsyncIterator[access_log.RequestRecord]:
    """Gives a call its id and its line of log, and turns any error into its status."""
    client_id = dict(context.invocation_metadata() or ()).get(access_log.ID_HEADER)
    record = access_log.RequestRecord(access_log.request_id(client_id), method)
    id_metadata = ((access_log.ID_HEADER, record.id),)
    async with channels.report_errors(context):
        try:
            context.set_trailing_metadata(id_metadata)
            await context.send_initial_metadata(id_metadata)
            yield record
            record.status = "200"
        except Exception as error:
            # A write to a client that has left fails, which is no fault of the server's.
            if not isinstance(error, QuantmeshError) and context.done():
                return
            client_error = record.error_for_client(error)
            record.status = str(client_error.http_status)
            if isinstance(client_error, OverloadedError):
                context.set_trailing_metadata((*id_metadata, ("retry-after", "1")))
            raise client_error from None
        finally:
            dispatcher.metrics.finish(record)
