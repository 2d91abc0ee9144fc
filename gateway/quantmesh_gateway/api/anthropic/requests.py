"""The bodies of /v1/messages and /v1/messages/count_tokens, and their meaning as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from quantmesh_gateway.api.anthropic.messages import (
    MergedTurn,
    as_blocks,
    is_empty_prefill,
    system_messages,
    turn_messages,
)
from quantmesh_gateway.api.anthropic.tools import OfferedTools
from quantmesh_gateway.api.openai.bodies import SingleOutputBody
from quantmesh_gateway.api.openai.field_types import FAIL_FAST, ObjectList
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos.errors import invalid

_CHAT_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: str | None = Field(default=None, description="omitted leaves the thought's text out of the reply.")


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    format: OutputFormat | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | ObjectList = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] | None = Field(default=None, description="Of a system message.")
    output_config: OutputConfig | None = Field(default=None, description="Of a system message: a new effort.")


class CountRequest(SingleOutputBody):
    messages: Annotated[list[Turn], Field(fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]])]
    system: str | ObjectList | None = None
    tools: ObjectList | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(default=None, description="As output_config.format.")
    context_management: Json | None = Field(default=None, description="Only edits that keep everything.")
    chat_template_kwargs: Json | None = None
    stop_sequences: Annotated[list[str], FAIL_FAST] | None = None

    def conversation(self) -> Conversation:
        self._check()
        messages = system_messages(self.system)
        tools = OfferedTools(self.tools or [])
        for index, turn in enumerate(_merge_turns(self.messages)):
            messages += turn_messages(turn, tools, f"messages[{index}]")
        if messages and is_empty_prefill(messages[-1]):
            messages.pop()
        choice = self.tool_choice or ToolChoice(type="auto")
        return Conversation(
            messages,
            tools=tools.functions(),
            tool_choice=_CHAT_TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            reasoning_effort=self._reasoning_effort(),
        )

    def _check(self) -> None:
        if not self.messages:
            raise invalid("messages", "give a list of at least one message")
        edits = (self.context_management or {}).get("edits") or []
        if not isinstance(edits, list) or not all(map(_keeps_everything, edits)):
            raise invalid("context_management", "it is not supported; shorten the messages yourself")
        for config in self._output_configs():
            if config.format and config is not self.output_config:
                raise invalid("messages", "a message cannot set output_config.format; give it in the request")
            for name, value in (config.model_extra or {}).items():
                if value is not None:
                    raise invalid(f"output_config.{name:.40}", "it is not supported; use max_tokens or effort")

    def _output_configs(self) -> list[OutputConfig]:
        """Lists the request's config and then those of its messages, so that the last one counts."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return [config for config in configs if config]

    def _reasoning_effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        efforts = [config.effort for config in self._output_configs() if config.effort]
        if efforts:
            return efforts[-1]
        return "medium" if self.thinking else None


class MessagesRequest(CountRequest):
    max_tokens: int

    def generation_request(self) -> GenerationRequest:
        budget = self.thinking_token_budget
        if self.thinking and self.thinking.type == "enabled" and self.thinking.budget_tokens is not None:
            budget = self.thinking.budget_tokens
        return self._single_request(
            self.conversation(), stop=self._value_of_synonyms("stop_sequences", "stop"), thinking_token_budget=budget
        )

    def _dialect_constraints(self) -> dict[str, Json]:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        return {name: {"json": given.definition} for name, given in formats.items() if given}


def _keeps_everything(edit: Any) -> bool:
    return isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"})


def _merge_turns(messages: list[Turn]) -> list[MergedTurn]:
    """Joins consecutive messages of one role, and drops those that lasted only until the user's next message."""
    turns: list[MergedTurn] = []
    last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.clear_at == "next_user_message" and index < last_user_index:
            continue
        if not turns or turns[-1].role != message.role:
            turns.append(MergedTurn(message.role, []))
        turns[-1].earlier_blocks = len(turns[-1].blocks)
        turns[-1].blocks.extend(as_blocks(message.content, "messages"))
    return turns
