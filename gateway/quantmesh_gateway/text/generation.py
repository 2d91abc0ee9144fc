"""A request, from its prompts to the last piece of each output. REST, gRPC and `LLM` all use it.

Workers know only tokens. So a thinking budget needs nothing of them: when it is spent, the output is submitted again
with the tokens of the closing tag, as it would be after a failover.
"""

import functools
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

# This seed asks for a random one, as in vLLM and llama.cpp.
_RANDOM_SEED = -1
_SUPPRESSING_BIAS = -100.0
# The gateway applies these parameters itself, so a worker gets them empty.
_GATEWAY_PARAMS = {"stop": (), "structured_outputs": None, "thinking_token_budget": None}


@dataclass(frozen=True)
class GenerationRequest:
    """A request, whichever way it came.

    Attributes:
        inputs: The prompts, or one conversation.
        sampling: The fields of `SamplingParams` that the request gives. The model has defaults for the rest.
        structure_name: The caller's name for `structured_outputs`, which errors use.
        cache_salt: Only requests with the same salt share cached prefixes.
        split_reasoning: Whether reasoning is taken out of the content. None leaves that to --reasoning-parser.
        key_digest: The digest of the caller's API key, if there is one. No two keys share cached prefixes.
        priority: A lower one is served sooner.
        dialect_defaults: Sampling fields that count where neither the request nor the model has a value.
    """

    inputs: Sequence[Input]
    sampling: Mapping[str, Any]
    add_special_tokens: bool = True
    structure_name: str = "structured_outputs"
    cache_salt: str = ""
    split_reasoning: bool | None = None
    key_digest: str = ""
    priority: int = 0
    dialect_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def worker_salt(self) -> str:
        """The salt of the prefix cache. A digest has no colon, so no `cache_salt` can pass for another key."""
        return hashlib.sha256(f"{self.key_digest}:{self.cache_salt}".encode()).hexdigest()

    @functools.cached_property
    def outputs(self) -> int:
        count = len(self.inputs) * SamplingParams(n=self.sampling.get("n", 1)).n
        if not 1 <= count <= limits.OUTPUTS:
            raise invalid("prompt", f"it is empty, or the prompts times n are more than {limits.OUTPUTS}")
        return count


def plan(model: ModelText, request: GenerationRequest) -> list["Generation"]:
    """Makes a `Generation` for each output. Everything that is wrong with the request fails here."""
    model.require("generate")
    encoder = model.encoder
    params = _sampling_params(model, request)
    budget = _thinking_budget(model, request, params)

    prompts = []
    for given in request.inputs:
        prompt = encoder.prompt(given, request.add_special_tokens, model.max_model_len, skip_thought=budget == 0)
        sampling.check_prompt(prompt.token_ids, model.vocab_size, model.max_model_len)
        encoder.checked_images.check(prompt.images, request.worker_salt)
        prompts.append(prompt)

    shape = prompts[0].reply
    constraint = request_grammar.build(encoder, params.structured_outputs, shape, request.structure_name)
    if constraint.grammar and params.ignore_eos:
        raise invalid("ignore_eos", "it cannot be combined with structured output or tools")

    wants_split = request.split_reasoning
    if wants_split is None:
        wants_split = encoder.spec.reasoning_parser != "none"
    # Content that is held to a schema must be nothing else.
    splits_reasoning = wants_split or bool(params.structured_outputs) or shape.tools.required
    if shape.channel_format and params.thinking_token_budget is None:
        # Some models need their reasoning channel, so only an explicit budget closes it.
        budget = None

    prepared = PreparedRequest(
        encoder,
        prompts,
        params,
        constraint=constraint,
        max_model_len=model.max_model_len,
        cache_salt=request.worker_salt,
        adapter=model.adapter,
        splits_reasoning=splits_reasoning,
        thinking_budget=budget,
        priority=request.priority,
        caller=request.key_digest,
    )
    return [Generation(prepared, index) for index in range(len(prompts) * params.n)]


def _sampling_params(model: ModelText, request: GenerationRequest) -> SamplingParams:
    """Checks the request's parameters, after adding the model's defaults and its suppressed tokens."""
    params = sampling.from_fields({**request.dialect_defaults, **model.encoder.defaults, **request.sampling})
    sampling.check_params(params, model.vocab_size)
    suppressed = [token_id for token_id in model.encoder.spec.suppressed_token_ids if token_id < model.vocab_size]
    if suppressed:
        logit_bias = dict.fromkeys(suppressed, _SUPPRESSING_BIAS) | (params.logit_bias or {})
        params = params.model_copy(update={"logit_bias": logit_bias})
    if params.max_tokens and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"{params.min_tokens} is more than max_tokens, {params.max_tokens}")
    return params


def _thinking_budget(model: ModelText, request: GenerationRequest, params: SamplingParams) -> int | None:
    first_input = request.inputs[0]
    if params.thinking_token_budget is None:
        wants_no_reasoning = isinstance(first_input, Conversation) and first_input.reasoning_effort == "none"
        return 0 if wants_no_reasoning and params.logprobs is None else None
    if not isinstance(first_input, Conversation) or model.encoder.spec.reasoning_parser == "none":
        raise invalid("thinking_token_budget", "it needs a chat, and a --reasoning-parser other than none")
    if params.logprobs is not None:
        raise invalid(
            "thinking_token_budget", "it cannot be combined with logprobs, since no model scores the forced tokens"
        )
    return params.thinking_token_budget


class PreparedRequest:
    """What all the outputs of a request have in common. Its `group` is the part that a worker gets, once."""

    def __init__(
        self,
        encoder: PromptEncoder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        constraint: request_grammar.Constraint = request_grammar.UNCONSTRAINED,
        max_model_len: int = 0,
        cache_salt: str = "",
        adapter: str = "",
        splits_reasoning: bool = False,
        thinking_budget: int | None = None,
        priority: int = 0,
        caller: str = "",
    ) -> None:
        self.encoder = encoder
        self.prompts = prompts
        self.params = params
        self.signatures = constraint.signatures
        self.splits_reasoning = splits_reasoning
        self.thinking_budget = thinking_budget
        self.stops = StopStrings(encoder, params.stop, params.skip_special_tokens)
        end_token_ids = () if params.ignore_eos else (*encoder.end_token_ids, *prompts[0].end_token_ids)
        self.group = Group(
            id=secrets.randbits(63),
            prompts=[TokenIds(ids=prompt.token_ids) for prompt in prompts],
            sampling=sampling.to_message(params.model_copy(update=_GATEWAY_PARAMS)),
            end_token_ids=(*end_token_ids, *params.stop_token_ids),
            grammar=constraint.grammar,
            max_model_len=max_model_len,
            cache_salt=cache_salt,
            adapter=adapter,
            images=prompts[0].images,
            priority=priority,
            caller=caller,
        )

    def new_parser(self, prompt: Prompt) -> ReplyParser | None:
        """Makes a parser for one output, or gives None if its text needs no parsing."""
        shape = prompt.reply
        watches_thought = self.splits_reasoning or self.thinking_budget is not None
        if not shape.call_format and not (shape.reasoning_format and watches_thought):
            return None
        return ReplyParser(
            shape,
            self.signatures,
            keep_thought=not self.splits_reasoning,
            calls_after_text=not self.params.structured_outputs,
        )


def _seed(params: SamplingParams, index: int) -> int:
    """Chooses an output's seed. The gateway does that, so that any worker continues the same text."""
    if params.seed is None or params.seed == _RANDOM_SEED:
        return secrets.randbits(63)
    # The sum wraps around as an int64 does.
    seed = (params.seed + index % params.n + 2**63) % 2**64 - 2**63
    # vLLM, as the engine, would replace this one seed by a random one.
    return -(2**62) if seed == _RANDOM_SEED else seed


class Generation:
    """Turns one output's tokens into pieces of text, and can submit it again from where it is."""

    def __init__(self, request: PreparedRequest, index: int = 0) -> None:
        self.group = request.group
        self.prompt_index = index // request.params.n
        self.prompt = request.prompts[self.prompt_index]
        # This is set when tokens have been forced, which the worker does not know of. The caller must then abort the
        # output and submit it again.
        self.needs_resubmit = False
        self._request = request
        self._index = index
        self._seed = _seed(request.params, index)
        self._parser = request.new_parser(self.prompt)
        self._text = ReplyText(request.encoder, self.prompt, request.params, request.stops, self._parser)
        self._token_ids: list[int] = []
        self._cached_tokens = 0
        self._reasoning_tokens = 0
        # Unlike the reasoning tokens, this count leaves out the thought's opening.
        self._budget_spent = 0

    def to_submit(self, quarantined: bool = False) -> Submit:
        """Makes the message that runs the output, from the tokens that it already has."""
        self.needs_resubmit = False
        return Submit(
            group=self.group.id,
            prompt=self.prompt_index,
            seed=self._seed,
            resumed_token_ids=self._token_ids,
            quarantined=quarantined,
        )

    def advance(self, output: Output) -> Completion:
        """Takes the engine's next token. A stop string may finish the result while the engine still goes on."""
        is_first = not self._token_ids
        piece = Completion(index=self._index, finish_reason=output.finish_reason)
        self._append(piece, [output.token_id])
        if not piece.finish_reason and (closing := self._forced_closing()):
            self._append(piece, closing)
            self.needs_resubmit = True

        if output.HasField("logprobs"):
            piece.logprobs.append(output.logprobs)
        if is_first:
            self._cached_tokens = output.cached_tokens
            piece.MergeFrom(Completion(prompt_token_ids=self.prompt.token_ids, prompt=self.prompt.text))
            piece.prompt_logprobs.extend(output.prompt_logprobs)
        for position in (*piece.logprobs, *piece.prompt_logprobs):
            for logprob in (position.chosen, *position.top):
                logprob.token = self._request.encoder.token_bytes(logprob.token_id)

        if piece.finish_reason:
            piece.usage.CopyFrom(self._usage())
        return piece

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.prompt.token_ids),
            completion_tokens=len(self._token_ids),
            cached_tokens=self._cached_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )

    @property
    def _is_thinking(self) -> bool:
        return bool(self._parser and self._parser.thinking)

    def _append(self, piece: Completion, token_ids: list[int]) -> None:
        was_thinking = self._is_thinking
        self._token_ids += token_ids
        piece.token_ids.extend(token_ids)
        self._text.write(piece, token_ids)
        if was_thinking:
            self._budget_spent += 1
        if self._request.splits_reasoning and (was_thinking or self._is_thinking):
            self._reasoning_tokens += len(token_ids)

    def _forced_closing(self) -> list[int]:
        """Gives the tokens that end a thought which has spent its budget, if there is room for them and one more."""
        budget = self._request.thinking_budget
        shape = self.prompt.reply
        reasoning = shape.reasoning_format
        if budget is None or self._budget_spent < budget or not reasoning:
            return []
        if not (self._parser and self._parser.may_close_thought) or self._text.in_character:
            return []
        # With tools, the model must still be free to choose between an answer and a call.
        answer_opening = "" if shape.call_format else example(reasoning.answer_opening)
        closing_text = reasoning.closing + reasoning.channel_separator + answer_opening
        closing = self._request.encoder.encode(closing_text, add_special_tokens=False)
        room = self.group.max_model_len - len(self.prompt.token_ids)
        max_tokens = min(room, self._request.params.max_tokens or room)
        return closing if len(self._token_ids) + len(closing) < max_tokens else []
