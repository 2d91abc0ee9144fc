"""What the outputs of one API request have in common. It is held once and worked out once, however many they are."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.prompt_images import PromptImages
from quantmesh_kernels.ops import PAGE, Floats
from quantmesh_protos import sampling
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.vision_pb2 import Image
from quantmesh_protos.v1.worker_pb2 import Group, Submit


class Prompt:
    """One prompt of a request. Its lists are shared, so whoever extends one copies it first."""

    def __init__(self, tokens: list[int], images: Sequence[Image]) -> None:
        self.tokens = tokens
        self.images = images
        self._hashes_by_salt: dict[bytes, list[bytes]] = {}

    def block_hashes(self, salt: bytes) -> list[bytes]:
        if salt not in self._hashes_by_salt:
            self._hashes_by_salt[salt] = extend_block_hashes([], self.tokens, PAGE, salt, self.images)
        return self._hashes_by_salt[salt]

    @functools.cached_property
    def placed_images(self) -> PromptImages:
        return PromptImages(self.images)

    @functools.cached_property
    def distinct_tokens(self) -> NDArray[np.intp]:
        return np.unique(np.array(self.tokens, np.intp))


class RequestGroup:
    """The contents of a `Group` message. A mistake in it is raised when it is used, and fails only its own outputs."""

    def __init__(self, message: Group, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.adapter = message.adapter
        self.priority = message.priority
        self.caller = message.caller
        self.salt = message.cache_salt.encode()
        self.prompts = [Prompt(list(prompt.ids), list(message.images)) for prompt in message.prompts]
        # For a cross-encoder, these say where each prompt's second text starts.
        self.second_starts = list(message.second_starts)
        self.end_token_ids = [token for token in message.end_token_ids if token < vocab_size]
        self.grammar = message.grammar
        self.max_model_len = message.max_model_len
        self._sampling = message.sampling

    @functools.cached_property
    def params(self) -> SamplingParams:
        params = sampling.from_fields(sampling.given_fields(self._sampling))
        sampling.check_params(params, self.vocab_size)
        return params

    @functools.cached_property
    def logit_bias(self) -> tuple[NDArray[np.intp], Floats]:
        """The biased token ids, and their biases."""
        bias = self.params.logit_bias or {}
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def tokens_of(self, submit: Submit) -> list[int]:
        """Gives an output's prompt, followed by any tokens that it has from before a failover."""
        prompt = self.prompts[submit.prompt].tokens
        return [*prompt, *submit.resumed_token_ids] if submit.resumed_token_ids else prompt

    def check_output(self, submit: Submit, max_model_len: int) -> tuple[list[int], int]:
        """Refuses an output that cannot run. Otherwise gives its tokens so far, and the length at which it ends."""
        tokens = self.tokens_of(submit)
        context = min(max_model_len, self.max_model_len or max_model_len)
        prompt_length = len(self.prompts[submit.prompt].tokens)
        max_length = min(context, prompt_length + (self.params.max_tokens or context))
        sampling.check_prompt(tokens, self.vocab_size, max_length)
        return tokens, max_length
