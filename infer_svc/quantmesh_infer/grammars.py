"""llguidance over one model's vocabulary."""

import threading
from typing import TYPE_CHECKING

from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.worker_pb2 import Submit, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    """Costs nothing until it is used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def start(self, submit: Submit) -> "LLMatcher":
        """A matcher that has read the output which the request already has."""
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                words = self._vocabulary
                try:
                    self._tokenizer = LLTokenizer(words.tokenizer_json, words.size, list(words.end_token_ids))
                except ValueError as error:
                    problem = f"this model's tokenizer cannot be used for structured output or tools: {error!s:.200}"
                    raise InvalidArgumentError(problem) from None
        matcher = LLMatcher(self._tokenizer, submit.grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if submit.resumed_tokens:
            matcher.consume_tokens(submit.prompt_token_ids[-submit.resumed_tokens :])
        return matcher
