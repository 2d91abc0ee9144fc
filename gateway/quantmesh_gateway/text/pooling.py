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
from quantmesh_gateway.text.prompts.encoder import CHUNK, check_unicode
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import ContextLengthError, InternalError, InvalidArgumentError, invalid
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.worker_pb2 import Group

Vectors = NDArray[np.float32]

_GROUP_TOKENS = 2048  # a larger request is sent in parts, which replicas share and other requests can pass
_SPARE_TOKENS = 128  # read beyond those that are kept, since a cut changes the tokens of its word
# The vocabulary of OpenAI's embedding models has so many ordinary tokens. Its first ones are ASCII's characters.
_OPENAI_TOKENS = 100_256
_OPENAI_ASCII_TOKENS = 94


@dataclass(frozen=True)
class PoolingRequest:
    inputs: Sequence[str | Sequence[int]]
    queries: Sequence[str] | None = None  # to score: one for each input
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    name: str = "input"  # for errors
    ids_may_be_openais: bool = (
        False  # Its ids may be those of OpenAI's tokenizer, which clients send without being asked.
    )


class _Head(NamedTuple):
    """The start of a text, with all the tokens that can be used."""

    tokens: Encoding
    length: int  # of the whole text, in tokens; an estimate if the rest was not read
    is_whole: bool


class Pooling:
    """A request's groups for the workers. Everything that is wrong with it fails when this is made."""

    def __init__(self, model: ModelText, request: PoolingRequest) -> None:
        model.require("embed" if request.queries is None else "score")
        self._model = model
        self._request = request
        self._spec = model.encoder.spec.pooling
        if not 1 <= len(request.inputs) <= limits.POOLED:
            raise invalid(request.name, f"give from 1 to {limits.POOLED} of them")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._spec.dimensions:
            raise invalid("dimensions", f"give a number from 1 to {self._spec.dimensions}")
        self._limit = self._truncation()
        self.prompts: list[list[int]] = []
        self.groups: list[Group] = []
        room = 0
        for ids, second_start in self._encode():
            self._check_length(ids)
            self.prompts.append(ids)
            if len(ids) > room:
                self.groups.append(Group(id=secrets.randbits(63)))
                room = _GROUP_TOKENS
            room -= len(ids)
            self.groups[-1].prompts.append(TokenIds(ids=ids))
            self.groups[-1].second_starts.append(second_start)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def finish(self, results: Sequence[bytes]) -> Vectors:
        """Takes the groups' vectors, and gives a row for each input. A score is a row of one."""
        whole = np.frombuffer(b"".join(results), np.float32).reshape(len(self.prompts), -1)
        if not np.isfinite(whole).all():
            raise InternalError("the model gave values that are not finite; try --kv-cache-dtype float32")
        vectors = whole[:, : self._request.dimensions or self._spec.dimensions]
        if self._spec.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
        return np.exp(-np.logaddexp(0, -vectors)) if self._spec.sigmoid else vectors

    def _truncation(self) -> int | None:
        """The tokens that an input's texts are cut to, without the special ones."""
        limit = self._request.truncate_prompt_tokens
        context = self._model.max_model_len
        special = self._model.encoder.tokenizer.num_special_tokens_to_add(self._request.queries is not None)
        if limit is not None and limit != -1 and not special + 1 < limit <= context:
            raise invalid("truncate_prompt_tokens", f"give -1, or a number from {special + 2} to {context}")
        return limit and (context if limit == -1 else limit) - special

    def _encode(self) -> Iterator[tuple[list[int], int]]:
        """Gives each input's ids, and where those of the second type begin. A refusal leaves the others unread."""
        queries = self._request.queries
        read_query = functools.lru_cache(1)(self._read)  # Documents usually share their query.
        for index, given in enumerate(self._request.inputs):
            if not isinstance(given, str):
                yield self._checked_ids(given), len(given)
                continue
            if queries is None:
                heads = [self._read(given, self._spec.prompt)]
            else:
                heads = [read_query(queries[index], self._spec.prompt), self._read(given)]
            if not self._limit and not all(head.is_whole for head in heads):
                raise self._too_long(f"more than {self._model.max_model_len}")
            first, *rest = map(_first_tokens, heads, self._kept_lengths([head.length for head in heads]))
            whole = self._model.encoder.tokenizer.post_process(first, rest[0] if rest else None)
            yield whole.ids, whole.type_ids.count(0)

    def _read(self, text: str, prefix: str = "") -> _Head:
        """Tokenizes a text only until it has given more tokens than can be used."""
        check_unicode(text)
        wanted = self._limit or self._model.max_model_len
        most = max(limits.POOLED_CHARACTERS, limits.CHARACTERS_PER_TOKEN * wanted)
        size = CHUNK
        while True:
            start = prefix + text[:size]
            plain = start.lower() if self._spec.lowercase else start
            [tokens] = self._model.encoder.tokenizer.encode_batch_fast([plain], add_special_tokens=False)
            if size >= len(text):
                return _Head(tokens, len(tokens), is_whole=True)
            if len(tokens) > wanted + _SPARE_TOKENS:
                return _Head(tokens, len(tokens) * len(text) // size, is_whole=False)
            if size >= most:
                problem = f"has only {len(tokens)} tokens in its first {size:,} characters; shorten it"
                raise invalid(self._request.name, f"{self._place} {problem}")
            size = min(2 * size, most)

    def _kept_lengths(self, lengths: list[int]) -> list[int]:
        """Cuts a text to the limit. Of a pair, the shorter keeps up to half, and the longer gets the rest."""
        if not self._limit or sum(lengths) <= self._limit:
            return lengths
        if len(lengths) == 1:
            return [self._limit]
        shorter = min(*lengths, self._limit // 2)
        return [shorter, self._limit - shorter] if lengths[0] <= lengths[1] else [self._limit - shorter, shorter]

    def _checked_ids(self, given: Sequence[int]) -> list[int]:
        """Takes only ids that stand between the model's special tokens, as its own tokenizer's do."""
        frame = self._model.encoder.encode("")
        first = self._model.encoder.bos
        last = frame[len(first) :]
        ids = list(given)
        if ids[: len(first)] != first or ids[len(ids) - len(last) :] != last:
            raise self._foreign_ids("lack the model's special tokens, so they seem to be another tokenizer's")
        sampling.check_token_ids(ids or [0], self._model.vocab_size)
        if self._limit and len(ids) > self._limit + len(frame):
            ids = ids[: len(first) + self._limit] + last
        self._check_length(ids)
        if self._request.ids_may_be_openais and not self._cannot_be_openais(ids, frame):
            raise self._foreign_ids("cannot be told from another tokenizer's")
        return ids

    def _cannot_be_openais(self, ids: list[int], frame: list[int]) -> bool:
        """A special token proves little if OpenAI's tokenizer has its id for a character, as it has 1 for a quote."""
        if max(frame, default=0) >= _OPENAI_TOKENS:
            return True
        if len(frame) < 2:
            return False
        encoder = self._model.encoder
        return max(frame) >= _OPENAI_ASCII_TOKENS or encoder.encode(encoder.tokenizer.decode(ids)) == ids

    def _foreign_ids(self, reason: str) -> InvalidArgumentError:
        advice = "send text, which in LangChain takes check_embedding_ctx_length=False"
        return invalid(self._request.name, f"these token ids {reason}; {advice}")

    @property
    def _place(self) -> str:
        """Names the input that is being read."""
        return f"{self._request.name} {len(self.prompts)}"

    def _check_length(self, ids: list[int]) -> None:
        if not ids:
            raise invalid(self._request.name, f"{self._place} is empty")
        if len(ids) > self._model.max_model_len:
            raise self._too_long(str(len(ids)))

    def _too_long(self, count: str) -> ContextLengthError:
        return ContextLengthError(
            f"{ContextLengthError.opening}: {self._place} has {count} tokens, and the model's maximum context length "
            f"is {self._model.max_model_len}; shorten it, or set truncate_prompt_tokens to -1"
        )


def _first_tokens(head: _Head, count: int) -> Encoding:
    """Copies a text's first tokens.

    An encoding keeps the pieces that were cut off, and a pair gets each piece of one text with each of the other. It
    keeps only those of its last cut, so that cut takes a single token.
    """
    tokens = Encoding.merge([head.tokens])
    tokens.truncate(count + 1)
    tokens.truncate(count)
    return tokens


def best_first(scores: Vectors, top_n: int | None) -> list[tuple[int, float]]:
    """Gives the documents' indexes and scores. Equal ones keep their order."""
    return sorted(enumerate(scores[:, 0].tolist()), key=lambda each: -each[1])[: top_n or None]
