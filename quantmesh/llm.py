"""`LLM`, the interface to a model in this process."""

import contextlib
import logging
import os
import weakref
from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from quantmesh import inputs, local
from quantmesh.driver import Driver
from quantmesh.outputs import CompletionOutput, RequestOutput, collect, delta
from quantmesh_gateway.text.conversation import Message
from quantmesh_gateway.text.generation import Generation, GenerationRequest, plan
from quantmesh_gateway.text.prompt_encoder import Input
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

    def generate(self, prompts: inputs.Prompts, sampling_params: inputs.Params = None) -> list[RequestOutput]:
        """Continue one prompt or many, each as text or token ids. The results are in the same order."""
        return self._run(inputs.list_prompts(prompts), sampling_params)

    def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or many."""
        self._before_chat()
        return self._run(inputs.list_conversations(messages, options), sampling_params)

    def generate_stream(
        self, prompt: inputs.PromptInput, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Continue one prompt, and yield what is new as it comes. Leaving the stream aborts the request."""
        return self._stream(inputs.list_prompts(prompt), sampling_params)

    def chat_stream(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> Generator[CompletionOutput, None, None]:
        """Answer one conversation, as `generate_stream` continues a prompt."""
        self._before_chat()
        return self._stream(inputs.list_conversations(messages, options), sampling_params)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`, through the serving kernels. Row i predicts the token after token i."""
        with self._driver.idle_engine() as engine:
            return engine.capabilities.require_logits()(inputs.token_ids(token_ids))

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

    def _run(self, given: Sequence[Input], params: inputs.Params) -> list[RequestOutput]:
        requests = [GenerationRequest([one], fields) for one, fields in inputs.with_params(given, params)]
        planned = [plan(self._text, request) for request in requests]
        pieces: dict[Generation, list[Completion]] = {each: [] for generations in planned for each in generations}
        with contextlib.closing(self._driver.run(planned)) as running:
            for generation, piece in running:
                pieces[generation].append(piece)
        results = []
        for request, generations in zip(requests, planned, strict=True):
            is_scored = request.sampling.get("prompt_logprobs") is not None
            results.append(collect([piece for each in generations for piece in pieces[each]], is_scored))
        return results

    def _stream(self, given: Sequence[Input], params: inputs.Params) -> Generator[CompletionOutput, None, None]:
        one, fields = inputs.for_stream(given, params)
        generations = plan(self._text, GenerationRequest([one], fields))  # a bad request fails before the first piece

        def deltas() -> Generator[CompletionOutput, None, None]:
            with contextlib.closing(self._driver.run([generations])) as running:
                yield from (delta(piece) for _, piece in running)

        return deltas()
