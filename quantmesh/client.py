"""`Client`, the interface to a running mesh over gRPC."""

import os
from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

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


class Client:
    """Generates, chats, embeds and scores as `LLM` does, on a running mesh.

    `model` may be left out when the mesh serves only one. The client uses TLS if the address begins with https://, or
    if `ssl_ca_certs` names a file of certificates to trust.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
    ) -> None:
        self._address = address
        self._metadata = keys.bearing(api_key or os.environ.get("QUANTMESH_API_KEY"))
        self._channel = channels.open_channel(address, os.fspath(ssl_ca_certs) if ssl_ca_certs else None)
        self._stub = InferenceStub(self._channel)

    def generate(
        self,
        prompts: inputs.Prompts,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> list[RequestOutput]:
        return self._call(inputs.generate_requests(prompts, sampling_params, cache_salt, priority), model)

    def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        return self._call(inputs.chat_requests(messages, sampling_params, cache_salt, options, priority), model)

    def generate_stream(
        self,
        prompt: inputs.PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> Generator[CompletionOutput, None, None]:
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
    ) -> Generator[CompletionOutput, None, None]:
        requests = inputs.chat_requests(messages, sampling_params, cache_salt, options, priority)
        return self._stream(inputs.for_stream(requests), model)

    def embed(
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
            return collect_embeddings([self._stub.Embed(request, metadata=self._metadata) for request in requests])

    def score(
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
            return collect_scores([self._stub.Rerank(request, metadata=self._metadata) for request in requests])

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, requests: Sequence[inputs.PromptRequest], model: str | None) -> list[RequestOutput]:
        """Keeps a window of requests open at once, so that the mesh batches them."""
        open_calls: list[tuple[Any, bool]] = []
        results = []
        try:
            with explaining(self._address):
                for request in requests:
                    message = make_request(request, model)
                    while len(open_calls) * max(1, message.sampling.n) >= WINDOW:
                        results.append(collect(*open_calls[0]))
                        del open_calls[0]
                    call = start(self._stub, message, self._metadata)
                    open_calls.append((call, request.scores_prompt))
                return results + [collect(call, scores_prompt) for call, scores_prompt in open_calls]
        finally:
            for call, _ in open_calls:
                call.cancel()

    def _stream(self, request: inputs.PromptRequest, model: str | None) -> Generator[CompletionOutput, None, None]:
        with explaining(self._address):
            call = start(self._stub, make_request(request, model), self._metadata)
            try:
                yield from map(delta, filter(has_tokens, call))
            finally:
                call.cancel()
