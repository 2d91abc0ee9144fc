"""Compiles grammars with llguidance, over one model's vocabulary."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.worker_pb2 import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 8


class Grammars:
    """Compiles grammars, and keeps the latest. It costs nothing until it is used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(_CompiledGrammar)

    def start(self, grammar: str, resumed: Sequence[int] = ()) -> "LLMatcher":
        """Gives a matcher that has read the output which the request already has."""
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _make_tokenizer(self._vocabulary)
            compiled = self._compiled(self._tokenizer, grammar)
        matcher = compiled.new_matcher()
        if resumed:
            matcher.consume_tokens(list(resumed))
        return matcher


def _make_tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, list(vocabulary.end_token_ids))
    except ValueError as error:
        problem = f"this model's tokenizer cannot be used for structured output or tools: {error!s:.200}"
        raise InvalidArgumentError(problem) from None


class _CompiledGrammar:
    """A grammar that is compiled once, however many outputs ask for it at the same time."""

    def __init__(self, tokenizer: "LLTokenizer", grammar: str) -> None:
        self._tokenizer = tokenizer
        self._grammar = grammar
        self._lock = threading.Lock()
        self._matcher: LLMatcher | None = None

    def new_matcher(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            if self._matcher is None:
                # The work for one token may grow with the grammar: a wide schema must not fail in mid-reply, and a
                # short pattern must not hold up the step.
                defaults = LLParserLimits()
                size = len(self._grammar)
                limits = LLParserLimits(
                    max_items_in_row=defaults.max_items_in_row + size,
                    step_max_items=defaults.step_max_items + 4 * size,
                    step_lexer_fuel=defaults.step_lexer_fuel + 8 * size,
                    verbose_errors=False,
                )
                self._matcher = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=limits)
            return self._matcher.deep_copy()
