"""What the outputs of one API request have in common, held and worked out once."""

import functools

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.ops import PAGE, Floats
from quantmesh_protos import sampling
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.worker_pb2 import Group, Submit


class Prompt:
    """One prompt of a request. Its lists are shared, so whoever extends one copies it first."""

    def __init__(self, tokens: list[int], salt: bytes) -> None:
        self.tokens, self._salt = tokens, salt

    @functools.cached_property
    def block_hashes(self) -> list[bytes]:
        return extend_block_hashes([], self.tokens, PAGE, self._salt)

    @functools.cached_property
    def distinct_tokens(self) -> NDArray[np.intp]:
        return np.unique(np.array(self.tokens, np.intp))


class RequestGroup:
    """A `Group` message, read. What is wrong with it is raised when it is used, and fails those outputs alone."""

    def __init__(self, message: Group, vocab_size: int) -> None:
        self.adapter, self.second_starts = message.adapter, list(message.second_starts)
        # No text has the byte 0xff, so no cache_salt can pass for an adapter.
        self.salt = message.cache_salt.encode() + (b"\xff" + self.adapter.encode() if self.adapter else b"")
        self.prompts = [Prompt(list(prompt.ids), self.salt) for prompt in message.prompts]
        self.end_token_ids = [token for token in message.end_token_ids if token < vocab_size]
        self.grammar, self.max_model_len = message.grammar, message.max_model_len
        self.vocab_size = vocab_size
        self._sampling = message.sampling

    @functools.cached_property
    def params(self) -> SamplingParams:
        params = sampling.from_fields(sampling.given_fields(self._sampling))
        sampling.check_params(params, self.vocab_size)
        return params

    @functools.cached_property
    def logit_bias(self) -> tuple[NDArray[np.intp], Floats]:
        """The token ids, and their values."""
        bias = self.params.logit_bias or {}
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def tokens_of(self, submit: Submit) -> list[int]:
        """The prompt, then any output so far."""
        prompt = self.prompts[submit.prompt].tokens
        return [*prompt, *submit.resumed_token_ids] if submit.resumed_token_ids else prompt

    def check_output(self, submit: Submit, max_model_len: int) -> tuple[list[int], int]:
        """Refuses an output that cannot run. Otherwise gives its tokens so far, and the length at which it ends."""
        tokens, context = self.tokens_of(submit), min(max_model_len, self.max_model_len or max_model_len)
        limit = min(context, len(self.prompts[submit.prompt].tokens) + (self.params.max_tokens or context))
        sampling.check_prompt(tokens, self.vocab_size, limit)
        return tokens, limit
