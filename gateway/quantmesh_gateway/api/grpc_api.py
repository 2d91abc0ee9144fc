"""The `Inference` gRPC service."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from quantmesh_gateway.api import grpc_requests
from quantmesh_gateway.api.keep_alive import KeepAlive
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher, Pooled
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.pooling import PoolingRequest, best_first
from quantmesh_protos import limits
from quantmesh_protos.errors import OverloadedError, QuantmeshError
from quantmesh_protos.runtime import channels, guards
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1 import inference_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]
_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]


class Inference(inference_pb2_grpc.InferenceServicer):
    """Answers the `Inference` calls.

    The streams are written, not yielded: gRPC would leave a cancelled generator for the garbage collector.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._router = dispatcher.router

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
                    name=name,
                    max_model_len=model.route.max_model_len,
                    parent=model.adapter and model.route.name,
                    capabilities=model.capabilities,
                )
                for model in self._router.offered
                for name in model.names
            ]
            return pb.ListModelsResponse(models=models)

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        async with _recorded(self._dispatcher, "Embed", context) as record:
            vectors, prompts = await self._pool(request, grpc_requests.read_embed, record)

            def reply() -> pb.EmbedResponse:
                embeddings = [pb.Embedding(values=vector) for vector in vectors.tolist()]
                usage = pb.Usage(prompt_tokens=record.prompt_tokens)
                return pb.EmbedResponse(embeddings=embeddings, usage=usage, prompts=_token_ids(request, prompts))

            return await self._dispatcher.offload(vectors.nbytes, reply)

    async def Rerank(self, request: pb.RerankRequest, context: _Context) -> pb.RerankResponse:
        async with _recorded(self._dispatcher, "Rerank", context) as record:
            scores, prompts = await self._pool(request, grpc_requests.read_rerank, record)
            ranked = best_first(scores, request.top_n)
            results = [pb.RankedDocument(index=index, relevance_score=score) for index, score in ranked]
            usage = pb.Usage(prompt_tokens=record.prompt_tokens)
            return pb.RerankResponse(results=results, usage=usage, prompts=_token_ids(request, prompts))

    async def _pool(
        self,
        request: pb.EmbedRequest | pb.RerankRequest,
        read: Callable[[Any], PoolingRequest],
        record: access_log.RequestRecord,
    ) -> Pooled:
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
            await keep_alive.during(relay(record))


def _token_ids(request: pb.EmbedRequest | pb.RerankRequest, prompts: list[list[int]]) -> list[pb.TokenIds]:
    return [pb.TokenIds(ids=ids) for ids in prompts] if request.return_token_ids else []


class InferenceGuard(guards.Guard):
    """Checks the API key of gRPC calls. `Admin` checks its callers itself, since that depends on where they are."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(self._refusal)
        self._dispatcher = dispatcher

    async def refuse(self, context: _Context, method: str, error: QuantmeshError) -> None:
        name = method.rpartition("/")[2]
        async with _recorded(self._dispatcher, name if name in _SERVICE.methods_by_name else "other", context):
            raise error

    def _refusal(self, method: str, authorization: str | bytes | None) -> QuantmeshError | None:
        if method.startswith("/quantmesh.v1.Admin/"):
            return None
        return self._dispatcher.router.api_keys.refusal(authorization)


@contextlib.asynccontextmanager
async def _recorded(dispatcher: Dispatcher, method: str, context: _Context) -> AsyncIterator[access_log.RequestRecord]:
    """Gives a call its id and its line of log, and turns any error into its status."""
    metadata = dict(context.invocation_metadata() or ())
    record = access_log.RequestRecord(access_log.request_id(metadata.get(access_log.ID_HEADER)), method)
    dispatcher.router.api_keys.identify(record, metadata.get("authorization"))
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
