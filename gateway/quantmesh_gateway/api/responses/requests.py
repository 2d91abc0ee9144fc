"""The body of a request to /v1/responses, and its meaning as a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from quantmesh_gateway.api.openai import custom_tools
from quantmesh_gateway.api.openai.bodies import FAIL_FAST, ObjectList, SingleOutputBody
from quantmesh_gateway.api.openai.request_fields import Refusal, check_fields
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos.errors import invalid

_REFUSED_REASONING = {
    "mode": Refusal("use reasoning.effort", ("standard",)),
    "context": Refusal("the chat template decides which earlier thoughts the model sees", ("auto",)),
    "experimental": Refusal("leave it out", ({},)),
    # OpenRouter's
    "enabled": Refusal("use reasoning.effort"),
    "exclude": Refusal("pass over the reasoning items", (False,)),
    "max_tokens": Refusal("use thinking_token_budget"),
}
_TOOL_TYPES = ("function", "custom")
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = {"reasoning_text": "text", "summary_text": "text", "text": "text"}


class OfferedTool(NamedTuple):
    name: str  # within its namespace
    namespace: str | None
    is_custom: bool
    function: Json  # as a chat has it


class Reasoning(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    summary: str | None = Field(default=None, description="There are no summaries: the whole thought is returned.")


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: Json | None = Field(default=None, alias="schema")


class Text(BaseModel):
    format: TextFormat | None = None
    verbosity: str | None = Field(default=None, description="Only medium.")


class ResponsesRequest(SingleOutputBody):
    refused = SingleOutputBody.refused | {"prompt": Refusal("no prompts are stored here, so give instructions")}

    input: str | ObjectList | None = Field(default=None, examples=["Hello"])
    previous_response_id: str | None = Field(default=None, description="Its input and output come before this input.")
    store: bool | None = Field(default=None, description="false keeps the response out of the server's memory.")
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: ObjectList | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Annotated[list[str], FAIL_FAST] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Json | None = None

    def generation_request(
        self, earlier: Sequence[Json] = (), items: Sequence[Json] | None = None
    ) -> GenerationRequest:
        """`earlier` has the previous response's conversation, and `items` the input with its references looked up."""
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid("include", "logprobs are not supported; use /v1/chat/completions")
        check_fields((self.reasoning and self.reasoning.model_extra) or {}, _REFUSED_REASONING, "reasoning.")
        if self.text and self.text.verbosity not in (None, "medium"):
            raise invalid("text.verbosity", "it is not supported; ask for the length in a message")
        conversation = self._conversation(earlier, self.items() if items is None else items)
        return self._single_request(conversation, max_tokens=self._agreed("max_output_tokens", "max_tokens"))

    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []

    def offered_tools(self) -> dict[str, OfferedTool]:
        """By the name that the model knows each by."""
        found: dict[str, OfferedTool] = {}
        for tool in self.tools or ():
            is_group = tool.get("type") == "namespace" and isinstance(tool.get("tools"), list)
            namespace = tool.get("name") if is_group else None
            for each in tool["tools"] if is_group else [tool]:
                kind = each.get("type") if isinstance(each, dict) else each
                if not isinstance(each, dict) or kind not in _TOOL_TYPES:
                    raise invalid("tools", f"the type {kind!r:.40} is not supported; only function and custom are")
                if (name := _full_name(each.get("name"), namespace, "tools")) in found:
                    raise invalid("tools", f"two are named {name:.130}")
                given = custom_tools.as_function(each) if kind == "custom" else each
                function = {"name": name} | {key: given.get(key) for key in ("description", "parameters", "strict")}
                descriptions: list[Any] = [tool.get("description") if is_group else None, function["description"]]
                if all(isinstance(text, str) for text in descriptions):  # templates know nothing of namespaces
                    function["description"] = "\n".join(descriptions)
                found[name] = OfferedTool(each["name"], namespace, kind == "custom", function)
        return found

    def _dialect_structure(self) -> dict[str, Json]:
        form = self.text and self.text.format
        if not form or form.type == "text":
            return {}
        if form.type == "json_schema" and form.definition is None:
            raise invalid("text.format", "json_schema needs a schema")
        return {"text.format": {"json": form.definition} if form.type == "json_schema" else {"json_object": True}}

    def _conversation(self, earlier: Sequence[Json], items: Sequence[Json]) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in earlier:
            _add_item(messages, item, "previous_response_id")
        for at, item in enumerate(items):
            _add_item(messages, item, f"input[{at}]")
        if not messages or (self.input is None and not earlier):
            raise invalid("input", "give a string, or a list of at least one item")
        tools = [{"function": tool.function} for tool in self.offered_tools().values()]
        effort = self.reasoning.effort if self.reasoning else None
        choice = _choice(self.tool_choice)
        return Conversation(
            messages, tools, choice, self.parallel_tool_calls, self.chat_template_kwargs, reasoning_effort=effort
        )


def _full_name(name: Any, namespace: Any, field: str) -> str:
    if not isinstance(name, str):
        raise invalid(field, "a tool has no name")
    return f"{namespace}.{name}" if namespace else name


def _choice(given: Any) -> Any:
    """Puts a `tool_choice` in the form that a chat has."""
    if not isinstance(given, dict):
        return given
    if given.get("type") == "allowed_tools" and isinstance(tools := given.get("tools"), list):
        return {
            "type": "allowed_tools",
            "allowed_tools": {"mode": given.get("mode"), "tools": list(map(_choice, tools))},
        }
    if (kind := given.get("type")) not in _TOOL_TYPES:
        raise invalid("tool_choice", f"the type {kind!r:.40} is not supported; only function and custom are")
    return {"function": {"name": _full_name(given.get("name"), given.get("namespace"), "tool_choice")}}


def _add_item(messages: list[Json], item: Json, field: str) -> None:
    """Adds an input item. The items of one reply, its thought, its text and its calls, make one message."""

    def reply(*unless: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(key) for key in unless):
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type") or "message":
        case "message" if not isinstance(item.get("role"), str):
            raise invalid(field, "a message has no role")
        case "message" if item["role"] == "assistant":
            reply("content", "tool_calls")["content"] = _text(item.get("content"), _TEXT_PARTS, field)
        case "message":
            messages.append({"role": item["role"], "content": _text(item.get("content"), _TEXT_PARTS, field)})
        case "reasoning":  # another server's may be encrypted, and then only its summary can be read
            if thought := _text(item.get("content") or item.get("summary"), _THOUGHT_PARTS, field):
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        case "function_call" | "custom_tool_call" as kind:
            function = {
                "name": _full_name(item.get("name"), item.get("namespace"), field),
                "arguments": item.get("arguments")
                if kind == "function_call"
                else custom_tools.as_arguments(item, field),
            }
            reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        case "function_call_output" | "custom_tool_call_output":
            output = _text(item.get("output"), _TEXT_PARTS, field)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case kind:
            raise invalid(field, f"an item of type {kind!r:.40} is not supported")


def _text(content: Any, keys: dict[str, str], field: str) -> str:
    """Joins a content's parts. `keys` has the key of the text, by a part's type."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [{}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in keys:
            raise invalid(field, f"a part of type {kind!r:.40} is not supported; only text is")
        if not isinstance(text := part.get(keys[kind]), str):
            raise invalid(field, f"a part has no {keys[kind]}")
        texts.append(text)
    return "\n".join(texts)
