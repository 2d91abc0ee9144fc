"""`LLM`, the interface to a model in this process."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from quantmesh import inputs, local
from quantmesh.outputs import RequestOutput, collect
from quantmesh_gateway.text.generation import Generation, GenerationRequest, Input, plan
from quantmesh_infer.engine.grammars import Grammars
from quantmesh_infer.engine.interface import AnyEngine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.failures import check_output
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.inference_pb2 import Completion


class LLM:
    """`options` are the model options of `quantmesh serve`, with underscores. Calls from several threads take turns."""

    def __init__(
        self, model: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        checked = ModelOptions(model=os.fspath(model), **options)
        folder = os.fspath(store) if store else os.environ.get("QUANTMESH_STORE")
        loaded = local.load(checked, folder)
        self._text, self._release = loaded.text, weakref.finalize(self, loaded.held.close)
        self._engine: AnyEngine | None = loaded.engine
        self._lock = threading.Lock()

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
        return self._run(inputs.list_conversations(messages, options), sampling_params)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`, through the serving kernels. Row i predicts the token after token i."""
        with self._locked() as engine:
            return engine.logits(inputs.token_ids(token_ids))

    def close(self) -> None:
        """Free the threads and the KV cache, and let the store evict the weights."""
        with self._lock:
            self._engine = None
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[AnyEngine]:
        with self._lock:
            if self._engine is None:
                raise QuantmeshError("this LLM is closed; make a new one")
            yield self._engine

    def _run(self, given: Sequence[Input], params: inputs.Params) -> list[RequestOutput]:
        orders = [GenerationRequest([one], fields) for one, fields in inputs.with_params(given, params)]
        plans: list[tuple[list[Generation], list[Completion]]] = [(plan(self._text, order), []) for order in orders]
        pieces = {generation: own for generations, own in plans for generation in generations}
        with self._locked() as engine:
            try:
                for generations, _ in plans:
                    shared = RequestGroup(generations[0].group, engine.vocab_size)
                    for generation in generations:
                        matcher = self._grammars.start(shared.grammar) if shared.grammar else None
                        engine.add(generation, shared, generation.remaining(), matcher)
                while engine.busy:
                    for key, output in engine.step():
                        generation = cast(Generation, key)
                        pieces[generation].append(piece := generation.advance(check_output(output)))
                        if piece.finish_reason:
                            engine.abort(generation)
            finally:
                for generation in pieces:
                    engine.abort(generation)
        scored = (order.sampling.get("prompt_logprobs") is not None for order in orders)
        return list(map(collect, (own for _, own in plans), scored))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._text.vocabulary())
