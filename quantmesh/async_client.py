"""`AsyncClient`, the interface to a running mesh over gRPC for asyncio."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Self, Unpack

import grpc

from quantmesh import inputs
from quantmesh.outputs import CompletionOutput, RequestOutput, collect, delta
from quantmesh.rpc_requests import WINDOW, explaining, has_tokens, make_request, start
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
    ) -> list[RequestOutput]:
        return await self._call(inputs.generate_requests(prompts, sampling_params, cache_salt), model)

    async def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        return await self._call(inputs.chat_requests(messages, sampling_params, cache_salt, options), model)

    def generate_stream(
        self,
        prompt: inputs.PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        requests = inputs.generate_requests(prompt, sampling_params, cache_salt)
        return self._stream(inputs.for_stream(requests), model)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> AsyncGenerator[CompletionOutput, None]:
        requests = inputs.chat_requests(messages, sampling_params, cache_salt, options)
        return self._stream(inputs.for_stream(requests), model)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return channels.open_async_channel(self._address, self._ca_file)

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
            call = start(InferenceStub(self._channel), make_request(request, model), self._metadata)
            try:
                yield call
            finally:
                call.cancel()
