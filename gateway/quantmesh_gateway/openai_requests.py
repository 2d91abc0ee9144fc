"""The bodies of REST requests: OpenAI's, with the additions of vLLM's server."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, WithJsonSchema

from quantmesh_gateway.conversation import Conversation, Json
from quantmesh_gateway.generation import Input, Order
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import SamplingParams

# Parameters of OpenAI and vLLM that would change the answer, each with the values that ask for nothing.
# Any other unknown field is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}

_QUICKLY = Field(fail_fast=True)  # a million wrong items make one error, not a million
_TokenIds = Annotated[list[StrictInt], _QUICKLY]


def _objects(**fields: Json) -> WithJsonSchema:
    """For the API's description alone: `conversation.py` checks these, whichever way they come."""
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
)
_MessageList = Annotated[list[Json], _QUICKLY, _MESSAGES]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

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
        for name, value in (body.model_extra or {}).items():
            if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
                raise invalid(name, "it is not supported; leave it out")
        return body


class _Messages(BaseModel):
    tools: Annotated[list[Json], _QUICKLY, _TOOLS] | None = None
    tool_choice: str | Json | None = Field(default=None, description="auto, none, required, or a function.")
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = Field(default=None, description="Passed to the chat template.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self) -> Conversation:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Conversation)}
        if self.reasoning_effort:
            effort = {"reasoning_effort": self.reasoning_effort}
            given["chat_template_kwargs"] = effort | (self.chat_template_kwargs or {})
        return Conversation(**given)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: Json | None = Field(default=None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if not self.json_schema or self.json_schema.definition is None:
            raise invalid("response_format", "json_schema.schema is required")
        return {"json": self.json_schema.definition}


class GenerationRequest(Body):
    """`SamplingParams` checks the ranges."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = Field(default=None, description="Only the same as n.")
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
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
    structured_outputs: Json | None = Field(default=None, description="One of json, json_object, regex and choice.")

    def _order(self, inputs: list[Input], add_special_tokens: bool = True, **own: Any) -> Order:
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it is not supported, unless it equals n")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "it is not supported in a stream; use echo with logprobs")
        given, name = {key: getattr(self, key) for key in SamplingParams.model_fields} | own, "structured_outputs"
        if structure := self.response_format and self.response_format.structure():
            if self.structured_outputs:
                raise invalid("response_format", "it cannot be combined with structured_outputs")
            given["structured_outputs"], name = structure, "response_format"
        return Order(
            inputs, {key: value for key, value in given.items() if value is not None}, add_special_tokens, name
        )


class CompletionRequest(GenerationRequest):
    prompt: str | _TokenIds | Annotated[list[str], _QUICKLY] | Annotated[list[_TokenIds], _QUICKLY]
    max_tokens: int | None = Field(default=16, description="With echo it may be 0, to score the prompt alone.")
    logprobs: StrictInt | StrictBool | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    @property
    def top_count(self) -> int | None:
        return None if self.logprobs is False or self.logprobs is None else int(self.logprobs)

    def order(self) -> Order:
        prompt: Any = self.prompt
        single = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        scored = [self.top_count if self.echo else None, self.prompt_logprobs]
        return self._order(
            [prompt] if single else prompt,
            self.add_special_tokens is not False,
            max_tokens=1 if self.only_echoes else self.max_tokens,
            logprobs=self.top_count,
            prompt_logprobs=next((count for count in scored if count is not None), None),
        )


class ChatRequest(GenerationRequest, _Messages):
    messages: _MessageList = Field(examples=[[{"role": "user", "content": "Hello"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.LOGPROBS)

    def order(self) -> Order:
        for name in ("echo", "add_special_tokens"):
            if (self.model_extra or {}).get(name):
                raise invalid(name, "it is not supported in chat; leave it out")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        return self._order(
            [self.conversation()],
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class TokenizeRequest(Body, _Messages):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: _MessageList | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def input(self) -> Input:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either this or messages")
        return self.conversation() if self.prompt is None else self.prompt


class DetokenizeRequest(Body):
    tokens: _TokenIds
