"""`LLM`, the interface to a model in this process."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from quantmesh import inputs, local
from quantmesh.driver import Driver
from quantmesh.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    collect,
    delta,
)
from quantmesh_gateway.text.conversation import Message
from quantmesh_gateway.text.generation import Generation, GenerationRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.pooling import Pooling, PoolingRequest
from quantmesh_protos import limits
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion

logger = logging.getLogger(__name__)


class LLM:
    """`options` are the model options of `quantmesh serve`, with underscores. Threads may share it."""

    def __init__(
        self, model: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        checked = ModelOptions(model=os.fspath(model), **options)
        folder = os.fspath(store) if store else os.environ.get("QUANTMESH_STORE")
        loaded = local.load(checked, folder)
        self._text, self._release = loaded.text, weakref.finalize(self, loaded.held.close)
        self._driver = Driver(loaded.engine, loaded.text)
        self._has_chatted = False
        self._load_adapter, self._adapter_lock = loaded.load_adapter, threading.Lock()
        self._adapters: dict[str, list[str]] = {}  # each rank's entry, by id
        self._adapter_texts: dict[str, ModelText] = {}  # by id

    def generate(
        self,
        prompts: inputs.Prompts,
        sampling_params: inputs.Params = None,
        *,
        lora_request: inputs.Adapters = None,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each as text or token ids. The results are in the same order."""
        return self._run(inputs.generate_requests(prompts, sampling_params, cache_salt), lora_request)

    def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        lora_request: inputs.Adapters = None,
        cache_salt: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or many."""
        self._before_chat()
        return self._run(inputs.chat_requests(messages, sampling_params, cache_salt, options), lora_request)

    def generate_stream(
        self,
        prompt: inputs.PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: inputs.LoRARequest | None = None,
        cache_salt: str | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Continue one prompt, and yield what is new as it comes. Leaving the stream aborts the request."""
        return self._stream(inputs.generate_requests(prompt, sampling_params, cache_salt), lora_request)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: inputs.LoRARequest | None = None,
        cache_salt: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> Generator[CompletionOutput, None, None]:
        """Answer one conversation, as `generate_stream` continues a prompt."""
        self._before_chat()
        return self._stream(inputs.chat_requests(messages, sampling_params, cache_salt, options), lora_request)

    def embed(
        self, prompts: inputs.Prompts, *, dimensions: int | None = None, truncate_prompt_tokens: int | None = None
    ) -> list[EmbeddingRequestOutput]:
        """Give a vector for one text or for each of many. One beyond the context is refused, unless it may be cut."""
        request = PoolingRequest(inputs.list_prompts(prompts), None, dimensions, truncate_prompt_tokens, "prompts")
        return [
            EmbeddingRequestOutput(prompt_token_ids=ids, outputs=EmbeddingOutput(embedding=vector))
            for ids, vector in self._pool(request)
        ]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score how well each document answers the query, or its own query, with a cross-encoder."""
        firsts, seconds = inputs.list_pairs(queries, documents)
        return [
            ScoringRequestOutput(prompt_token_ids=ids, outputs=ScoringOutput(score=score))
            for ids, [score] in self._pool(PoolingRequest(seconds, firsts, None, truncate_prompt_tokens, "documents"))
        ]

    def logits(
        self, token_ids: Sequence[int], *, lora_request: inputs.LoRARequest | None = None
    ) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`, through the serving kernels. Row i predicts the token after token i."""
        adapter = self._under(lora_request).adapter
        with self._driver.idle_engine() as engine:
            return engine.capabilities.require_logits()(inputs.token_ids(token_ids), adapter)

    def close(self) -> None:
        """Free the threads and the KV cache, and let the store evict the weights."""
        with self._driver.closing():
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _before_chat(self) -> None:
        """Logs the chat template's notices, once. A program that never chats does not pay for probing it."""
        if not self._has_chatted:
            self._has_chatted = True
            for notice in self._text.encoder.chat_template.notices():
                logger.warning(notice)

    def _pool(self, request: PoolingRequest) -> list[tuple[list[int], list[float]]]:
        """Gives each input's token ids and its vector. There may be more inputs than one request can have."""
        results: list[tuple[list[int], list[float]]] = []
        for start in range(0, len(request.inputs), limits.POOLED):
            part = slice(start, start + limits.POOLED)
            own = replace(request, inputs=request.inputs[part], queries=request.queries and request.queries[part])
            pooling = Pooling(self._text, own)
            vectors = pooling.finish([self._driver.pool(group) for group in pooling.groups])
            results += zip(pooling.prompts, vectors.tolist(), strict=True)
        return results

    def _under(self, request: inputs.LoRARequest | None) -> ModelText:
        """Gives the model under an adapter, which is loaded if it is new."""
        if request is None:
            return self._text
        if not isinstance(request, inputs.LoRARequest):
            raise invalid("lora_request", "give a LoRARequest, or a list with one or None for each prompt")
        with self._adapter_lock:
            if (key := ascii(request)) not in self._adapters:
                entries, self._adapter_texts[key] = self._load_adapter(os.fspath(request.lora_path))
                paths = self._adapters | {key: entries}
                self._driver.set_adapters(paths)
                self._adapters = paths
        return replace(self._adapter_texts[key], adapter=key)

    def _plan(self, asked: inputs.Asked, adapter: inputs.LoRARequest | None) -> list[Generation]:
        request = GenerationRequest([asked.input], asked.sampling, cache_salt=asked.cache_salt)
        return plan(self._under(adapter), request)

    def _run(self, requests: Sequence[inputs.Asked], adapters: inputs.Adapters) -> list[RequestOutput]:
        listed = adapters if isinstance(adapters, Sequence) else [adapters] * len(requests)
        if len(listed) != len(requests):
            raise invalid("lora_request", f"give one, or one for each of {len(requests)} prompts")
        planned = [self._plan(request, adapter) for adapter, request in zip(listed, requests, strict=True)]
        pieces: dict[Generation, list[Completion]] = {each: [] for generations in planned for each in generations}
        with contextlib.closing(self._driver.run(planned, list(map(self._under, listed)))) as running:
            for generation, piece in running:
                pieces[generation].append(piece)
        results = []
        for request, generations in zip(requests, planned, strict=True):
            results.append(collect([piece for each in generations for piece in pieces[each]], request.scores_prompt))
        return results

    def _stream(
        self, requests: Sequence[inputs.Asked], adapter: inputs.LoRARequest | None
    ) -> Generator[CompletionOutput, None, None]:
        generations = self._plan(inputs.for_stream(requests), adapter)  # now, so that a bad one fails now

        def deltas() -> Generator[CompletionOutput, None, None]:
            with contextlib.closing(self._driver.run([generations], [self._under(adapter)])) as running:
                yield from (delta(piece) for _, piece in running)

        return deltas()
