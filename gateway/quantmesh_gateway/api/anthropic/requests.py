"""The body of a request to /v1/messages, and its meaning as a conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from quantmesh_gateway.api.anthropic.signature import hidden_thought
from quantmesh_gateway.api.anthropic.tools import OfferedTools
from quantmesh_gateway.api.openai.bodies import FAIL_FAST, ObjectList, SingleOutputBody
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos.errors import invalid

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins its system prompt with a line for billing. It changes with each request, and spoils the cache.
_BILLING = "x-anthropic-billing-header:"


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
        blocks = _blocks(self.system or [], "system")
        system = "\n\n".join(text for each in blocks if not (text := _text(each, "system")).startswith(_BILLING))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        tools = OfferedTools(self.tools or [])
        for at, (role, content) in enumerate(_turns(self.messages)):
            field = f"messages[{at}]"
            messages += [_assistant(content, field)] if role == "assistant" else _others(role, content, tools, field)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()  # an empty prefill
        choice = self.tool_choice or ToolChoice(type="auto")
        return Conversation(
            messages,
            tools=tools.functions(),
            tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            reasoning_effort=self._effort(),
        )

    def _check(self) -> None:
        if not self.messages:
            raise invalid("messages", "give a list of at least one message")
        edits = (self.context_management or {}).get("edits") or []
        if not isinstance(edits, list) or not all(
            isinstance(e, dict) and e.get("keep") in ("all", {"type": "all"}) for e in edits
        ):
            raise invalid("context_management", "it is not supported; shorten the messages yourself")
        for config in self._output_configs():
            if config.format and config is not self.output_config:
                raise invalid("messages", "a message cannot set output_config.format; give it in the request")
            for name, value in (config.model_extra or {}).items():
                if value is not None:
                    raise invalid(f"output_config.{name:.40}", "it is not supported; use max_tokens or effort")

    def _output_configs(self) -> list[OutputConfig]:
        return [each for each in (self.output_config, *(turn.output_config for turn in self.messages)) if each]

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        efforts = [config.effort for config in self._output_configs() if config.effort]
        return efforts[-1] if efforts else "medium" if self.thinking else None


class MessagesRequest(CountRequest):
    max_tokens: int

    def generation_request(self) -> GenerationRequest:
        budget = self.thinking.budget_tokens if self.thinking and self.thinking.type == "enabled" else None
        return self._single_request(
            self.conversation(),
            stop=self._agreed("stop_sequences", "stop"),
            thinking_token_budget=self.thinking_token_budget if budget is None else budget,
        )

    def _dialect_structure(self) -> dict[str, Json]:
        forms = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        return {name: {"json": form.definition} for name, form in forms.items() if form}


def _turns(messages: list[Turn]) -> list[tuple[str, list[Json]]]:
    """Consecutive messages of one role are one turn. A system message may last only until the user's next."""
    turns: list[tuple[str, list[Json]]] = []
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    for at, message in enumerate(messages):
        if message.clear_at == "next_user_message" and at < last_user:
            continue
        if not turns or turns[-1][0] != message.role:
            turns.append((message.role, []))
        turns[-1][1].extend(_blocks(message.content, "messages"))
    return turns


def _blocks(content: Any, field: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise invalid(field, "give a string or a list of blocks")
    return content


def _text(block: Json, field: str, kind: str = "text") -> str:
    if block.get("type") != kind:
        raise invalid(field, f"a block of type {block.get('type')!r:.40} is not supported here; only text is")
    if not isinstance(text := block.get(kind), str):
        raise invalid(field, f"a block has no {kind}")
    return text


def _assistant(blocks: list[Json], field: str) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.get("type") == "thinking":
            thoughts.append(_text(block, field, "thinking") or hidden_thought(block.get("signature"), field))
        elif block.get("type") == "tool_use":
            calls.append(
                {"id": block.get("id"), "function": {"name": block.get("name"), "arguments": block.get("input")}}
            )
        elif block.get("type") != "redacted_thinking":  # which only the server that wrote it can read
            texts.append(_text(block, field))
    more = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "\n".join(filter(None, texts))} | {
        key: value for key, value in more.items() if value
    }


def _others(role: str, blocks: list[Json], tools: OfferedTools, field: str) -> Iterator[Json]:
    """A message for each tool's result, and then one for the text."""
    texts = []
    for block in blocks:
        if block.get("type") == "tool_result":
            result = "\n".join(
                tools.load(part.get("tool_name"), field) if part.get("type") == "tool_reference" else _text(part, field)
                for part in _blocks(block.get("content") or [], field)
            )
            content = f"Error: {result}" if block.get("is_error") else result  # templates have no flag for that
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        elif block.get("type") in ("tool_addition", "tool_removal"):
            tools.change(block, field)
        else:
            texts.append(_text(block, field))
    if texts or (not blocks and role == "user"):
        yield {"role": role, "content": "\n".join(texts)}
