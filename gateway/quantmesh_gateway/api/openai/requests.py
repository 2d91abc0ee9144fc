"""The bodies of REST requests: OpenAI's, with additions of vLLM and llama-server. See also `request_fields.py`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, WithJsonSchema

from quantmesh_gateway.api.openai.request_fields import REFUSED, Refusal, check_fields
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.infill import before_suffix
from quantmesh_gateway.text.prompt_encoder import Input
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import SamplingParams

_QUICKLY = Field(fail_fast=True)  # a million wrong items make one error, not a million
_TokenIds = Annotated[list[StrictInt], _QUICKLY]
_ANY_OBJECT = {"json_object": True}


def _objects(**fields: Json) -> WithJsonSchema:
    """Gives the type of a list of objects.

    For the API's description alone: `conversation.py` checks these, whichever way they come.
    """
    item = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return WithJsonSchema({"type": "array", "items": item})


_TEXT = {"type": "string"}
_FUNCTION = {"name": _TEXT, "description": _TEXT, "parameters": {"type": "object"}, "strict": {"type": "boolean"}}
_TOOLS = _objects(function={"type": "object", "properties": _FUNCTION}, type={"const": "function"})
_CALLS = _objects(function={"type": "object", "properties": {"name": _TEXT, "arguments": _TEXT}}, id=_TEXT)
_MESSAGES = _objects(
    role={"enum": ["user", "system", "developer", "assistant", "tool"]},
    content={"anyOf": [_TEXT, _objects(type={"const": "text"}, text=_TEXT).json_schema, {"type": "null"}]},
    tool_calls=_CALLS.json_schema or {},
    tool_call_id=_TEXT,
    reasoning_content=_TEXT,
)
_MessageList = Annotated[list[Json], _QUICKLY, _MESSAGES]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    refused: ClassVar[Mapping[str, Refusal]] = REFUSED

    model: str | None = Field(default=None, description="May be left out when one model is served.")

    @classmethod
    def read(cls, data: bytes) -> Self:
        if not isinstance(values := parse_json("body", data), dict):
            raise InvalidArgumentError("the body should be a JSON object")
        try:
            body = cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            wrong_prompt = name == "prompt" and first["type"] != "missing"
            raise invalid(
                name, "give a string, token ids, or a list of either" if wrong_prompt else first["msg"]
            ) from None
        check_fields(body.model_extra or {}, cls.refused)
        return body

    def _agreed(self, *names: str) -> Any:
        """The value of a field that has several names, or None."""
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        first = next(iter(given), "")
        for name, value in given.items():
            if value != given[first]:
                raise invalid(name, f"it differs from {first}, which means the same; give one of them")
        return given.get(first)


class _Messages(BaseModel):
    tools: Annotated[list[Json], _QUICKLY, _TOOLS] | None = None
    tool_choice: str | Json | None = Field(
        default=None, description="auto, none, required, a function, or allowed_tools."
    )
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = Field(
        default=None, description="none turns thinking off, and other words turn it on."
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self) -> Conversation:
        return Conversation(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Conversation)})


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    definition: Json | None = Field(default=None, alias="schema", description="Left out: any object.")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema", description="Where llama-server takes the schema.")

    def structure(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema and self.json_schema.definition is not None:
            return {"json": self.json_schema.definition}
        if self.type == "json_schema" and self.definition is None:
            misplaced = self.json_schema and {"type", "properties"} & (self.json_schema.model_extra or {}).keys()
            if not self.json_schema or misplaced:
                raise invalid("response_format", "give the schema as json_schema.schema")
        return {"json": self.definition} if self.definition else _ANY_OBJECT


class SamplingBody(Body):
    """The fields that completions and chats share. `SamplingParams` checks the ranges."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = Field(default=None, description="Only the same as n.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(default=None, description="In place of max_tokens.")
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = Field(default=None, description="-1: a random one.")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = Field(default=None, description="From -100 to 100, by token id.")
    stop: str | Annotated[list[str], _QUICKLY] | None = None
    stop_token_ids: _TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = Field(
        default=None, description="One of json, json_object, regex, choice and grammar."
    )
    cache_salt: str | None = Field(default=None, description="Only requests with the same one share cached prefixes.")
    grammar: str | None = Field(default=None, description="In GBNF or in Lark.")
    thinking_token_budget: int | None = Field(default=None, description="A thought is closed after this many tokens.")
    # The names of llama-server, and the older ones of vLLM.
    n_predict: int | None = Field(default=None, ge=-1, description="As max_tokens; -1 is no limit.")
    n_cmpl: int | None = Field(default=None, description="As n.")
    repeat_penalty: float | None = Field(default=None, description="As repetition_penalty.")
    thinking_budget_tokens: int | None = Field(default=None, description="As thinking_token_budget.")
    reasoning_budget_tokens: int | None = Field(default=None, description="As thinking_token_budget.")
    json_schema: Json | None = Field(default=None, description="As structured_outputs.json.")
    guided_json: Annotated[Json | str, Field(min_length=1)] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Annotated[list[str], _QUICKLY] | None = None

    def model_post_init(self, _: Any) -> None:
        """Puts what came under another name in the usual field."""
        self.n = self._agreed("n", "n_cmpl")
        self.repetition_penalty = self._agreed("repetition_penalty", "repeat_penalty")
        budget = self._agreed("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
        self.thinking_token_budget = None if budget == -1 else budget
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.n_predict is not None and "max_tokens" not in self.model_fields_set:
            self.max_tokens = None  # not the route's default
        if self.n_predict != -1:
            self.max_tokens = self._agreed("max_tokens", "n_predict")

    def _generation_request(
        self, inputs: Sequence[Input], add_special_tokens: bool = True, split_reasoning: bool | None = None, **own: Any
    ) -> GenerationRequest:
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it is not supported, unless it equals n")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "it is not supported in a stream; use echo with logprobs")
        penalized = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if penalized and (self.model_extra or {}).get("repeat_last_n") not in (None, -1):
            raise invalid("repeat_last_n", "it is not supported, since penalties have no window; leave it out")
        name, structure = self._structure()
        given = {key: getattr(self, key) for key in SamplingParams.model_fields.keys() - own} | own
        given["structured_outputs"] = structure
        sampling = {key: value for key, value in given.items() if value is not None}
        return GenerationRequest(inputs, sampling, add_special_tokens, name, self.cache_salt or "", split_reasoning)

    def _structure(self) -> tuple[str, Json | None]:
        """The one field that constrains the output, and its meaning as `structured_outputs`."""
        forms = {
            "structured_outputs": self.structured_outputs,
            "response_format": self.response_format and self.response_format.structure(),
            "json_schema": _ANY_OBJECT if self.json_schema == {} else self.json_schema and {"json": self.json_schema},
            "guided_json": self.guided_json is not None and {"json": self.guided_json},
            "grammar": self.grammar and {"grammar": self.grammar},
            "guided_grammar": self.guided_grammar is not None and {"grammar": self.guided_grammar},
            "guided_regex": self.guided_regex is not None and {"regex": self.guided_regex},
            "guided_choice": self.guided_choice is not None and {"choice": self.guided_choice},
        }
        given = {name: form for name, form in forms.items() if isinstance(form, dict) and form}
        if given.get("response_format") == _ANY_OBJECT and "json_schema" in given:  # llama-server takes the pair
            del given["response_format"]
        given |= self._own_structure()
        first, *others = given or ["structured_outputs"]
        if others:
            raise invalid(others[0], f"it cannot be combined with {first}")
        return first, given.get(first)

    def _own_structure(self) -> dict[str, Json]:
        """A route's own field that constrains the output, if the request has it."""
        return {}


class SingleOutputBody(SamplingBody):
    """For routes whose replies have one output, and no log-probabilities."""

    refused = REFUSED | {"logprobs": Refusal("use /v1/chat/completions or /v1/completions", (False,))}

    def _single_request(self, given: Input, **own: Any) -> GenerationRequest:
        for name, neutral in (("n", 1), ("prompt_logprobs", None), ("include_stop_str_in_output", False)):
            if getattr(self, name) not in (None, neutral):
                raise invalid(name, "it is not supported on this route; use /v1/chat/completions or /v1/completions")
        return self._generation_request([given], split_reasoning=True, logprobs=None, **own)


class CompletionRequest(SamplingBody):
    prompt: str | _TokenIds | Annotated[list[str], _QUICKLY] | Annotated[list[_TokenIds], _QUICKLY]
    max_tokens: int | None = Field(default=16, description="With echo it may be 0, to score the prompt alone.")
    logprobs: StrictInt | StrictBool | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    suffix: str | None = Field(default=None, description="The text after a gap, which the model then fills.")

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    @property
    def top_count(self) -> int | None:
        return None if self.logprobs is False or self.logprobs is None else int(self.logprobs)

    def generation_request(self) -> GenerationRequest:
        prompt: Any = self.prompt
        single = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        scored = [self.top_count if self.echo else None, self.prompt_logprobs]
        prompts = [prompt] if single else prompt
        if self.suffix and self.echo:
            raise invalid("echo", "it cannot be combined with suffix")
        return self._generation_request(
            before_suffix(prompts, self.suffix) if self.suffix else prompts,
            self.add_special_tokens is not False,
            max_tokens=1 if self.only_echoes else self.max_tokens,
            logprobs=self.top_count,
            prompt_logprobs=next((count for count in scored if count is not None), None),
        )


class ChatRequest(SamplingBody, _Messages):
    messages: _MessageList = Field(examples=[[{"role": "user", "content": "Hello"}]])
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.LOGPROBS)
    include_reasoning: bool | None = Field(default=None, description="false leaves the thought out of the reply.")
    reasoning_format: Literal["auto", "none", "deepseek"] | None = Field(
        default=None, description="deepseek moves the thought to reasoning_content, and none leaves it in the content."
    )

    def generation_request(self) -> GenerationRequest:
        for name in ("echo", "add_special_tokens", "suffix"):
            if (self.model_extra or {}).get(name):
                raise invalid(name, "it is not supported in chat; leave it out")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        split = {"none": False, "deepseek": True}.get(self.reasoning_format or "")
        return self._generation_request(
            [self.conversation()],
            split_reasoning=True if self.include_reasoning is False else split,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class TokenizeRequest(Body, _Messages):
    """The body of /tokenize: either a prompt or messages."""

    prompt: str | None = None
    messages: _MessageList | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = Field(default=None, description="As add_special_tokens.")
    return_token_strs: bool | None = None

    def model_post_init(self, _: Any) -> None:
        self.add_special_tokens = self._agreed("add_special_tokens", "add_special")

    def input(self) -> Input:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either this or messages")
        return self.conversation() if self.prompt is None else self.prompt


class DetokenizeRequest(Body):
    tokens: _TokenIds
