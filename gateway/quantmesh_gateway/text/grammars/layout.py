"""Writes the grammar of a whole reply, around the rules of its answer and of its calls' arguments."""

from collections.abc import Callable, Collection, Mapping, Sequence

from quantmesh_gateway.text.grammars.rules import ANY_TEXT, FREE_TEXT, NO_TEXT, Rules
from quantmesh_gateway.text.replies.formats import CallFormat, ThoughtFormat
from quantmesh_gateway.text.replies.patterns import NEWLINES, Speller, any_of, choices, escape, joined
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, first_tag


def reply_rules(shape: ReplyShape, answer: str, arguments: Mapping[str, str], tags: Collection[int]) -> str:
    """`answer` names the rule of a structured answer, or is empty. `arguments` names each function's rule."""
    rules = Rules(shape.speller, "reply", tags)
    layout = _Layout(shape, rules, answer, arguments)
    return f"start: {layout.start()}\n{rules}"


class _Layout:
    def __init__(self, shape: ReplyShape, rules: Rules, answer: str, arguments: Mapping[str, str]) -> None:
        self._shape = shape
        self._rules = rules
        self._answer = answer
        self._spell = shape.speller.lark
        self._calls = self._after_marker(shape.calls, arguments) if shape.calls else ""
        self._is_free = not answer and not shape.tools.required

    def start(self) -> str:
        shape = self._shape
        thoughts = self._shape.thoughts
        if thoughts and shape.channels:
            return self._channels(thoughts)
        body = self._rules.add(self._body())
        if thoughts and shape.start == "thought":
            return self._thought(thoughts, body)
        if not thoughts or not (shape.may_open_thought if self._is_free else shape.start == "start"):
            return body
        # The opening is lazy, or free text would swallow it.
        options = [body, f"{self._rules.until(f'~{thoughts.opening}', NO_TEXT)} {self._thought(thoughts, body)}"]
        if shape.may_skip_thought and not self._is_free:  # Free text may begin with a closing anyway.
            options.append(f"{self._rules.until(f'~{thoughts.closing}', NO_TEXT)} /{NEWLINES}/ {body}")
        return " | ".join(options)

    def _thought(self, form: ThoughtFormat, body: str) -> str:
        """A thought from after its opening, and the rest of the reply."""
        calls = self._shape.calls_in_thought
        rules = self._rules
        thought = rules.new_name()
        after_marker = rules.new_name()
        enders = [form.closing, *([calls.marker] if calls else [])]
        gap = "" if form.answer_opening or self._is_free else f"/{NEWLINES}/"

        def endings(text: str) -> list[str]:
            return [
                f"{rules.until(form.closing, text)} {gap} {body}",
                *([f"{rules.until(calls.marker, text)} {after_marker}"] if calls else []),
                *([f"{text}?"] if self._is_free else []),
            ]

        rules.define(thought, f"{rules.tagged(*enders)} ({' | '.join(endings(FREE_TEXT))})")
        if calls and calls.ends_thought:
            rules.define(after_marker, self._calls)
        elif calls:  # If the thought goes on after the calls, they were only a draft.
            rules.define(after_marker, f"{self._calls} {thought}? | {self._no_call(thought, enders, endings)}")
        return thought

    def _body(self) -> str:
        shape = self._shape
        form = self._shape.calls
        if not form:
            return self._answer
        at_once = f"{self._spell(f'~{form.marker}')}{'?' if form.marker_optional else ''} {self._calls}"
        if shape.tools.required:
            return at_once
        if self._is_free and not shape.text_opening:
            return self._text_and_calls(form, may_begin_call=form.marker_optional or not form.marker)
        text = self._answer or self._text_and_calls(form, may_begin_call=False)
        return f"{self._spell(shape.text_opening)} {text} | {at_once}"

    def _text_and_calls(self, form: CallFormat, may_begin_call: bool) -> str:
        """Free text, and then any calls. With `may_begin_call`, calls at the very start need no marker."""
        rules = self._rules
        name = rules.new_name()
        after_marker = rules.new_name() if form.common_marker else self._calls
        # Where two sets of tokens overlap, llguidance follows only one of them.
        enders = [form.marker, *([self._shape.thoughts.opening] if self._shape.thoughts else [])]

        def endings(text: str) -> list[str]:
            if not form.marker:
                return [f"{text}?"]
            markers = [rules.add(rules.terminal(f"{text} /{escape(form.marker)}/"), "[lazy]")]  # as spelled out
            if self._shape.speller.first_token(form.marker) is not None:
                markers.append(rules.until(form.marker, text))
            return [f"{text}?", f"({' | '.join(markers)}) {after_marker}"]

        text = self._unlike_a_call(Speller({})) if may_begin_call else FREE_TEXT
        rules.define(name, f"{rules.tagged(*enders, text=text)} ({' | '.join(endings(text))})")
        if form.common_marker:
            rules.define(after_marker, f"{self._calls} | {self._no_call(name, enders, endings)}")
        return f"{name} | {self._calls}" if may_begin_call else name

    def _no_call(self, name: str, enders: Sequence[str], endings: Callable[[str], list[str]]) -> str:
        """Goes on with the text whose rule is `name`, after a marker that begins no call."""
        text = self._unlike_a_call(self._shape.speller)
        tag = self._rules.up_to_tag(*enders, *self._shape.first_head, text=text)
        return " | ".join([*endings(text), *([f"{tag} {name}"] if tag else [])])

    def _unlike_a_call(self, speller: Speller) -> str:
        """Any text that does not begin as a call does. No text holds a call's start if that has a token."""
        heads = tuple(head for head in self._shape.first_head if speller.first_token(head) is None)
        if not heads:
            return FREE_TEXT
        names = any_of(self._shape.tools.functions)
        return self._rules.terminal(f"{FREE_TEXT} & ~/{speller.regex(heads, name=names)}{ANY_TEXT}/")

    def _channels(self, form: ThoughtFormat) -> str:
        shape = self._shape
        rules = self._rules
        joint = self._joint(form)
        closing = choices(form.answer_closing)[0]
        channels = rules.new_name()
        thought = self._thought(form, channels)
        opening = self._spell(form.answer_opening)
        thinks = f"{self._spell(form.opening)} {thought}"
        calls = f"{self._spell(shape.calls.marker)} {self._calls} {joint}" if shape.calls else ""
        if shape.tools.required:  # Some templates put an empty answer before the calls.
            answer = f"{self._spell(closing)} {joint} {calls}"
        elif self._answer:
            answer = f"{self._answer} ({self._spell(closing)} {joint})?"
        else:
            more = f"{rules.until(closing)} {joint} ({calls} | {thinks})?"
            answer = f"{rules.tagged(closing)} ({FREE_TEXT}? | {more})"
        rules.define(channels, f"{joint} ({' | '.join(filter(None, [calls, thinks, f'{opening} {answer}']))})")
        return {"answer": answer, "thought": thought}.get(shape.start, channels)

    def _joint(self, form: ThoughtFormat) -> str:
        return f"{self._spell(form.joint)}?" if form.joint else ""

    def _after_marker(self, form: CallFormat, arguments: Mapping[str, str]) -> str:
        if form.parameters and form.parameters.values == "python":
            return self._python_calls(form, arguments)
        tail = form.tail
        if form.parameters and form.parameters.values == "raw":  # Their rule takes the tail's first tag.
            tail = choices(tail)[0].removeprefix(first_tag(choices(tail)[0]))

        def calls(*before: str | tuple[str, ...]) -> str:
            heads = joined(*before, form.head)
            options = (f"{self._spell(heads, name=escape(name))} {rule}" for name, rule in arguments.items())
            return self._rules.add(f"({' | '.join(options)}) {self._spell(tail)}")

        more = f"{calls(form.separator)}*" if form.separator and self._shape.tools.parallel else ""
        return self._rules.add(f"{calls(form.opening)} {more} {self._spell(form.closing)} {self._spell('~')}?")

    def _python_calls(self, form: CallFormat, arguments: Mapping[str, str]) -> str:
        """A call's tail is one lexeme with what follows it, since only both end a string; see `keywords.py`."""
        rules = self._rules
        tools = self._shape.tools
        following = joined(form.tail, form.separator, form.head)
        last = rules.at_once(joined(form.tail, form.closing))
        offered = any_of([*tools.functions, *tools.barred])
        rules.define(CALL_ENDING, f"{last} | {rules.at_once(following, name=offered)}")

        def calls(spell: Callable[..., str], head: tuple[str, ...]) -> str:
            return rules.add(" | ".join(f"{spell(head, name=escape(name))} {rule}" for name, rule in arguments.items()))

        more = f"{calls(rules.at_once, following)}*" if tools.parallel else ""
        if names := any_of(self._shape.overruled_names):  # The list is closed in place of such a call.
            last = f"({last} | {rules.at_once(following, name=names)} {self._spell(form.closing)})"
        return rules.add(f"{calls(self._spell, self._shape.first_head)} {more} {last} {self._spell('~')}?")
