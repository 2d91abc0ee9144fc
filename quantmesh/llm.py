"""`LLM`, the interface to a model in this process."""

import collections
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
from quantmesh_protos.options import ModelOptions, StoreOptions
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion

logger = logging.getLogger(__name__)


class LLM:
    """Runs a model in this process. Threads may share it.

    `options` are the model options of `quantmesh serve`, with underscores. The other keywords are its flags too, and
    their defaults come from the same environment variables.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        store: str | os.PathLike[str] | None = None,
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_max_bytes: int | None = None,
        **options: Any,
    ) -> None:
        checked = ModelOptions(model=os.fspath(model), **options)
        store_options = _store_options(
            store=store or None, prefix_cache_dir=prefix_cache_dir, prefix_cache_max_bytes=prefix_cache_max_bytes
        )
        loaded = local.load(checked, store_options)
        self._text = loaded.text
        self._release = weakref.finalize(self, loaded.held.close)
        self._driver = Driver(loaded.engine, loaded.text)
        self._has_chatted = False
        self._load_adapter = loaded.load_adapter
        self._adapter_lock = threading.Lock()
        # For the id of each loaded adapter, these hold the path of each rank's entry, and the adapter's text.
        self._adapters: dict[str, list[str]] = {}
        self._adapter_texts: dict[str, ModelText] = {}

    def generate(
        self,
        prompts: inputs.Prompts,
        sampling_params: inputs.Params = None,
        *,
        lora_request: inputs.Adapters = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each as text or token ids. The results are in the same order."""
        return self._run(inputs.generate_requests(prompts, sampling_params, cache_salt, priority), lora_request)

    def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        lora_request: inputs.Adapters = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or many."""
        self._before_chat()
        return self._run(inputs.chat_requests(messages, sampling_params, cache_salt, options, priority), lora_request)

    def generate_stream(
        self,
        prompt: inputs.PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: inputs.LoRARequest | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Continue one prompt, and yield what is new as it comes. Leaving the stream aborts the request."""
        return self._stream(inputs.generate_requests(prompt, sampling_params, cache_salt, priority), lora_request)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: inputs.LoRARequest | None = None,
        cache_salt: str | None = None,
        priority: inputs.Priority = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> Generator[CompletionOutput, None, None]:
        """Answer one conversation, as `generate_stream` continues a prompt."""
        self._before_chat()
        return self._stream(
            inputs.chat_requests(messages, sampling_params, cache_salt, options, priority), lora_request
        )

    def embed(
        self, prompts: inputs.Prompts, *, dimensions: int | None = None, truncate_prompt_tokens: int | None = None
    ) -> list[EmbeddingRequestOutput]:
        """Embed one text or many. A text longer than the context is refused, unless it may be truncated."""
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
        query_list, document_list = inputs.list_pairs(queries, documents)
        request = PoolingRequest(document_list, query_list, None, truncate_prompt_tokens, "documents")
        return [
            ScoringRequestOutput(prompt_token_ids=ids, outputs=ScoringOutput(score=score))
            for ids, [score] in self._pool(request)
        ]

    def logits(
        self, token_ids: Sequence[int], *, lora_request: inputs.LoRARequest | None = None
    ) -> NDArray[np.float32]:
        """Compute `[tokens, vocabulary]` logits with the serving kernels. Row i predicts the token after token i."""
        adapter = self._text_for(lora_request).adapter
        with self._driver.idle_engine() as engine:
            return engine.capabilities.require_logits()(inputs.token_ids(token_ids), adapter)

    def close(self) -> None:
        """Save the prefix cache, free the threads and the KV cache, and let the store evict the weights."""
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
            queries = request.queries and request.queries[part]
            pooling = Pooling(self._text, replace(request, inputs=request.inputs[part], queries=queries))
            vectors = pooling.finish([self._driver.pool(group) for group in pooling.groups])
            results += zip(pooling.prompts, vectors.tolist(), strict=True)
        return results

    def _text_for(self, request: inputs.LoRARequest | None) -> ModelText:
        """Returns the `ModelText` for requests to an adapter, or to the base model. A new adapter is loaded first."""
        if request is None:
            return self._text
        if not isinstance(request, inputs.LoRARequest):
            raise invalid("lora_request", "give a LoRARequest, or a list with one or None for each prompt")
        key = ascii(request)
        with self._adapter_lock:
            if key not in self._adapters:
                entries, self._adapter_texts[key] = self._load_adapter(os.fspath(request.lora_path))
                paths = self._adapters | {key: entries}
                self._driver.set_adapters(paths)
                self._adapters = paths
        return replace(self._adapter_texts[key], adapter=key)

    def _run(self, requests: Sequence[inputs.PromptRequest], adapters: inputs.Adapters) -> list[RequestOutput]:
        if not isinstance(adapters, Sequence):
            adapters = [adapters] * len(requests)
        if len(adapters) != len(requests):
            raise invalid("lora_request", f"give one, or one for each of {len(requests)} prompts")
        texts = [self._text_for(adapter) for adapter in adapters]
        planned = [_plan(text, request) for text, request in zip(texts, requests, strict=True)]
        pieces: dict[Generation, list[Completion]] = collections.defaultdict(list)
        with contextlib.closing(self._driver.run(planned, texts)) as running:
            for generation, piece in running:
                pieces[generation].append(piece)
        results = []
        for request, generations in zip(requests, planned, strict=True):
            request_pieces = [piece for generation in generations for piece in pieces[generation]]
            results.append(collect(request_pieces, request.scores_prompt))
        return results

    def _stream(
        self, requests: Sequence[inputs.PromptRequest], adapter: inputs.LoRARequest | None
    ) -> Generator[CompletionOutput, None, None]:
        # Planning happens outside the generator, so that a bad request fails before its stream is read.
        request = inputs.for_stream(requests)
        text = self._text_for(adapter)
        generations = _plan(text, request)

        def deltas() -> Generator[CompletionOutput, None, None]:
            with contextlib.closing(self._driver.run([generations], [text])) as running:
                yield from (delta(piece) for _, piece in running)

        return deltas()


def _store_options(**given: Any) -> StoreOptions:
    values: dict[str, Any] = {name: os.environ.get(f"QUANTMESH_{name.upper()}") or None for name in given}
    return StoreOptions(**values | {name: value for name, value in given.items() if value is not None})


def _plan(text: ModelText, request: inputs.PromptRequest) -> list[Generation]:
    asked = GenerationRequest(
        [request.input], request.sampling, cache_salt=request.cache_salt, priority=request.priority
    )
    return plan(text, asked)
