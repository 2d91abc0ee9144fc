"""A request, from its prompts to the last piece of each output. REST, gRPC and `LLM` all use it."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantmesh_gateway.text import grammar
from quantmesh_gateway.text.call_parser import CallParser
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.detokenizer import Detokenizer
from quantmesh_gateway.text.prompt_encoder import Prompt, PromptEncoder
from quantmesh_gateway.text.stops import StopFilter, StopStrings
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import invalid
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion, TokenIds, ToolCall, Usage
from quantmesh_protos.v1.worker_pb2 import Group, Output, Submit, Vocabulary

Input = str | Sequence[int] | Conversation

_RANDOM_SEED = -1  # as in vLLM and llama.cpp


@dataclass(frozen=True)
class ModelText:
    """What the gateway knows of a model."""

    encoder: PromptEncoder
    vocab_size: int
    max_model_len: int

    def detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > limits.TOKENIZED:
            raise invalid("tokens", f"give at most {limits.TOKENIZED}")
        sampling.check_token_ids(token_ids or [0], self.vocab_size)
        return self.encoder.decode(token_ids)

    def vocabulary(self) -> Vocabulary:
        size = max(self.vocab_size, self.encoder.tokenizer.get_vocab_size())
        ends = [token for token in self.encoder.end_token_ids if token < self.vocab_size]
        return Vocabulary(tokenizer_json=self.encoder.spec.tokenizer_json, end_token_ids=ends, size=size)


@dataclass(frozen=True)
class GenerationRequest:
    """A request, whichever way it came."""

    inputs: Sequence[Input]  # prompts, or one conversation
    sampling: Mapping[str, Any]  # the fields of `SamplingParams` that it gives; the model has defaults for the rest
    add_special_tokens: bool = True
    structure_name: str = "structured_outputs"  # for errors
    cache_salt: str = ""  # only requests with the same one share cached prefixes

    @functools.cached_property
    def outputs(self) -> int:
        n = SamplingParams(n=self.sampling.get("n", 1)).n
        if not 1 <= len(self.inputs) * n <= limits.OUTPUTS:
            raise invalid("prompt", f"it is empty, or the prompts times n are more than {limits.OUTPUTS}")
        return len(self.inputs) * n


def plan(model: ModelText, request: GenerationRequest) -> list["Generation"]:
    """Makes a `Generation` for each output. Everything that is wrong with the request fails here."""
    params = sampling.from_fields({**model.encoder.defaults, **request.sampling})
    sampling.check_params(params, model.vocab_size)
    if suppressed := [token for token in model.encoder.spec.suppressed_token_ids if token < model.vocab_size]:
        params = params.model_copy(update={"logit_bias": dict.fromkeys(suppressed, -100.0) | (params.logit_bias or {})})
    if params.max_tokens and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"{params.min_tokens} is more than max_tokens, {params.max_tokens}")
    prompts = []
    for given in request.inputs:
        prompts.append(model.encoder.prompt(given, request.add_special_tokens, model.max_model_len))
        sampling.check_prompt(prompts[-1].token_ids, model.vocab_size, model.max_model_len)
    rules = grammar.build(model.encoder, params.structured_outputs, prompts[0].tools, request.structure_name)
    if rules and params.ignore_eos:
        raise invalid("ignore_eos", "it cannot be combined with structured output or tools")
    shared = Shared(model.encoder, prompts, params, rules, model.max_model_len, request.cache_salt)
    return [Generation(shared, index) for index in range(len(prompts) * params.n)]


class Shared:
    """What all the outputs of a request have in common, worked out once."""

    def __init__(
        self,
        encoder: PromptEncoder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        rules: str = "",
        max_model_len: int = 0,
        cache_salt: str = "",
    ) -> None:
        self.encoder, self.prompts, self.params = encoder, prompts, params
        self.stops = StopStrings(encoder, params.stop, params.skip_special_tokens)
        self.group = Group(
            id=secrets.randbits(63),
            prompts=[TokenIds(ids=prompt.token_ids) for prompt in prompts],
            sampling=sampling.to_message(params.model_copy(update={"stop": (), "structured_outputs": None})),
            end_token_ids=(*(() if params.ignore_eos else encoder.end_token_ids), *params.stop_token_ids),
            grammar=rules,
            max_model_len=max_model_len,
            cache_salt=cache_salt,
        )


def _seed(params: SamplingParams, index: int) -> int:
    """Chooses an output's seed. The gateway does that, so that any worker continues the same text."""
    if params.seed is None or params.seed == _RANDOM_SEED:
        return secrets.randbits(63)
    seed = (params.seed + index % params.n + 2**63) % 2**64 - 2**63
    return -(2**62) if seed == _RANDOM_SEED else seed  # vLLM, as the engine, would pick one at random


class Generation:
    """Turns one output's tokens into pieces of text, and can submit it again from where it is."""

    def __init__(self, shared: Shared, index: int = 0) -> None:
        encoder, params = shared.encoder, shared.params
        self.group, self.prompt_index = shared.group, index // params.n
        self.prompt = prompt = shared.prompts[self.prompt_index]
        self._shared, self._encoder, self._params, self._index = shared, encoder, params, index
        self._seed = _seed(params, index)
        self._detokenizer = Detokenizer(encoder.tokenizer, prompt.token_ids, params.skip_special_tokens)
        self._stops = StopFilter(self._shared.stops.strings)
        self._calls: CallParser | None = None
        self._markers: dict[int, str] = {}
        if prompt.tools.functions:
            form, opaque = encoder.call_format, encoder.opaque_tokens
            self._calls = CallParser(form, prompt.tools, after_text=not params.structured_outputs)
            self._markers = {opaque[marker]: marker for marker in form.markers if marker in opaque}
        self._tokens: list[int] = []
        self._cached = 0

    def remaining(self, alone: bool = False) -> Submit:
        """Makes the message that runs the output, from the tokens that it already has."""
        return Submit(
            group=self.group.id, prompt=self.prompt_index, seed=self._seed, resumed_token_ids=self._tokens, alone=alone
        )

    def advance(self, output: Output) -> Completion:
        """Take the engine's next token. A stop string may finish the result while the engine still goes on."""
        self._tokens.append(output.token_id)
        piece = Completion(index=self._index, token_ids=[output.token_id], finish_reason=output.finish_reason)
        self._write(piece, output.token_id)
        if output.HasField("logprobs"):
            piece.logprobs.append(output.logprobs)
        if len(self._tokens) == 1:
            self._cached = output.cached_tokens
            piece.MergeFrom(Completion(prompt_token_ids=self.prompt.token_ids, prompt=self.prompt.text))
            piece.prompt_logprobs.extend(output.prompt_logprobs)
        for position in (*piece.logprobs, *piece.prompt_logprobs):
            for each in (position.chosen, *position.top):
                each.token = self._encoder.token_bytes(each.token_id)
        if piece.finish_reason:
            counts = {"prompt_tokens": len(self.prompt.token_ids), "completion_tokens": len(self._tokens)}
            piece.usage.CopyFrom(Usage(**counts, cached_tokens=self._cached))
        return piece

    def _write(self, piece: Completion, token_id: int) -> None:
        """Adds a token's text and tool calls to a piece.

        Stop strings count in the content alone, so that they never cut a tool call.
        """
        ended, text, stops = piece.finish_reason, "", self._shared.stops
        if token_id in self._markers:
            text = self._detokenizer.flush() + self._markers[token_id]
        elif token_id in stops.stand_ins:
            text = self._detokenizer.flush() + stops.stand_ins[token_id]
        elif ended != "stop" or self._params.include_stop_str_in_output:
            text = self._detokenizer.push(token_id)
        text += self._detokenizer.flush() if ended else ""
        calls: list[ToolCall] = []
        if self._calls:
            text, calls = self._calls.push(text)
            text += self._calls.flush() if ended else ""
            piece.finish_reason = "tool_calls" if ended == "stop" and self._calls.calls else ended
        text = self._stops.push(text, armed=len(self._tokens) > self._params.min_tokens)
        if self._stops.stopped:
            piece.finish_reason = "stop"
            text += stops.spell(self._stops.match) if self._params.include_stop_str_in_output else ""
        else:
            text += self._stops.flush() if ended or calls else ""
            piece.tool_calls.extend(calls)
        piece.text = stops.hide(text)
