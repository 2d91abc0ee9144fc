"""A request, from its prompts to the last piece of each output. REST, gRPC and `LLM` all use it."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.grammars import request_grammar
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.output.reply_text import ReplyText
from quantmesh_gateway.text.output.stops import StopStrings
from quantmesh_gateway.text.prompts.encoder import Input, Prompt, PromptEncoder
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import example
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import invalid
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion, TokenIds, Usage
from quantmesh_protos.v1.worker_pb2 import Group, Output, Submit

_RANDOM_SEED = -1  # as in vLLM and llama.cpp


@dataclass(frozen=True)
class GenerationRequest:
    """A request, whichever way it came."""

    inputs: Sequence[Input]  # prompts, or one conversation
    sampling: Mapping[str, Any]  # the fields of `SamplingParams` that it gives; the model has defaults for the rest
    add_special_tokens: bool = True
    structure_name: str = "structured_outputs"  # for errors
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    split_reasoning: bool | None = None  # whether thoughts leave the content. None: as --reasoning-parser says

    @functools.cached_property
    def outputs(self) -> int:
        n = SamplingParams(n=self.sampling.get("n", 1)).n
        if not 1 <= len(self.inputs) * n <= limits.OUTPUTS:
            raise invalid("prompt", f"it is empty, or the prompts times n are more than {limits.OUTPUTS}")
        return len(self.inputs) * n


def plan(model: ModelText, request: GenerationRequest) -> list["Generation"]:
    """Makes a `Generation` for each output. Everything that is wrong with the request fails here."""
    model.require("generate")
    params = sampling.from_fields({**model.encoder.defaults, **request.sampling})
    sampling.check_params(params, model.vocab_size)
    if suppressed := [token for token in model.encoder.spec.suppressed_token_ids if token < model.vocab_size]:
        params = params.model_copy(update={"logit_bias": dict.fromkeys(suppressed, -100.0) | (params.logit_bias or {})})
    if params.max_tokens and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"{params.min_tokens} is more than max_tokens, {params.max_tokens}")
    budget, prompts = _thinking_budget(model, request, params), []
    for given in request.inputs:
        prompts.append(model.encoder.prompt(given, request.add_special_tokens, model.max_model_len, budget == 0))
        sampling.check_prompt(prompts[-1].token_ids, model.vocab_size, model.max_model_len)
    constraint = request_grammar.build(
        model.encoder, params.structured_outputs, prompts[0].reply, request.structure_name
    )
    if constraint.grammar and params.ignore_eos:
        raise invalid("ignore_eos", "it cannot be combined with structured output or tools")
    shared = Shared(model.encoder, prompts, params, constraint, model.max_model_len, request.cache_salt)
    split = request.split_reasoning
    if split is None:
        split = model.encoder.spec.reasoning_parser != "none"
    shared.group.adapter = model.adapter
    # Content that is held to a schema is that and nothing else.
    shared.splits_reasoning = split or bool(params.structured_outputs) or prompts[0].reply.tools.required
    if not prompts[0].reply.channels or params.thinking_token_budget is not None:  # some models need their channel
        shared.thinking_budget = budget
    return [Generation(shared, index) for index in range(len(prompts) * params.n)]


def _thinking_budget(model: ModelText, request: GenerationRequest, params: SamplingParams) -> int | None:
    chat, budget = request.inputs[0], params.thinking_token_budget
    if budget is None:
        declines = isinstance(chat, Conversation) and chat.reasoning_effort == "none"
        return 0 if declines and params.logprobs is None else None
    if not isinstance(chat, Conversation) or model.encoder.spec.reasoning_parser == "none":
        raise invalid("thinking_token_budget", "it needs a chat, and a --reasoning-parser other than none")
    if params.logprobs is not None:
        raise invalid(
            "thinking_token_budget", "it cannot be combined with logprobs, since no model scores the forced tokens"
        )
    return budget


class Shared:
    """What all the outputs of a request have in common, worked out once."""

    def __init__(
        self,
        encoder: PromptEncoder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        constraint: request_grammar.Constraint = request_grammar.FREE,
        max_model_len: int = 0,
        cache_salt: str = "",
    ) -> None:
        self.encoder, self.prompts, self.params = encoder, prompts, params
        self.types, self.splits_reasoning = constraint.types, False
        self.thinking_budget: int | None = None
        ends = () if params.ignore_eos else (*encoder.end_token_ids, *prompts[0].end_token_ids)
        own = {"stop": (), "structured_outputs": None, "thinking_token_budget": None}  # no worker needs these
        self.stops = StopStrings(encoder, params.stop, params.skip_special_tokens)
        self.group = Group(
            id=secrets.randbits(63),
            prompts=[TokenIds(ids=prompt.token_ids) for prompt in prompts],
            sampling=sampling.to_message(params.model_copy(update=own)),
            end_token_ids=(*ends, *params.stop_token_ids),
            grammar=constraint.grammar,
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
        self.needs_resubmit = False  # it has added tokens of its own, so it must be aborted and submitted again
        self._shared, self._encoder, self._params, self._index = shared, encoder, params, index
        self._seed = _seed(params, index)
        self._parser: ReplyParser | None = None
        watches_thought = shared.splits_reasoning or shared.thinking_budget is not None
        if prompt.reply.calls or (prompt.reply.thoughts and watches_thought):
            self._parser = ReplyParser(
                prompt.reply, shared.types, not shared.splits_reasoning, not params.structured_outputs
            )
        self._text = ReplyText(encoder, prompt, params, shared.stops, self._parser)
        self._tokens: list[int] = []
        self._cached = self._reasoning_tokens = self._spent = 0  # the last is without the thought's opening

    def to_submit(self, quarantined: bool = False) -> Submit:
        """Makes the message that runs the output, from the tokens that it already has."""
        self.needs_resubmit = False
        return Submit(
            group=self.group.id,
            prompt=self.prompt_index,
            seed=self._seed,
            resumed_token_ids=self._tokens,
            quarantined=quarantined,
        )

    def advance(self, output: Output) -> Completion:
        """Take the engine's next token. A stop string may finish the result while the engine still goes on."""
        piece, is_first = Completion(index=self._index, finish_reason=output.finish_reason), not self._tokens
        self._add(piece, [output.token_id])
        if not piece.finish_reason and (closing := self._forced_closing()):
            self._add(piece, closing)
            self.needs_resubmit = True
        if output.HasField("logprobs"):
            piece.logprobs.append(output.logprobs)
        if is_first:
            self._cached = output.cached_tokens
            piece.MergeFrom(Completion(prompt_token_ids=self.prompt.token_ids, prompt=self.prompt.text))
            piece.prompt_logprobs.extend(output.prompt_logprobs)
        for position in (*piece.logprobs, *piece.prompt_logprobs):
            for each in (position.chosen, *position.top):
                each.token = self._encoder.token_bytes(each.token_id)
        if piece.finish_reason:
            counts = {"prompt_tokens": len(self.prompt.token_ids), "completion_tokens": len(self._tokens)}
            piece.usage.CopyFrom(Usage(**counts, cached_tokens=self._cached, reasoning_tokens=self._reasoning_tokens))
        return piece

    @property
    def _thinking(self) -> bool:
        return bool(self._parser and self._parser.thinking)

    def _add(self, piece: Completion, token_ids: list[int]) -> None:
        was_thinking = self._thinking
        self._tokens += token_ids
        piece.token_ids.extend(token_ids)
        self._text.write(piece, token_ids)
        self._spent += was_thinking
        if self._shared.splits_reasoning and (was_thinking or self._thinking):
            self._reasoning_tokens += len(token_ids)

    def _forced_closing(self) -> list[int]:
        """The tokens that end a thought which has spent its budget, if the output has room for them and one more."""
        budget, shape = self._shared.thinking_budget, self.prompt.reply
        if (
            budget is None
            or not shape.thoughts
            or not (self._parser and self._parser.may_close_thought)
            or self._spent < budget
            or self._text.in_character
        ):
            return []
        answer = "" if shape.calls else example(shape.thoughts.answer_opening)
        closing = self._encoder.encode(shape.thoughts.closing + shape.thoughts.joint + answer, False)
        room = self.group.max_model_len - len(self.prompt.token_ids)
        return closing if len(self._tokens) + len(closing) < min(room, self._params.max_tokens or room) else []
