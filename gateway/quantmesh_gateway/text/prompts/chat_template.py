"""Renders conversations through a model's chat template, and tells what shape the reply will have."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from quantmesh_gateway.text.conversation import Conversation, Json, ToolUse, plain_messages, plain_tools, tool_use
from quantmesh_gateway.text.images.chat_images import ChatImages
from quantmesh_gateway.text.images.layouts import LAYOUTS
from quantmesh_gateway.text.prompts import content_forms, history
from quantmesh_gateway.text.prompts.probe import probe
from quantmesh_gateway.text.prompts.special_tokens import ControlTokens, mark_values, restore_marks, unmark
from quantmesh_gateway.text.prompts.traits import Render, TemplateTraits
from quantmesh_gateway.text.replies.formats import ReasoningFormat
from quantmesh_gateway.text.replies.patterns import PatternCompiler, example, tokens_in
from quantmesh_gateway.text.replies.shape import ReplyShape, Start
from quantmesh_gateway.text.sandbox import RefusedError, Sandbox, TooComplexError
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.v1.model_pb2 import TextSpec

# No template puts more characters than this between the start of a turn and its text.
_MAX_TAGS_LENGTH = 80
# FireFunction's template joins two variables of its own to its text: the tools as JSON, and the date.
_TAKES_FUNCTIONS = re.compile(r"\+ *functions *-?%}")
_UNKNOWN_CALLS = "the format of this model's tool calls is not known; name it with --tool-call-parser"


class _ProbedTemplate(NamedTuple):
    source: str
    traits: TemplateTraits
    compiler: PatternCompiler
    fitter: history.HistoryFitter
    forms: content_forms.ContentForms


class _RequestValues(NamedTuple):
    """Everything in a request that reaches the template."""

    messages: list[Json]
    functions: Mapping[str, Json]
    variables: Mapping[str, Any]
    images: ChatImages | None


class ChatTemplate:
    """A model's template for chats, and any second one for chats with tools. Each is probed when it is first used.

    `opaque_tokens` are the tokens that llguidance matches by id.
    """

    def __init__(
        self, spec: TextSpec, tokenizer: Tokenizer, opaque_tokens: Mapping[str, int], sandbox: Sandbox
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._opaque_tokens = opaque_tokens
        self._sandbox = sandbox
        self._added_tokens = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        self._image_layout = LAYOUTS[spec.images.tiling.kind] if spec.images.HasField("tiling") else None
        self._default_variables: Json = json.loads(spec.default_chat_template_kwargs or "{}")
        self._probed_by_source: dict[str, _ProbedTemplate] = {}

    @property
    def traits(self) -> TemplateTraits:
        """The traits of the template for chats with tools."""
        return self._template(with_tools=True).traits

    @functools.cached_property
    def controls(self) -> ControlTokens:
        reasoning = self.traits.reasoning_format
        call_tags = tokens_in(self.traits.call_format, self._added_tokens)
        thought_tags = tokens_in(reasoning, self._added_tokens)
        texts = [self._spec.chat_template, self._spec.tool_template, *history.ADDED_TAGS, *call_tags, *thought_tags]
        if self._image_layout:
            texts += [self._image_layout.as_written, *self._image_layout.paddings]
        # The tags of channels would let an earlier reply forge a turn, so they do not go back as tokens.
        has_channels = reasoning and reasoning.answer_opening
        return ControlTokens(self._tokenizer, "".join(texts), set() if has_channels else call_tags | thought_tags)

    def describe(self) -> Json:
        """Names the formats that were found."""
        traits = self.traits
        return {
            "tool_call_format": traits.call_format and traits.call_format.names[0],
            "template_takes_tools": traits.tools_place != "unknown",
            "reasoning_format": traits.reasoning_format and traits.reasoning_format.names[0],
            "thinking_switches": list(traits.switches),
        }

    def notices(self) -> list[str]:
        """Says what the model cannot do that a user may expect."""
        has_template = self._spec.chat_template or self._spec.tool_template
        if has_template and self._spec.tool_call_parser != "none" and not self.traits.call_format:
            return [f"Requests with tools will be refused: {_UNKNOWN_CALLS}"]
        return []

    def render(
        self, chat: Conversation, skip_thought: bool = False, images: ChatImages | None = None
    ) -> tuple[str, ReplyShape]:
        """Gives the prompt's text, and the shape of the reply.

        The text has marks where the request spells a control token; see `special_tokens.py`. With `skip_thought`, a
        thought that the template opens is closed at once. The messages may have the markers of `images`.
        """
        messages = plain_messages(chat.messages)
        functions = plain_tools(chat.tools)
        tools = tool_use(chat, functions)
        _check_options(chat)
        template = self._template(with_tools=bool(functions))
        traits = template.traits
        if tools.functions and not traits.call_format and self._spec.tool_call_parser != "none":
            raise invalid("tools", _UNKNOWN_CALLS)
        if tools.required and not traits.call_format:
            raise invalid("tool_choice", "no call can be forced, since --tool-call-parser is none; use auto")

        variables = self._default_variables | history.effort_variables(chat.reasoning_effort, traits)
        variables |= chat.chat_template_kwargs or {}
        # Where the prompt itself must teach the model to call, it lists only what may be called.
        shown_functions = tools.functions if traits.tools_place == "unknown" else functions
        text = self._render_marked(template, chat, _RequestValues(messages, shown_functions, variables, images))

        reasoning = traits.reasoning_format
        start = _reply_start(text, reasoning, messages[-1] if chat.continue_final_message else None)
        if reasoning and start == "thought" and (skip_thought or chat.reasoning_effort == "none"):
            text += example(reasoning.closing)
            start = "thought over"

        call_format = traits.call_format
        if call_format and tools.functions:
            if (text_name := call_format.text_opening.strip()) in tools.functions:
                raise invalid("tools", f"this model cannot tell a call of {text_name} from text; rename it")
            return text, ReplyShape(template.compiler, reasoning, call_format, tools, start)
        if call_format and text.endswith(call_format.marker):
            # The prompt leaves the choice between a call and text open, but only text can follow.
            text += call_format.text_opening
        return text, ReplyShape(template.compiler, reasoning, None, ToolUse(), start)

    def _template(self, with_tools: bool) -> _ProbedTemplate:
        source = (with_tools and self._spec.tool_template) or self._spec.chat_template
        if not source:
            raise InvalidArgumentError(
                "this model has no chat template; give one with --chat-template, or use completions"
            )
        if source not in self._probed_by_source:
            try:
                probed = self._probe(source, functools.partial(self._render_probe, source))
            except TooComplexError:
                # Each further chat would take as long, so the template counts as refusing them all.
                probed = self._probe(source, lambda *_: "")
            self._probed_by_source[source] = probed
        return self._probed_by_source[source]

    def _probe(self, source: str, render_as_given: Render) -> _ProbedTemplate:
        placeholder = self._image_layout.placeholder if self._image_layout else None
        forms = content_forms.probe_forms(render_as_given, placeholder)

        def render(messages: list[Json], variables: Json) -> str:
            return render_as_given(forms.fit(messages), variables)

        tool_call_parser = self._spec.tool_call_parser or "auto"
        reasoning_parser = self._spec.reasoning_parser or "auto"
        traits = probe(render, source, self._added_tokens, tool_call_parser, reasoning_parser)
        opaque = self._opaque_tokens
        tags = tokens_in(traits.call_format, opaque) | tokens_in(traits.reasoning_format, opaque)
        compiler = PatternCompiler({tag: opaque[tag] for tag in sorted(tags)})
        return _ProbedTemplate(source, traits, compiler, history.HistoryFitter(render, source, traits), forms)

    def _render_probe(self, source: str, messages: list[Json], variables: Json) -> str:
        try:
            return self._run(source, {"add_generation_prompt": False, **variables, "messages": messages})
        except TooComplexError:
            raise
        except RefusedError:
            return ""

    def _render_marked(self, template: _ProbedTemplate, chat: Conversation, values: _RequestValues) -> str:
        """Renders the request with as many marks as leave its text the same."""
        if self._spec.parse_special_tokens:
            return self._render_values(template, chat, values)
        lightly_marked = self._mark(values, self.controls.mark_spellings)
        fully_marked = self._mark(values, self.controls.mark_fragments)
        text = self._render_values(template, chat, lightly_marked)
        if fully_marked != lightly_marked:
            # A template that looks for a tag in a message may miss it among so many marks, and write something else.
            with contextlib.suppress(InvalidArgumentError):
                safer_text = self._render_values(template, chat, fully_marked)
                if unmark(safer_text) == unmark(text):
                    return safer_text
        return text

    def _mark(self, values: _RequestValues, mark: Callable[[str], str]) -> _RequestValues:
        try:
            return _RequestValues(
                [self.controls.mark_message(message, mark) for message in values.messages],
                {name: mark_values(function, mark) for name, function in values.functions.items()},
                {name: mark_values(value, mark) for name, value in values.variables.items()},
                values.images,
            )
        except RecursionError:
            raise InvalidArgumentError("the conversation is nested too deep, or contains itself") from None

    def _render_values(self, template: _ProbedTemplate, chat: Conversation, values: _RequestValues) -> str:
        add_generation_prompt = chat.add_generation_prompt is not False and not chat.continue_final_message
        variables = {"add_generation_prompt": add_generation_prompt, **values.variables}

        def run(messages: list[Json], tools: list[Json]) -> str:
            if values.images:
                messages = values.images.for_template(messages, template.forms.takes_images)
            fitted = template.forms.fit(messages)
            return self._run(template.source, {**variables, "messages": fitted, "tools": tools or None})

        try:
            text, fitted_messages = template.fitter.render(values.messages, values.functions, run)
        except RefusedError as error:
            raise InvalidArgumentError(f"the chat template {unmark(str(error))}") from None
        if not chat.continue_final_message:
            return text
        last_content = fitted_messages[-1]["content"]
        return _cut_after(text, last_content if isinstance(last_content, str) else values.messages[-1]["content"])

    def _run(self, source: str, variables: Json) -> str:
        variables = {**self._spec.special_tokens, "documents": None, "tools": None, **variables}
        if _TAKES_FUNCTIONS.search(source):
            functions = json.dumps(variables["tools"] or [], indent=4, ensure_ascii=False, default=str)
            # The time of day is left out, or no two prompts would share a cached prefix.
            variables = {"functions": functions, "datetime": time.strftime("%b %d %Y")} | variables
        seconds = _seconds_to_render(variables["messages"])
        return restore_marks(self._sandbox.run("render", source, variables, 2 * limits.BODY_BYTES, seconds=seconds))


def _check_options(chat: Conversation) -> None:
    variables = chat.chat_template_kwargs or {}
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt")
    if not isinstance(variables, dict) or {"messages", "tools"} & variables.keys():
        raise invalid("chat_template_kwargs", "give an object, without messages or tools")
    if not isinstance(chat.reasoning_effort, str | None):
        raise invalid("reasoning_effort", "give a word, such as none, low, medium or high")


def _seconds_to_render(messages: list[Json]) -> int:
    """Gives a template's time limit. Many look through all calls for each result, so it grows as a square."""
    size = len(messages) + sum(len(message.get("tool_calls", ())) for message in messages)
    return min(limits.SANDBOX_SECONDS + size**2 // limits.RENDERED_IN_A_SECOND**2, limits.RENDER_SECONDS)


def _cut_after(text: str, last_content: str) -> str:
    """Cuts a rendered chat after its last message. A template may have trimmed the message."""
    stripped = last_content.strip()
    if not stripped or stripped not in text:
        raise invalid("continue_final_message", "the last message is empty, or the chat template leaves it out")
    start = text.rindex(stripped)
    with_trailing_space = last_content.lstrip()
    kept = with_trailing_space if text.startswith(with_trailing_space, start) else stripped
    return text[: start + len(kept)]


def _reply_start(prompt: str, reasoning: ReasoningFormat | None, continued: Json | None) -> Start:
    """Tells where a prompt leaves off. `continued` is its last message, if the reply goes on from that."""
    if continued:
        may_be_thought = reasoning and not reasoning.answer_opening and continued["role"] == "assistant"
        if reasoning and may_be_thought and _ends_inside_thought(prompt, continued["content"], reasoning):
            return "thought"
        return "answer"
    ending = prompt[-_MAX_TAGS_LENGTH:].rstrip()
    if reasoning and ending.endswith(reasoning.opening):
        return "thought"
    if reasoning and ending.endswith(reasoning.closing) and not reasoning.answer_opening:
        return "thought over"
    return "start"


def _ends_inside_thought(prompt: str, last_content: str, reasoning: ReasoningFormat) -> bool:
    ending = prompt[-len(last_content) - _MAX_TAGS_LENGTH :]
    opened_by_template = ending.removesuffix(last_content).rstrip().endswith(reasoning.opening)
    was_opened = opened_by_template or reasoning.opening in last_content
    return was_opened and ending.rfind(reasoning.opening) > ending.rfind(reasoning.closing)
