"""A request for vectors or scores, from its texts to its result. REST, gRPC and `LLM` all use it."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompt_encoder import check_unicode
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import ContextLengthError, InternalError, invalid
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.worker_pb2 import Group

Vectors = NDArray[np.float32]

_GROUP_TOKENS = 2048  # a larger request is sent in parts, which replicas share and other requests can pass


@dataclass(frozen=True)
class PoolingRequest:
    inputs: Sequence[str | Sequence[int]]
    queries: Sequence[str] | None = None  # to score: one for each input
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    name: str = "input"  # for errors


class Pooling:
    """A request's groups for the workers. Everything that is wrong with it fails when this is made."""

    def __init__(self, model: ModelText, request: PoolingRequest) -> None:
        model.require("embed" if request.queries is None else "score")
        self._model, self._request, self._spec = model, request, model.encoder.spec.pooling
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
        limit, context = self._request.truncate_prompt_tokens, self._model.max_model_len
        special = self._model.encoder.tokenizer.num_special_tokens_to_add(self._request.queries is not None)
        if limit is not None and limit != -1 and not special + 1 < limit <= context:
            raise invalid("truncate_prompt_tokens", f"give -1, or a number from {special + 2} to {context}")
        return limit and (context if limit == -1 else limit) - special

    def _encode(self) -> list[tuple[list[int], int]]:
        """Gives each input's ids, and where those of the second type begin."""
        request, tokenizer, prompt = self._request, self._model.encoder.tokenizer, self._spec.prompt
        texts = [each for each in request.inputs if isinstance(each, str)]
        if request.queries is None:
            firsts, seconds = self._pieces([prompt + text for text in texts]), list[Encoding]()
        else:
            if sum(map(len, request.queries)) > limits.BODY_BYTES:
                raise invalid("query", "it is too long for so many documents")
            firsts, seconds = self._pieces([prompt + text for text in request.queries]), self._pieces(texts)
        pieces = itertools.zip_longest(firsts, seconds)
        encoded = []
        for given in request.inputs:
            if isinstance(given, str):
                whole = tokenizer.post_process(*self._cut(*next(pieces)))
                encoded.append((whole.ids, whole.type_ids.count(0)))
            else:
                encoded.append((self._checked_ids(given), len(given)))
        return encoded

    def _pieces(self, texts: list[str]) -> list[Encoding]:
        for text in texts:
            check_unicode(text)
        plain = [text.lower() for text in texts] if self._spec.lowercase else texts
        return list(self._model.encoder.tokenizer.encode_batch_fast(plain, add_special_tokens=False))

    def _cut(self, first: Encoding, second: Encoding | None) -> tuple[Encoding, Encoding | None]:
        """Cuts a text to the limit. Of a pair, the shorter keeps up to half, and the longer gets the rest."""
        if self._limit and second is None:
            first.truncate(self._limit)
        elif self._limit and second is not None and len(first) + len(second) > self._limit:
            shorter, longer = sorted((first, second), key=len)
            shorter.truncate(self._limit // 2)
            longer.truncate(self._limit - len(shorter))
        return first, second

    def _checked_ids(self, given: Sequence[int]) -> list[int]:
        """Some clients send the ids of OpenAI's tokenizer, which the missing special tokens give away."""
        frame, bos = self._model.encoder.encode(""), self._model.encoder.bos
        ids, last = list(given), frame[len(bos) :]
        if ids[: len(bos)] != bos or ids[len(ids) - len(last) :] != last:
            raise invalid(
                self._request.name,
                "these token ids lack the model's special tokens, so they seem to be another tokenizer's; send text, "
                "which in LangChain takes check_embedding_ctx_length=False",
            )
        sampling.check_token_ids(ids or [0], self._model.vocab_size)
        return ids if not self._limit or len(ids) <= self._limit + len(frame) else ids[: len(bos) + self._limit] + last

    def _check_length(self, ids: list[int]) -> None:
        place, context = f"{self._request.name} {len(self.prompts)}", self._model.max_model_len
        if not ids:
            raise invalid(self._request.name, f"{place} is empty")
        if len(ids) > context:
            raise ContextLengthError(
                f"{ContextLengthError.opening}: {place} has {len(ids)} tokens, and the model's maximum context length "
                f"is {context}; shorten it, or set truncate_prompt_tokens to -1"
            )


def best_first(scores: Vectors, top_n: int | None) -> list[tuple[int, float]]:
    """Gives the documents' indexes and scores. Equal ones keep their order."""
    return sorted(enumerate(scores[:, 0].tolist()), key=lambda each: -each[1])[: top_n or None]
