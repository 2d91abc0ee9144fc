"""Renders conversations through a model's chat template, and tells what shape the reply will have."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer

from quantmesh_gateway.text.conversation import Conversation, Json, ToolUse, plain_messages, plain_tools, tool_use
from quantmesh_gateway.text.prompts import history
from quantmesh_gateway.text.prompts.probe import Traits, probe
from quantmesh_gateway.text.prompts.special_tokens import ControlTokens, mark_values, restore_marks, unmark
from quantmesh_gateway.text.replies.formats import ThoughtFormat
from quantmesh_gateway.text.replies.patterns import Speller, example, tokens_in
from quantmesh_gateway.text.replies.shape import ReplyShape, Start
from quantmesh_gateway.text.sandbox import RefusedError, Sandbox, TooComplexError, seconds_to_render
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.v1.model_pb2 import TextSpec

_TAGS_LENGTH = 80  # characters, more than a template puts between the start of a turn and its text
# FireFunction's template joins two variables of its own to its text: the tools as JSON, and the date.
_TAKES_FUNCTIONS = re.compile(r"\+ *functions *-?%}")
_UNKNOWN_CALLS = "the format of this model's tool calls is not known; name it with --tool-call-parser"


class ChatTemplate:
    """`opaque_tokens` are those that llguidance matches by id. The template is probed when it is first used."""

    def __init__(
        self, spec: TextSpec, tokenizer: Tokenizer, opaque_tokens: Mapping[str, int], sandbox: Sandbox
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._opaque = opaque_tokens
        self._sandbox = sandbox
        self._added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        self._probed: dict[str, tuple[Traits, Speller]] = {}  # by source
        self._fitters: dict[str, history.HistoryFitter] = {}  # by source

    @property
    def traits(self) -> Traits:
        """Those of the template for chats with tools."""
        return self._probe(self._source(with_tools=True))[0]

    @functools.cached_property
    def controls(self) -> ControlTokens:
        traits = self.traits
        templates = [self._spec.chat_template, self._spec.tool_template, *history.SPELLED_TAGS]
        markers = tokens_in(traits.calls, self._added)
        thought_tags = tokens_in(traits.thoughts, self._added)
        has_channels = traits.thoughts and traits.thoughts.answer_opening  # whose tags would let a reply forge a turn
        templates += [*markers, *thought_tags]
        return ControlTokens(self._tokenizer, "".join(templates), set() if has_channels else markers | thought_tags)

    def describe(self) -> Json:
        """Names the formats that were found."""
        traits = self.traits
        return {
            "tool_call_format": traits.calls and traits.calls.names[0],
            "template_takes_tools": traits.tools != "unknown",
            "reasoning_format": traits.thoughts and traits.thoughts.names[0],
            "thinking_switches": list(traits.switches),
        }

    def notices(self) -> list[str]:
        """Says what the model cannot do that a user may expect."""
        has_template = self._spec.chat_template or self._spec.tool_template
        if has_template and self._spec.tool_call_parser != "none" and not self.traits.calls:
            return [f"Requests with tools will be refused: {_UNKNOWN_CALLS}"]
        return []

    def render(self, chat: Conversation, skip_thought: bool = False) -> tuple[str, ReplyShape]:
        """The text has marks where the request spells a control token; see `special_tokens.py`.

        With `skip_thought`, a thought that the template opens is closed at once.
        """
        messages = plain_messages(chat.messages)
        functions = plain_tools(chat.tools)
        tools = tool_use(chat, functions)
        extra = chat.chat_template_kwargs or {}
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt")
        if not isinstance(extra, dict) or {"messages", "tools"} & extra.keys():
            raise invalid("chat_template_kwargs", "give an object, without messages or tools")
        if not isinstance(chat.reasoning_effort, str | None):
            raise invalid("reasoning_effort", "give a word, such as none, low, medium or high")
        source = self._source(bool(functions))
        traits, speller = self._probe(source)
        if tools.functions and not traits.calls and self._spec.tool_call_parser != "none":
            raise invalid("tools", _UNKNOWN_CALLS)
        if tools.required and not traits.calls:
            raise invalid("tool_choice", "no call can be forced, since --tool-call-parser is none; use auto")
        extra = history.effort_variables(chat.reasoning_effort, traits) | extra
        shown = tools.functions if traits.tools == "unknown" else functions
        text = self._fill_marked(functools.partial(self._fill, chat, source), messages, shown, extra)
        continued = messages[-1] if chat.continue_final_message else None
        start = _start(text, traits.thoughts, continued)
        if traits.thoughts and start == "thought" and (skip_thought or chat.reasoning_effort == "none"):
            text = text + example(traits.thoughts.closing)
            start = "thought over"
        calls = traits.calls if tools.functions else None
        if traits.calls and not calls and text.endswith(traits.calls.marker):  # Only text can follow.
            text += traits.calls.text_opening
        if calls and calls.text_opening.strip() in tools.functions:
            raise invalid(
                "tools", f"this model cannot tell a call of {calls.text_opening.strip()} from text; rename it"
            )
        return text, ReplyShape(speller, traits.thoughts, calls, tools if calls else ToolUse(), start)

    def _source(self, with_tools: bool) -> str:
        if source := (with_tools and self._spec.tool_template) or self._spec.chat_template:
            return source
        raise InvalidArgumentError("this model has no chat template; give one with --chat-template, or use completions")

    def _probe(self, source: str) -> tuple[Traits, Speller]:
        def render(messages: list[Json], variables: Json) -> str:
            try:
                return self._run(source, {"add_generation_prompt": False, **variables, "messages": messages})
            except TooComplexError:
                raise
            except RefusedError:
                return ""

        if source not in self._probed:
            parsers = (self._spec.tool_call_parser or "auto", self._spec.reasoning_parser or "auto")
            try:
                traits = probe(render, source, self._added, *parsers)
                self._fitters[source] = history.HistoryFitter(render, source, traits)
            except TooComplexError:  # each further chat of the probe would take as long
                traits = probe(lambda *_: "", source, self._added, *parsers)
                self._fitters[source] = history.HistoryFitter(lambda *_: "", source, traits)
            used = tokens_in(traits.calls, self._opaque) | tokens_in(traits.thoughts, self._opaque)
            self._probed[source] = traits, Speller({token: self._opaque[token] for token in sorted(used)})
        return self._probed[source]

    def _fill_marked(self, fill: Callable[..., str], *given: Any) -> str:
        if self._spec.parse_special_tokens:
            return fill(*given)
        lightly, fully = (self._mark(m, *given) for m in (self.controls.mark_spellings, self.controls.mark_fragments))
        text = fill(*lightly)
        if fully != lightly:
            # A template that looks for a tag in a message may miss it among so many marks, and write something else.
            with contextlib.suppress(InvalidArgumentError):
                if unmark(safer := fill(*fully)) == unmark(text):
                    text = safer
        return text

    def _mark(
        self, mark: Callable[[str], str], messages: list[Json], functions: Mapping[str, Json], extra: Mapping[str, Any]
    ) -> tuple[list[Json], Json, Json]:
        try:
            return (
                [self.controls.mark_message(message, mark) for message in messages],
                {name: mark_values(function, mark) for name, function in functions.items()},
                {name: mark_values(value, mark) for name, value in extra.items()},
            )
        except RecursionError:
            raise InvalidArgumentError("the conversation is nested too deep, or contains itself") from None

    def _fill(
        self,
        chat: Conversation,
        source: str,
        messages: list[Json],
        functions: Mapping[str, Json],
        extra: Mapping[str, Any],
    ) -> str:
        prompts = chat.add_generation_prompt is not False and not chat.continue_final_message

        def run(fitted: list[Json], tools: list[Json]) -> str:
            return self._run(
                source, {"add_generation_prompt": prompts, **extra, "messages": fitted, "tools": tools or None}
            )

        try:
            text, fitted = self._fitters[source].fill(messages, functions, run)
        except RefusedError as error:
            raise InvalidArgumentError(f"the chat template {unmark(str(error))}") from None
        last = fitted[-1]["content"]
        if chat.continue_final_message:
            return _cut_after(text, last if isinstance(last, str) else messages[-1]["content"])
        return text

    def _run(self, source: str, variables: Json) -> str:
        variables = {**self._spec.special_tokens, "documents": None, "tools": None, **variables}
        if _TAKES_FUNCTIONS.search(source):
            functions = json.dumps(variables["tools"] or [], indent=4, ensure_ascii=False, default=str)
            # The time of day is left out, or no two prompts would share a cached prefix.
            variables = {"functions": functions, "datetime": time.strftime("%b %d %Y")} | variables
        seconds = seconds_to_render(variables["messages"])
        return restore_marks(self._sandbox.run("render", source, variables, 2 * limits.BODY_BYTES, seconds=seconds))


def _cut_after(text: str, last: str) -> str:
    """Cuts a rendered chat after its last message. A template may have trimmed the message."""
    kept = next((each for each in (last.lstrip(), last.strip()) if each and each in text), None)
    if kept is None:
        raise invalid("continue_final_message", "the last message is empty, or the chat template leaves it out")
    start = text.rindex(last.strip())
    return text[: start + len(kept if text.startswith(kept, start) else last.strip())]


def _start(prompt: str, form: ThoughtFormat | None, continued: Json | None) -> Start:
    """Tells where a prompt leaves off. `continued` is its last message, if the reply goes on from that."""
    if continued and form and continued["role"] == "assistant" and not form.answer_opening:
        end = prompt[-len(continued["content"]) - _TAGS_LENGTH :]
        opened = form.opening in continued["content"] or end.removesuffix(continued["content"]).rstrip().endswith(
            form.opening
        )
        return "thought" if opened and end.rfind(form.opening) > end.rfind(form.closing) else "answer"
    if continued:
        return "answer"
    end = prompt[-_TAGS_LENGTH:].rstrip()
    if form and end.endswith(form.opening):
        return "thought"
    return "thought over" if form and end.endswith(form.closing) and not form.answer_opening else "start"
