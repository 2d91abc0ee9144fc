"""`AsyncClient`, the interface to a running mesh over gRPC for asyncio."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Self, Unpack

import grpc

from quantmesh import inputs
from quantmesh.outputs import (
    CompletionOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    collect,
    collect_embeddings,
    collect_scores,
    delta,
)
from quantmesh.rpc_requests import WINDOW, embed_requests, explaining, has_tokens, make_request, score_requests, start
from quantmesh_gateway.text.conversation import Message
from quantmesh_protos.options import DEFAULT_ADDRESS
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop in which it is first used."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
    ) -> None:
        self._address = address
        self._metadata = keys.bearing(api_key or os.environ.get("QUANTMESH_API_KEY"))
        self._ca_file = os.fspath(ssl_ca_certs) if ssl_ca_certs else None

    async def generate(
        self,
        prompts: inputs.Prompts,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> list[RequestOutput]:
        return await self._call(inputs.generate_requests(prompts, sampling_params, cache_salt, priority), model)

    async def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        return await self._call(inputs.chat_requests(messages, sampling_params, cache_salt, options, priority), model)

    def generate_stream(
        self,
        prompt: inputs.PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        requests = inputs.generate_requests(prompt, sampling_params, cache_salt, priority)
        return self._stream(inputs.for_stream(requests), model)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> AsyncGenerator[CompletionOutput, None]:
        requests = inputs.chat_requests(messages, sampling_params, cache_salt, options, priority)
        return self._stream(inputs.for_stream(requests), model)

    async def embed(
        self,
        prompts: inputs.Prompts,
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        with explaining(self._address):
            requests = embed_requests(
                prompts,
                model=model,
                dimensions=dimensions,
                truncate_prompt_tokens=truncate_prompt_tokens,
                priority=priority,
            )
            return collect_embeddings(
                [await self._stub.Embed(request, metadata=self._metadata) for request in requests]
            )

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        model: str | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int | None = None,
    ) -> list[ScoringRequestOutput]:
        with explaining(self._address):
            requests = score_requests(
                queries, documents, model=model, truncate_prompt_tokens=truncate_prompt_tokens, priority=priority
            )
            return collect_scores([await self._stub.Rerank(request, metadata=self._metadata) for request in requests])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return channels.open_async_channel(self._address, self._ca_file)

    @functools.cached_property
    def _stub(self) -> Any:
        return InferenceStub(self._channel)

    async def _call(self, requests: Sequence[inputs.PromptRequest], model: str | None) -> list[RequestOutput]:
        """Keeps a window of requests open at once, so that the mesh batches them."""
        largest_n = max((request.sampling.get("n", 1) for request in requests), default=1)
        window = asyncio.Semaphore(WINDOW // largest_n)

        async def run(request: inputs.PromptRequest) -> RequestOutput:
            async with window:
                with self._started(request, model) as call:
                    return collect([piece async for piece in call], request.scores_prompt)

        tasks = [asyncio.create_task(run(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _stream(self, request: inputs.PromptRequest, model: str | None) -> AsyncGenerator[CompletionOutput, None]:
        with self._started(request, model) as call:
            async for piece in call:
                if has_tokens(piece):
                    yield delta(piece)

    @contextlib.contextmanager
    def _started(self, request: inputs.PromptRequest, model: str | None) -> Iterator[Any]:
        with explaining(self._address):
            call = start(self._stub, make_request(request, model), self._metadata)
            try:
                yield call
            finally:
                call.cancel()
