"""Writes the grammar of a whole reply, around the rules of its answer and of its calls' arguments."""

from collections.abc import Callable, Collection, Mapping, Sequence

from quantmesh_gateway.text.grammars.rules import ANY_TEXT, FREE_TEXT, NO_TEXT, ReplyRules
from quantmesh_gateway.text.replies.formats import CallFormat, Pattern, ReasoningFormat
from quantmesh_gateway.text.replies.patterns import NEWLINES, PatternCompiler, alternatives, any_of, concatenate, escape
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, first_tag


def reply_rules(shape: ReplyShape, answer_rule: str, argument_rules: Mapping[str, str], tags: Collection[int]) -> str:
    """Writes the start rule, and the rules that it needs besides those that are named here.

    `answer_rule` names the rule of a structured answer, or is empty. `argument_rules` names each function's rule.
    """
    rules = ReplyRules(shape.compiler, "reply", tags)
    layout = _Layout(shape, rules, answer_rule, argument_rules)
    return f"start: {layout.start()}\n{rules}"


class _Layout:
    """Each method defines the rules for one part of a reply, and gives an expression for that part."""

    def __init__(
        self, shape: ReplyShape, rules: ReplyRules, answer_rule: str, argument_rules: Mapping[str, str]
    ) -> None:
        self._shape = shape
        self._rules = rules
        self._answer_rule = answer_rule
        self._argument_rules = argument_rules
        self._lark = shape.compiler.lark
        self._calls = self._calls_after_marker(shape.call_format) if shape.call_format else ""
        self._allows_free_text = not answer_rule and not shape.tools.required

    def start(self) -> str:
        shape = self._shape
        rules = self._rules
        if shape.channel_format:
            return self._channels(shape.channel_format)
        body = rules.add(self._body())
        reasoning = shape.reasoning_format
        if reasoning and shape.start == "thought":
            return self._thought(reasoning, body)
        may_think = shape.may_open_thought if self._allows_free_text else shape.start == "start"
        if not reasoning or not may_think:
            return body
        # The opening is lazy, or free text would swallow it.
        opening = rules.until(f"~{reasoning.opening}", NO_TEXT)
        options = [body, f"{opening} {self._thought(reasoning, body)}"]
        # Free text may begin with a closing anyway.
        if shape.may_skip_thought and not self._allows_free_text:
            closing = rules.until(f"~{reasoning.closing}", NO_TEXT)
            options.append(f"{closing} /{NEWLINES}/ {body}")
        return " | ".join(options)

    def _thought(self, reasoning: ReasoningFormat, body: str) -> str:
        """Matches a thought from after its opening, and the rest of the reply."""
        call_format = self._shape.call_format_in_thought
        rules = self._rules
        thought = rules.new_name()
        after_marker = rules.new_name()
        delimiters = [reasoning.closing, *([call_format.marker] if call_format else [])]
        newlines = "" if reasoning.answer_opening or self._allows_free_text else f"/{NEWLINES}/"

        def endings(text: str) -> list[str]:
            options = [f"{rules.until(reasoning.closing, text)} {newlines} {body}"]
            if call_format:
                options.append(f"{rules.until(call_format.marker, text)} {after_marker}")
            if self._allows_free_text:
                options.append(f"{text}?")
            return options

        rules.define(thought, f"{rules.text_with_tags(*delimiters)} ({' | '.join(endings(FREE_TEXT))})")
        if call_format and call_format.ends_thought:
            rules.define(after_marker, self._calls)
        elif call_format:
            # If the thought goes on after the calls, they were only a draft.
            more_text = self._after_stray_marker(thought, delimiters, endings)
            rules.define(after_marker, f"{self._calls} {thought}? | {more_text}")
        return thought

    def _body(self) -> str:
        """Matches what follows any thought: the answer, the calls, or both."""
        shape = self._shape
        call_format = shape.call_format
        if not call_format:
            return self._answer_rule
        marker = self._lark(f"~{call_format.marker}") + ("?" if call_format.marker_optional else "")
        only_calls = f"{marker} {self._calls}"
        if shape.tools.required:
            return only_calls
        if self._allows_free_text and not shape.text_opening:
            return self._text_and_calls(call_format, bare_calls=call_format.marker_optional or not call_format.marker)
        text = self._answer_rule or self._text_and_calls(call_format, bare_calls=False)
        return f"{self._lark(shape.text_opening)} {text} | {only_calls}"

    def _text_and_calls(self, call_format: CallFormat, bare_calls: bool) -> str:
        """Matches free text, and then any calls. With `bare_calls`, calls at the very start need no marker."""
        rules = self._rules
        marker = call_format.marker
        reasoning = self._shape.reasoning_format
        name = rules.new_name()
        after_marker = rules.new_name() if call_format.common_marker else self._calls
        # Where two sets of tokens overlap, llguidance follows only one of them.
        delimiters = [marker, *([reasoning.opening] if reasoning else [])]

        def endings(text: str) -> list[str]:
            if not marker:
                return [f"{text}?"]
            # A model may write the marker out as text, even where it has a token.
            markers = [rules.add(rules.terminal(f"{text} /{escape(marker)}/"), "[lazy]")]
            if self._shape.compiler.first_token(marker) is not None:
                markers.append(rules.until(marker, text))
            return [f"{text}?", f"({' | '.join(markers)}) {after_marker}"]

        text = self._text_unlike_a_call(PatternCompiler({})) if bare_calls else FREE_TEXT
        rules.define(name, f"{rules.text_with_tags(*delimiters, text=text)} ({' | '.join(endings(text))})")
        if call_format.common_marker:
            rules.define(after_marker, f"{self._calls} | {self._after_stray_marker(name, delimiters, endings)}")
        return f"{name} | {self._calls}" if bare_calls else name

    def _after_stray_marker(
        self, text_rule: str, delimiters: Sequence[str], endings: Callable[[str], list[str]]
    ) -> str:
        """Goes on with the text of `text_rule`, after a marker that begins no call."""
        text = self._text_unlike_a_call(self._shape.compiler)
        tag = self._rules.up_to_tag(*delimiters, *self._shape.first_head, text=text)
        options = endings(text)
        if tag:
            options.append(f"{tag} {text_rule}")
        return " | ".join(options)

    def _text_unlike_a_call(self, compiler: PatternCompiler) -> str:
        """Matches any text that does not begin as a call does. No text holds a call's start if that has a token."""
        heads = tuple(head for head in self._shape.first_head if compiler.first_token(head) is None)
        if not heads:
            return FREE_TEXT
        names = any_of(self._shape.tools.functions)
        return self._rules.terminal(f"{FREE_TEXT} & ~/{compiler.regex(heads, name=names)}{ANY_TEXT}/")

    def _channels(self, channels: ReasoningFormat) -> str:
        """Matches a whole reply in a format whose thoughts, answers and calls are each a channel."""
        shape = self._shape
        rules = self._rules
        separator = f"{self._lark(channels.channel_separator)}?" if channels.channel_separator else ""
        closing = alternatives(channels.answer_closing)[0]
        any_channel = rules.new_name()
        thought = self._thought(channels, any_channel)
        thought_channel = f"{self._lark(channels.opening)} {thought}"
        calls_channel = f"{self._lark(shape.call_format.marker)} {self._calls} {separator}" if shape.call_format else ""

        if shape.tools.required:
            # Some templates put an empty answer before the calls.
            answer = f"{self._lark(closing)} {separator} {calls_channel}"
        elif self._answer_rule:
            answer = f"{self._answer_rule} ({self._lark(closing)} {separator})?"
        else:
            closed = f"{rules.until(closing)} {separator} ({calls_channel} | {thought_channel})?"
            answer = f"{rules.text_with_tags(closing)} ({FREE_TEXT}? | {closed})"
        answer_channel = f"{self._lark(channels.answer_opening)} {answer}"

        options = filter(None, [calls_channel, thought_channel, answer_channel])
        rules.define(any_channel, f"{separator} ({' | '.join(options)})")
        return {"answer": answer, "thought": thought}.get(shape.start, any_channel)

    def _calls_after_marker(self, call_format: CallFormat) -> str:
        if call_format.has_values("python"):
            return self._python_calls(call_format)
        tail = call_format.tail
        if call_format.has_values("raw"):
            # The rule of raw parameters takes the tail's first tag itself.
            whole_tail = alternatives(tail)[0]
            tail = whole_tail.removeprefix(first_tag(whole_tail))

        def call_after(before: Pattern) -> str:
            options = self._head_and_arguments(self._lark, concatenate(before, call_format.head))
            return self._rules.add(f"({options}) {self._lark(tail)}")

        may_repeat = call_format.separator and self._shape.tools.parallel
        more_calls = f"{call_after(call_format.separator)}*" if may_repeat else ""
        first_call = call_after(call_format.opening)
        return self._rules.add(f"{first_call} {more_calls} {self._lark(call_format.closing)} {self._lark('~')}?")

    def _python_calls(self, call_format: CallFormat) -> str:
        """Matches a list of calls in Python's syntax.

        A call's tail is one lexeme with what follows it, since only both together end a string; see `keywords.py`.
        """
        rules = self._rules
        tools = self._shape.tools
        next_head = concatenate(call_format.tail, call_format.separator, call_format.head)
        ending = rules.lazy(concatenate(call_format.tail, call_format.closing))
        offered_names = any_of([*tools.functions, *tools.barred])
        rules.define(CALL_ENDING, f"{ending} | {rules.lazy(next_head, name=offered_names)}")

        more_calls = f"{rules.add(self._head_and_arguments(rules.lazy, next_head))}*" if tools.parallel else ""
        if overruled_names := any_of(self._shape.overruled_names):
            # The list is closed in place of a call that may not follow.
            ending = f"({ending} | {rules.lazy(next_head, name=overruled_names)} {self._lark(call_format.closing)})"
        first_call = rules.add(self._head_and_arguments(self._lark, self._shape.first_head))
        return rules.add(f"{first_call} {more_calls} {ending} {self._lark('~')}?")

    def _head_and_arguments(self, compile_head: Callable[..., str], head: Pattern) -> str:
        """Matches the head with any function's name, and then that function's arguments."""
        return " | ".join(
            f"{compile_head(head, name=escape(name))} {rule}" for name, rule in self._argument_rules.items()
        )
