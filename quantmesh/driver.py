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
    # All the generations of one caller share an inbox.
    inbox: _Inbox


class Driver:
    """Shares an engine among threads without a thread of its own.

    The caller that waits for a token runs the next step, and leaves the other callers' tokens in their inboxes.
    No lock is held between two pieces, so a stream that is left unread holds up nothing.
    """

    def __init__(self, engine: Engine, text: ModelText) -> None:
        self._engine: Engine | None = engine
        self._text = text
        # The key is the set of end tokens, to which an adapter may add.
        self._grammars: dict[tuple[int, ...], Grammars] = {}
        self._lock = threading.Lock()
        self._running: dict[Generation, _Running] = {}
        # The garbage collector may close a stream while the lock is held. So a closing stream only lists its
        # generations here, and the next holder of the lock aborts them.
        self._abandoned: list[Generation] = []
        # This is an ordered set of the generations that the engine does not have at present.
        self._unsubmitted: dict[Generation, None] = {}

    def run(
        self, requests: Sequence[Sequence[Generation]], texts: Sequence[ModelText] = ()
    ) -> Generator[tuple[Generation, Completion], None, None]:
        """Yields the pieces of all outputs, as they come. Closing it aborts those that have not finished.

        `texts` has a `ModelText` for each request. It is needed only where an adapter changes the model's.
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
            self._abandoned += unfinished
            if self._lock.acquire(blocking=False):
                try:
                    self._abort_abandoned()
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
            # The loader makes no adapter for an engine that lacks this.
            assert engine.capabilities.set_adapters
            engine.capabilities.set_adapters(paths)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Lets go of the engine for good, and holds the lock while the caller frees it."""
        with self._lock:
            self._engine = None
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise QuantmeshError("this LLM is closed; make a new one")
            self._abort_abandoned()
            yield self._engine

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            generation = self._abandoned.pop()
            self._running.pop(generation, None)
            self._unsubmitted.pop(generation, None)
            if self._engine:
                self._engine.abort(generation)

    def _next_piece(self, engine: Engine, inbox: _Inbox) -> tuple[Generation, Completion]:
        while not inbox:
            self._submit_waiting(engine, inbox)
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

    def _submit_waiting(self, engine: Engine, inbox: _Inbox) -> None:
        """Adds one caller's waiting generations to the engine, so that any error is raised to that caller."""
        for generation in list(self._unsubmitted):
            running = self._running[generation]
            if running.inbox is not inbox:
                continue
            del self._unsubmitted[generation]
            submit = generation.to_submit()
            matcher = None
            if running.group.grammar:
                matcher = self._grammars_for(running.text).start(running.group.grammar, submit.resumed_token_ids)
            engine.add(generation, running.group, submit, matcher)

    def _withdraw(self, engine: Engine, generation: Generation) -> None:
        """Aborts a generation in the engine, and discards its unread outputs."""
        engine.abort(generation)
        inbox = self._running[generation].inbox
        kept = [(receiver, output) for receiver, output in inbox if receiver is not generation]
        inbox.clear()
        inbox.extend(kept)

    def _grammars_for(self, text: ModelText) -> Grammars:
        ends = text.encoder.end_token_ids
        if ends not in self._grammars:
            self._grammars[ends] = Grammars(text.vocabulary())
        return self._grammars[ends]
