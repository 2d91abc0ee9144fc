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
from quantmesh_infer.engine.interface import Engine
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
        self._engine: Engine | None = loaded.engine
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
            return engine.capabilities.require_logits()(inputs.token_ids(token_ids))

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
    def _locked(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise QuantmeshError("this LLM is closed; make a new one")
            yield self._engine

    def _run(self, given: Sequence[Input], params: inputs.Params) -> list[RequestOutput]:
        requests = [GenerationRequest([one], fields) for one, fields in inputs.with_params(given, params)]
        planned = [plan(self._text, request) for request in requests]
        with self._locked() as engine:
            pieces = self._generate(engine, planned)
        results = []
        for request, generations in zip(requests, planned, strict=True):
            is_scored = request.sampling.get("prompt_logprobs") is not None
            results.append(collect([piece for each in generations for piece in pieces[each]], is_scored))
        return results

    def _generate(self, engine: Engine, planned: list[list[Generation]]) -> dict[Generation, list[Completion]]:
        """Runs every output to its end, and gives the pieces of each."""
        pieces: dict[Generation, list[Completion]] = {each: [] for generations in planned for each in generations}
        try:
            for generations in planned:
                shared = RequestGroup(generations[0].group, engine.vocab_size)
                for generation in generations:
                    matcher = self._grammars.start(shared.grammar) if shared.grammar else None
                    engine.add(generation, shared, generation.remaining(), matcher)
            while engine.busy:
                for key, output in engine.step():
                    generation = cast(Generation, key)
                    own = pieces[generation]
                    if own and own[-1].finish_reason:  # a stop string ended it earlier in this step
                        continue
                    own.append(generation.advance(check_output(output)))
                    if own[-1].finish_reason:
                        engine.abort(generation)
        finally:
            for generation in pieces:
                engine.abort(generation)
        return pieces

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._text.vocabulary())
