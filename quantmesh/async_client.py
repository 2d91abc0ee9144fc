"""A running mesh, over gRPC, for asyncio."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Self, Unpack

import grpc

from quantmesh import inputs
from quantmesh.outputs import CompletionOutput, RequestOutput, collect, delta
from quantmesh.rpc_requests import WINDOW, Given, explaining, make_request, start
from quantmesh_gateway.text.conversation import Message
from quantmesh_protos import channels, keys
from quantmesh_protos.options import DEFAULT_ADDRESS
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
        self, prompts: inputs.Prompts, sampling_params: inputs.Params = None, *, model: str | None = None
    ) -> list[RequestOutput]:
        return await self._call(inputs.list_prompts(prompts), sampling_params, model)

    async def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        return await self._call(inputs.list_conversations(messages, options), sampling_params, model)

    def generate_stream(
        self, prompt: inputs.PromptInput, sampling_params: SamplingParams | None = None, *, model: str | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        return self._stream(*inputs.for_stream(inputs.list_prompts(prompt), sampling_params), model)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> AsyncGenerator[CompletionOutput, None]:
        return self._stream(*inputs.for_stream(inputs.list_conversations(messages, options), sampling_params), model)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return channels.open_async_channel(self._address, self._ca_file)

    async def _call(self, given: Sequence[Given], params: inputs.Params, model: str | None) -> list[RequestOutput]:
        requests = inputs.with_params(given, params)
        window = asyncio.Semaphore(WINDOW // max((fields.get("n", 1) for _, fields in requests), default=1))

        async def run(one: Given, fields: dict[str, Any]) -> RequestOutput:
            async with window:
                with self._started(one, fields, model) as call:
                    return collect([piece async for piece in call], fields.get("prompt_logprobs") is not None)

        tasks = [asyncio.create_task(run(*request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _stream(
        self, given: Given, fields: dict[str, Any], model: str | None
    ) -> AsyncGenerator[CompletionOutput, None]:
        with self._started(given, fields, model) as call:
            async for piece in call:
                yield delta(piece)

    @contextlib.contextmanager
    def _started(self, given: Given, fields: dict[str, Any], model: str | None) -> Iterator[Any]:
        with explaining(self._address):
            call = start(InferenceStub(self._channel), make_request(given, fields, model), self._metadata)
            try:
                yield call
            finally:
                call.cancel()
