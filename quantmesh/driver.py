"""Drives an engine in this process, for any number of callers."""

import collections
import contextlib
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from quantmesh_gateway.text.generation import Generation
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.failures import check_output
from quantmesh_protos.v1.inference_pb2 import Completion
from quantmesh_protos.v1.worker_pb2 import Group, Output, Submit

_Inbox = collections.deque[tuple[Generation, Output]]


@dataclass(frozen=True)
class _Running:
    group: RequestGroup
    text: ModelText
    inbox: _Inbox  # of its caller


class Driver:
    """Whoever waits for a token runs the next step, and leaves the others' tokens in their inboxes.

    No lock is held between two pieces, so a stream that is left unread holds up nothing.
    """

    def __init__(self, engine: Engine, text: ModelText) -> None:
        self._engine: Engine | None = engine
        self._text = text
        self._grammars: dict[tuple[int, ...], Grammars] = {}  # by end tokens, which an adapter may add to
        self._lock = threading.Lock()
        self._running: dict[Generation, _Running] = {}
        self._left: list[Generation] = []  # a stream may be collected while the lock is held, so it only notes them
        self._unsubmitted: dict[Generation, None] = {}

    def run(
        self, requests: Sequence[Sequence[Generation]], texts: Sequence[ModelText] = ()
    ) -> Generator[tuple[Generation, Completion], None, None]:
        """Yields the pieces of all outputs, as they come. Closing it aborts those that have not finished.

        `texts` has each request's text, where adapters give them others than the model's.
        """
        inbox: _Inbox = collections.deque()
        unfinished = {generation for generations in requests for generation in generations}
        try:
            with self._locked() as engine:
                for generations, text in zip(requests, texts or [self._text] * len(requests), strict=True):
                    running = _Running(RequestGroup(generations[0].group, engine.vocab_size), text, inbox)
                    self._running |= dict.fromkeys(generations, running)
                    self._unsubmitted |= dict.fromkeys(generations)
            while unfinished:
                with self._locked() as engine:
                    generation, piece = self._next_piece(engine, inbox)
                if piece.finish_reason:
                    unfinished.remove(generation)
                yield generation, piece
        finally:
            self._left += unfinished
            if self._lock.acquire(blocking=False):
                try:
                    self._drop_left()
                finally:
                    self._lock.release()

    @contextlib.contextmanager
    def idle_engine(self) -> Iterator[Engine]:
        """Gives the engine with no request in it. Open streams go on afterwards, from where they are."""
        with self._locked() as engine:
            for generation in list(self._running):
                self._withdraw(engine, generation)
                self._unsubmitted[generation] = None
            yield engine

    def pool(self, group: Group) -> bytes:
        """Gives the vectors of a group's prompts, from a model that pools."""
        with self._locked() as engine:
            engine.add(group.id, RequestGroup(group, engine.vocab_size), Submit())
            try:
                while not (results := engine.step()):
                    pass
            finally:
                engine.abort(group.id)
            return results[0].output.vectors

    def set_adapters(self, paths: Mapping[str, Sequence[str]]) -> None:
        with self._locked() as engine:
            assert engine.capabilities.set_adapters  # the loader makes no adapter for any other engine
            engine.capabilities.set_adapters(paths)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        with self._lock:
            self._engine = None
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise QuantmeshError("this LLM is closed; make a new one")
            self._drop_left()
            yield self._engine

    def _drop_left(self) -> None:
        while self._left:
            generation = self._left.pop()
            self._running.pop(generation, None)
            self._unsubmitted.pop(generation, None)
            if self._engine:
                self._engine.abort(generation)

    def _next_piece(self, engine: Engine, inbox: _Inbox) -> tuple[Generation, Completion]:
        while not inbox:
            for generation in [each for each in self._unsubmitted if self._running[each].inbox is inbox]:
                del self._unsubmitted[generation]
                group, submit = self._running[generation].group, generation.to_submit()
                matcher = None
                if group.grammar:
                    grammars = self._grammars_for(self._running[generation].text)
                    matcher = grammars.start(group.grammar, submit.resumed_token_ids)
                engine.add(generation, group, submit, matcher)
            for key, output in engine.step():
                generation = cast(Generation, key)
                self._running[generation].inbox.append((generation, output))
        generation, output = inbox.popleft()
        piece = generation.advance(check_output(output))
        if piece.finish_reason or generation.needs_resubmit:
            self._withdraw(engine, generation)
        if piece.finish_reason:
            del self._running[generation]
        elif generation.needs_resubmit:
            self._unsubmitted[generation] = None
        return generation, piece

    def _withdraw(self, engine: Engine, generation: Generation) -> None:
        """Takes an output out of the engine, with the tokens that it has not yet read."""
        engine.abort(generation)
        inbox = self._running[generation].inbox
        for _ in range(len(inbox)):
            if (waiting := inbox.popleft())[0] is not generation:
                inbox.append(waiting)

    def _grammars_for(self, text: ModelText) -> Grammars:
        ends = text.encoder.end_token_ids
        if ends not in self._grammars:
            self._grammars[ends] = Grammars(text.vocabulary())
        return self._grammars[ends]
