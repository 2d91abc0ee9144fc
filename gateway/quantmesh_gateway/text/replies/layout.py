"""Writes the grammar of a whole reply, around the rules of its answer and of its calls' arguments."""

from collections.abc import Collection, Mapping

from quantmesh_gateway.text.replies.patterns import NEWLINES, Speller, choices, escape, joined
from quantmesh_gateway.text.replies.rules import ANY_TEXT, Rules
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_protos.reply_formats import CallFormat, ThoughtFormat


def reply_rules(shape: ReplyShape, answer: str, arguments: Mapping[str, str], tags: Collection[int]) -> str:
    """`answer` names the rule of a structured answer, or is empty. `arguments` names each function's rule."""
    rules = Rules(shape.speller, "reply", tags)
    layout = _Layout(shape, rules, answer, arguments)
    return f"start: {layout.start()}\n{rules}"


class _Layout:
    def __init__(self, shape: ReplyShape, rules: Rules, answer: str, arguments: Mapping[str, str]) -> None:
        self._shape, self._rules, self._answer, self._spell = shape, rules, answer, shape.speller.lark
        self._calls = self._after_marker(shape.calls, arguments) if shape.calls else ""
        self._is_free = not answer and not shape.tools.required

    def start(self) -> str:
        shape, thoughts = self._shape, self._shape.thoughts
        body = self._rules.add(self._channels(shape.channels) if shape.channels else self._body())
        if not thoughts or shape.start not in ("start", "thought"):
            return body
        thought = self._rules.add(self._thought(thoughts, body))
        if shape.start == "thought":
            return thought
        opening = self._spell(thoughts.opening)
        if shape.channels:
            return f"{body} | {self._joint(thoughts)} {opening} {thought}"
        if len(pieces := shape.speller.pieces(f"~{thoughts.opening}")) == 1:  # or free text would swallow it
            return f"{body} | {self._rules.add(f'/{pieces[0]}/', '[lazy]')} {thought}"
        return f"{body} | {self._spell(f'~{thoughts.opening}')} {thought}"

    def _thought(self, form: ThoughtFormat, body: str) -> str:
        """A thought from after its opening, and the rest of the reply."""
        calls, rules = self._shape.calls, self._rules
        enders = [form.closing]
        endings = [
            f"{rules.until(form.closing)} {'' if form.answer_opening or self._is_free else f'/{NEWLINES}/'} {body}"
        ]
        if calls and calls.ends_thought:
            enders.append(calls.marker)
            endings.append(f"{rules.until(calls.marker)} {self._calls}")
        if self._is_free:
            endings.append(f"/{ANY_TEXT}/?")
        return f"{rules.tagged(*enders)} ({' | '.join(endings)})"

    def _body(self) -> str:
        form = self._shape.calls
        if not form:
            return self._answer
        if self._is_free:
            return self._text_and_calls(form)
        at_once = f"{self._spell(f'~{form.marker}')}{'?' if form.marker_optional else ''} {self._calls}"
        return at_once if self._shape.tools.required else f"{self._answer} | {at_once}"

    def _text_and_calls(self, form: CallFormat) -> str:
        rules, text, unmarked = self._rules, f"/{ANY_TEXT}/", ""
        # Where two sets of tokens overlap, llguidance follows only one of them.
        openings = [self._shape.thoughts.opening] if self._shape.thoughts else []
        if form.marker_optional or not form.marker:
            names = "|".join(map(escape, self._shape.tools.functions))
            rules.define(
                "UNLIKE_A_CALL", f"{text} & ~/{Speller({}).regex(self._shape.first_head, name=names)}{ANY_TEXT}/"
            )
            text, unmarked = "UNLIKE_A_CALL", f" | {self._calls}"
        if not form.marker:
            return f"{rules.tagged(*openings, text=text)} {text}?{unmarked}"
        rules.define("SPELLED", f"{text} /{escape(form.marker)}/")
        markers = [rules.add("SPELLED", "[lazy]")]
        if any(isinstance(piece, int) for piece in self._shape.speller.pieces(form.marker)):
            markers.append(rules.until(form.marker).replace(f"/{ANY_TEXT}/", text))
        tagged = rules.tagged(form.marker, *openings, text=text)
        return f"{tagged} ({text}? | ({' | '.join(markers)}) {self._calls}){unmarked}"

    def _channels(self, form: ThoughtFormat) -> str:
        shape, joint, closing = self._shape, self._joint(form), choices(form.answer_closing)[0]
        calls = f"{self._spell(shape.calls.marker)} {self._calls} {joint}" if shape.calls else ""
        opening = "" if shape.start == "answer" else self._spell(form.answer_opening)
        text = f"{opening} {self._rules.tagged(closing)}"
        if shape.tools.required:  # some templates put an empty answer before the calls
            options = [calls, f"{opening} {self._spell(closing)} {joint} {calls}"]
        elif self._answer:
            options = [calls, f"{opening} {self._answer} ({self._spell(closing)} {joint})?"]
        else:
            options = [calls, f"{text} (/{ANY_TEXT}/? | {self._rules.until(closing)} {joint} ({calls})?)"]
        if shape.start == "answer":
            return options[1]
        return f"{joint} ({' | '.join(filter(None, options))})"

    def _joint(self, form: ThoughtFormat) -> str:
        return f"{self._spell(form.joint)}?" if form.joint else ""

    def _after_marker(self, form: CallFormat, arguments: Mapping[str, str]) -> str:
        def calls(*before: str | tuple[str, ...]) -> str:
            heads = joined(*before, form.head)
            options = (f"{self._spell(heads, name=escape(name))} {rule}" for name, rule in arguments.items())
            return self._rules.add(f"({' | '.join(options)}) {self._spell(form.tail)}")

        more = f"{calls(form.separator)}*" if form.separator and self._shape.tools.parallel else ""
        return self._rules.add(f"{calls(form.opening)} {more} {self._spell(form.closing)} {self._spell('~')}?")
