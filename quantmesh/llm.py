"""`LLM`, the interface to a model in this process."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from quantmesh import inputs, local
from quantmesh.outputs import RequestOutput, collect
from quantmesh_gateway.codec import Prompt
from quantmesh_gateway.generation import Generation
from quantmesh_infer.engine import Engine
from quantmesh_protos.errors import QuantmeshError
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
        return self._run([self._text.codec.completion_prompt(p) for p in inputs.list_prompts(prompts)], sampling_params)

    def chat(self, messages: inputs.Conversations, sampling_params: inputs.Params = None) -> list[RequestOutput]:
        """Answer one conversation or many."""
        return self._run(
            [self._text.codec.chat_prompt(c) for c in inputs.list_conversations(messages)], sampling_params
        )

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`, through the serving kernels. Row i predicts the token after token i."""
        with self._turn() as engine:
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
    def _turn(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise QuantmeshError("this LLM is closed; make a new one")
            yield self._engine

    def _run(self, prompts: Sequence[Prompt], params: inputs.Params) -> list[RequestOutput]:
        generations = [Generation(self._text, *request) for request in inputs.with_params(prompts, params)]
        pieces: dict[Generation, list[Completion]] = {generation: [] for generation in generations}
        with self._turn() as engine:
            try:
                for generation in generations:
                    engine.add(generation, generation.submit)
                while engine.busy:
                    for result in engine.step():
                        if result.error:
                            raise result.error
                        generation = cast(Generation, result.id)
                        pieces[generation].append(piece := generation.advance(result.token_id, result.finish_reason))
                        if piece.finish_reason:
                            engine.abort(generation)
            finally:
                for generation in generations:
                    engine.abort(generation)
        return [collect(each) for each in pieces.values()]
