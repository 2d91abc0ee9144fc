"""The bodies of completions, chats and tokenizing. `request_fields.py` lists the fields that they do not take."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt, WithJsonSchema

from quantmesh_gateway.api.openai.bodies import Body, SamplingBody
from quantmesh_gateway.api.openai.custom_tools import to_function_form, to_function_forms
from quantmesh_gateway.api.openai.field_types import FAIL_FAST, TokenIdList
from quantmesh_gateway.api.openai.request_fields import refused_but
from quantmesh_gateway.api.openai.translations import translate_thinking
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_gateway.text.prompts.infill import before_suffix
from quantmesh_protos import limits
from quantmesh_protos.errors import invalid


def _objects(**fields: Json) -> WithJsonSchema:
    """Describes a list of objects for /openapi.json. The first field is required.

    This checks nothing: `conversation.py` checks these objects, whichever way they come.
    """
    item = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return WithJsonSchema({"type": "array", "items": item})


_TEXT = {"type": "string"}
_FUNCTION = {"name": _TEXT, "description": _TEXT, "parameters": {"type": "object"}, "strict": {"type": "boolean"}}
_CUSTOM = {"name": _TEXT, "description": _TEXT, "format": {"type": "object"}}
_TOOLS = _objects(
    type={"enum": ["function", "custom"]},
    function={"type": "object", "properties": _FUNCTION},
    custom={"type": "object", "properties": _CUSTOM},
)
_CALLS = _objects(
    id=_TEXT,
    function={"type": "object", "properties": {"name": _TEXT, "arguments": _TEXT}},
    custom={"type": "object", "properties": {"name": _TEXT, "input": _TEXT}},
)
_MESSAGES = _objects(
    role={"enum": ["user", "system", "developer", "assistant", "tool"]},
    content={"anyOf": [_TEXT, _objects(type={"const": "text"}, text=_TEXT).json_schema, {"type": "null"}]},
    tool_calls=_CALLS.json_schema or {},
    tool_call_id=_TEXT,
    reasoning_content=_TEXT,
)
_MessageList = Annotated[list[Json], FAIL_FAST, _MESSAGES]


class _ChatFields(BaseModel):
    """The fields of a `Conversation`, but for its messages, which only a chat requires."""

    tools: Annotated[list[Json], FAIL_FAST, _TOOLS] | None = None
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
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Conversation)}
        given["tools"] = to_function_forms(self.tools, "tools")
        given["tool_choice"] = to_function_form(self.tool_choice, "tool_choice")
        given["messages"] = [_with_function_calls(message) for message in given["messages"]]
        return Conversation(**given)

    def custom_tool_names(self) -> set[str]:
        definitions = (tool.get("custom") for tool in self.tools or () if tool.get("type") == "custom")
        return {str(definition.get("name")) for definition in definitions if isinstance(definition, dict)}


def _with_function_calls(message: Json) -> Json:
    """Rewrites a message's calls of custom tools as calls of functions."""
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": to_function_forms(calls, "tool_calls")}
    return message


class CompletionRequest(SamplingBody):
    refused = refused_but("raw", "parallel_tool_calls")

    prompt: str | TokenIdList | Annotated[list[str], FAIL_FAST] | Annotated[list[TokenIdList], FAIL_FAST]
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
        """The number of likeliest tokens to report at each position, or None for no log-probabilities."""
        if self.logprobs is None or self.logprobs is False:
            return None
        return int(self.logprobs)

    def generation_request(self) -> GenerationRequest:
        if self.suffix and self.echo:
            raise invalid("echo", "it cannot be combined with suffix")
        prompts = self._prompts()
        scores_echo = self.echo and self.top_count is not None
        return self._generation_request(
            before_suffix(prompts, self.suffix) if self.suffix else prompts,
            add_special_tokens=self.add_special_tokens is not False,
            # A worker generates at least one token, which the reply leaves out.
            max_tokens=1 if self.only_echoes else self.max_tokens,
            logprobs=self.top_count,
            prompt_logprobs=self.top_count if scores_echo else self.prompt_logprobs,
        )

    def _prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int))
        return [self.prompt] if is_single else list(self.prompt)


class ChatRequest(SamplingBody, _ChatFields):
    messages: _MessageList = Field(examples=[[{"role": "user", "content": "Hello"}]])
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.LOGPROBS)
    include_reasoning: bool | None = Field(default=None, description="false leaves the thought out of the reply.")
    reasoning_format: Literal["auto", "none", "deepseek"] | None = Field(
        default=None, description="deepseek moves the thought to reasoning_content, and none leaves it in the content."
    )

    @classmethod
    def _translate(cls, values: Json) -> None:
        super()._translate(values)
        translate_thinking(values)

    def generation_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        return self._generation_request(
            [self.conversation()],
            split_reasoning=self._split_reasoning(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def _split_reasoning(self) -> bool | None:
        """Tells whether thoughts leave the content. None leaves that to the model's --reasoning-parser."""
        if self.include_reasoning is False or self.reasoning_format == "deepseek":
            return True
        return False if self.reasoning_format == "none" else None


class TokenizeRequest(Body, _ChatFields):
    """The body of /tokenize: either a prompt or messages."""

    prompt: str | None = None
    messages: _MessageList | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = Field(default=None, description="As add_special_tokens.")
    return_token_strs: bool | None = None

    @classmethod
    def _translate(cls, values: Json) -> None:
        translate_thinking(values)

    def model_post_init(self, _: Any) -> None:
        self.add_special_tokens = self._value_of_synonyms("add_special_tokens", "add_special")

    def input(self) -> Input:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either this or messages")
        return self.conversation() if self.prompt is None else self.prompt


class DetokenizeRequest(Body):
    tokens: TokenIdList
