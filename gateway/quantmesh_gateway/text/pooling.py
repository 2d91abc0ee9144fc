"""A request for vectors or scores, from its texts to its result. REST, gRPC and `LLM` all use it."""

import functools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompts.encoder import CHUNK_CHARACTERS, check_unicode
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import ContextLengthError, InternalError, InvalidArgumentError, invalid
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.worker_pb2 import Group

Vectors = NDArray[np.float32]

# A larger request is sent in groups of this size, which replicas can share and other requests can pass.
_GROUP_TOKENS = 2048
# So many tokens are read beyond those that are kept, since a cut changes the tokens of its word.
_SPARE_TOKENS = 128
# The vocabulary of OpenAI's embedding models has so many ordinary tokens. Its first ones are ASCII's characters.
_OPENAI_TOKENS = 100_256
_OPENAI_ASCII_TOKENS = 94


@dataclass(frozen=True)
class PoolingRequest:
    """A request for vectors or scores, whichever way it came.

    Attributes:
        queries: A request for scores has one for each input.
        name: The caller's name for the inputs, which errors use.
        ids_may_be_openais: Some clients send the ids of OpenAI's tokenizer, without being asked to.
        priority: A lower one is served sooner.
        normalize: Whether vectors get the length 1. None leaves that to the model.
    """

    inputs: Sequence[str | Sequence[int]]
    queries: Sequence[str] | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    name: str = "input"
    ids_may_be_openais: bool = False
    priority: int = 0
    normalize: bool | None = None


class _TextStart(NamedTuple):
    """The start of a text, with all the tokens that can be used.

    `length` counts the tokens of the whole text. It is an estimate if the rest was not read.
    """

    tokens: Encoding
    length: int
    is_whole: bool


class Pooling:
    """A request's groups for the workers. Everything that is wrong with it fails when this is made."""

    def __init__(self, model: ModelText, request: PoolingRequest, caller: str = "") -> None:
        model.require("embed" if request.queries is None else "score")
        self._model = model
        self._request = request
        self._spec = model.encoder.spec.pooling
        if not 1 <= len(request.inputs) <= limits.POOLED:
            raise invalid(request.name, f"give from 1 to {limits.POOLED} of them")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._spec.dimensions:
            raise invalid("dimensions", f"give a number from 1 to {self._spec.dimensions}")
        self._max_text_tokens = self._truncation_limit()
        self.prompts: list[list[int]] = []
        self.groups: list[Group] = []
        room = 0
        for ids, second_start in self._encode():
            self._check_length(ids)
            self.prompts.append(ids)
            if len(ids) > room:
                self.groups.append(Group(id=secrets.randbits(63), priority=request.priority, caller=caller))
                room = _GROUP_TOKENS
            room -= len(ids)
            self.groups[-1].prompts.append(TokenIds(ids=ids))
            self.groups[-1].second_starts.append(second_start)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def finish(self, results: Sequence[bytes]) -> Vectors:
        """Takes the groups' vectors, and gives a row for each input. A score is a row of one."""
        pooled = np.frombuffer(b"".join(results), np.float32).reshape(len(self.prompts), -1)
        if not np.isfinite(pooled).all():
            raise InternalError("the model gave values that are not finite; try --kv-cache-dtype float32")
        vectors = pooled[:, : self._request.dimensions or self._spec.dimensions]
        if self._spec.normalize if self._request.normalize is None else self._request.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
        return np.exp(-np.logaddexp(0, -vectors)) if self._spec.sigmoid else vectors

    def _truncation_limit(self) -> int | None:
        """Gives the number of tokens that an input's texts are cut to, without the special ones."""
        limit = self._request.truncate_prompt_tokens
        context = self._model.max_model_len
        special_count = self._model.encoder.tokenizer.num_special_tokens_to_add(self._request.queries is not None)
        if limit is not None and limit != -1 and not special_count + 1 < limit <= context:
            raise invalid("truncate_prompt_tokens", f"give -1, or a number from {special_count + 2} to {context}")
        if limit is None:
            return None
        return (context if limit == -1 else limit) - special_count

    def _encode(self) -> Iterator[tuple[list[int], int]]:
        """Gives each input's ids, and where those of the second type begin. A refusal leaves the others unread."""
        queries = self._request.queries
        # Documents usually share their query.
        tokenize_query = functools.lru_cache(1)(self._tokenize_start)
        for index, given in enumerate(self._request.inputs):
            if not isinstance(given, str):
                yield self._checked_ids(given), len(given)
                continue
            if queries is None:
                starts = [self._tokenize_start(given, self._spec.prompt)]
            else:
                starts = [tokenize_query(queries[index], self._spec.prompt), self._tokenize_start(given)]
            if not self._max_text_tokens and not all(start.is_whole for start in starts):
                raise self._too_long(f"more than {self._model.max_model_len}")
            kept_lengths = self._kept_lengths([start.length for start in starts])
            first, *rest = map(_first_tokens, starts, kept_lengths)
            encoding = self._model.encoder.tokenizer.post_process(first, rest[0] if rest else None)
            yield encoding.ids, encoding.type_ids.count(0)

    def _tokenize_start(self, text: str, prefix: str = "") -> _TextStart:
        """Tokenizes a text only until it has given more tokens than can be used."""
        check_unicode(text)
        usable_tokens = self._max_text_tokens or self._model.max_model_len
        max_characters = max(limits.POOLED_CHARACTERS, limits.CHARACTERS_PER_TOKEN * usable_tokens)
        size = CHUNK_CHARACTERS
        while True:
            part = prefix + text[:size]
            if self._spec.lowercase:
                part = part.lower()
            [tokens] = self._model.encoder.tokenizer.encode_batch_fast([part], add_special_tokens=False)
            if size >= len(text):
                return _TextStart(tokens, len(tokens), is_whole=True)
            if len(tokens) > usable_tokens + _SPARE_TOKENS:
                return _TextStart(tokens, len(tokens) * len(text) // size, is_whole=False)
            if size >= max_characters:
                problem = f"has only {len(tokens)} tokens in its first {size:,} characters; shorten it"
                raise invalid(self._request.name, f"{self._current_input} {problem}")
            size = min(2 * size, max_characters)

    def _kept_lengths(self, lengths: list[int]) -> list[int]:
        """Cuts a text to the limit. Of a pair, the shorter keeps up to half, and the longer gets the rest."""
        if not self._max_text_tokens or sum(lengths) <= self._max_text_tokens:
            return lengths
        if len(lengths) == 1:
            return [self._max_text_tokens]
        shorter = min(*lengths, self._max_text_tokens // 2)
        return (
            [shorter, self._max_text_tokens - shorter]
            if lengths[0] <= lengths[1]
            else [self._max_text_tokens - shorter, shorter]
        )

    def _checked_ids(self, given: Sequence[int]) -> list[int]:
        """Takes only ids that stand between the model's special tokens, as its own tokenizer's do."""
        special_ids = self._model.encoder.encode("")
        leading = self._model.encoder.bos
        trailing = special_ids[len(leading) :]
        ids = list(given)
        if ids[: len(leading)] != leading or ids[len(ids) - len(trailing) :] != trailing:
            raise self._foreign_ids("lack the model's special tokens, so they seem to be another tokenizer's")
        sampling.check_token_ids(ids or [0], self._model.vocab_size)
        if self._max_text_tokens and len(ids) > self._max_text_tokens + len(special_ids):
            ids = ids[: len(leading) + self._max_text_tokens] + trailing
        self._check_length(ids)
        if self._request.ids_may_be_openais and not self._cannot_be_openais(ids, special_ids):
            raise self._foreign_ids("cannot be told from another tokenizer's")
        return ids

    def _cannot_be_openais(self, ids: list[int], special_ids: list[int]) -> bool:
        """Tells whether the special tokens around the ids prove that they are this model's.

        A special token proves little if OpenAI's tokenizer has its id for a character, as it has 1 for a quote.
        """
        if max(special_ids, default=0) >= _OPENAI_TOKENS:
            return True
        if len(special_ids) < 2:
            return False
        encoder = self._model.encoder
        return max(special_ids) >= _OPENAI_ASCII_TOKENS or encoder.encode(encoder.tokenizer.decode(ids)) == ids

    def _foreign_ids(self, reason: str) -> InvalidArgumentError:
        advice = "send text, which in LangChain takes check_embedding_ctx_length=False"
        return invalid(self._request.name, f"these token ids {reason}; {advice}")

    @property
    def _current_input(self) -> str:
        """Names the input that is being read."""
        return f"{self._request.name} {len(self.prompts)}"

    def _check_length(self, ids: list[int]) -> None:
        if not ids:
            raise invalid(self._request.name, f"{self._current_input} is empty")
        if len(ids) > self._model.max_model_len:
            raise self._too_long(str(len(ids)))

    def _too_long(self, count: str) -> ContextLengthError:
        return ContextLengthError(
            f"{ContextLengthError.opening}: {self._current_input} has {count} tokens, and the model's maximum context "
            f"length is {self._model.max_model_len}; shorten it, or set truncate_prompt_tokens to -1"
        )


def _first_tokens(start: _TextStart, count: int) -> Encoding:
    """Copies a text's first tokens.

    An encoding keeps the pieces that were cut off, and a pair gets each piece of one text with each of the other. It
    keeps only those of its last cut, so that cut takes a single token.
    """
    tokens = Encoding.merge([start.tokens])
    tokens.truncate(count + 1)
    tokens.truncate(count)
    return tokens


def best_first(scores: Vectors, top_n: int | None) -> list[tuple[int, float]]:
    """Gives the documents' indexes and scores. Equal ones keep their order."""
    return sorted(enumerate(scores[:, 0].tolist()), key=lambda indexed: -indexed[1])[: top_n or None]
