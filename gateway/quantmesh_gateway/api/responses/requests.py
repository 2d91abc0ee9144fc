"""The body of a request to /v1/responses, and its meaning as a conversation."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from quantmesh_gateway.api.openai.bodies import SingleOutputBody
from quantmesh_gateway.api.openai.field_types import FAIL_FAST, ObjectList
from quantmesh_gateway.api.openai.request_fields import Refusal, check_fields
from quantmesh_gateway.api.responses.items import add_item
from quantmesh_gateway.api.responses.tools import OfferedTool, chat_tool_choice, read_tools
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_protos.errors import invalid

_REFUSED_REASONING = {
    "mode": Refusal("use reasoning.effort", ("standard",)),
    "context": Refusal("the chat template decides which earlier thoughts the model sees", ("auto",)),
    "experimental": Refusal("leave it out", ({},)),
    # These are OpenRouter's.
    "enabled": Refusal("use reasoning.effort"),
    "exclude": Refusal("pass over the reasoning items", (False,)),
    "max_tokens": Refusal("use thinking_token_budget"),
}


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
        """Makes the request that the gateway runs.

        `earlier` is the previous response's conversation, and `items` is the input with its references looked up.
        """
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid("include", "logprobs are not supported; use /v1/chat/completions")
        if self.reasoning:
            check_fields(self.reasoning.model_extra or {}, _REFUSED_REASONING, "reasoning.")
        if self.text and self.text.verbosity not in (None, "medium"):
            raise invalid("text.verbosity", "it is not supported; ask for the length in a message")
        conversation = self._conversation(earlier, self.items() if items is None else items)
        return self._single_request(conversation, max_tokens=self._value_of_synonyms("max_output_tokens", "max_tokens"))

    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []

    def offered_tools(self) -> dict[str, OfferedTool]:
        return read_tools(self.tools or [])

    def _dialect_constraints(self) -> dict[str, Json]:
        text_format = self.text and self.text.format
        if not text_format or text_format.type == "text":
            return {}
        if text_format.type == "json_object":
            return {"text.format": {"json_object": True}}
        if text_format.definition is None:
            raise invalid("text.format", "json_schema needs a schema")
        return {"text.format": {"json": text_format.definition}}

    def _conversation(self, earlier: Sequence[Json], items: Sequence[Json]) -> Conversation:
        messages: list[Json] = []
        if self.instructions:
            add_item(messages, {"role": "system", "content": self.instructions}, "instructions")
        for item in earlier:
            add_item(messages, item, "previous_response_id")
        for index, item in enumerate(items):
            add_item(messages, item, f"input[{index}]")
        if not messages or (self.input is None and not earlier):
            raise invalid("input", "give a string, or a list of at least one item")
        return Conversation(
            messages,
            tools=[{"function": tool.function} for tool in self.offered_tools().values()],
            tool_choice=chat_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )
