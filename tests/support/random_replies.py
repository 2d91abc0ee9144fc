"""Random replies, full of their own format's markers, as a model's real chat template writes them."""

import itertools
import json
import re
from dataclasses import dataclass, field

import regex

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.grammars import request_grammar
from quantmesh_gateway.text.output.reply_text import ReplyText
from quantmesh_gateway.text.output.stops import StopStrings
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import example
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion
from tests.support.replies import END

STRING = {"type": "string"}
PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "full name": STRING}, "additionalProperties": False}
PROPERTIES = {
    "text": STRING,
    "digits": STRING,
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "names": {"type": "array", "items": STRING},
    "place": PLACE,
    "files": {"type": "object", "additionalProperties": STRING},
}
SCHEMA = {
    "type": "object",
    "properties": {key: schema | {"description": "Some"} for key, schema in PROPERTIES.items()},
    "required": ["text"],
}
NAMES = ("note", "note_2")
TOOLS = [{"type": "function", "function": {"name": n, "description": "Does", "parameters": SCHEMA}} for n in NAMES]
QUESTION = [{"role": "user", "content": "QUESTION"}]

# A template passes this on as it is, or escaped. No token spans it, so a marker with it inside is spelled out.
_CUT = "\ue000"
_CUTS = re.compile(rf"{_CUT}|\\ue000")
_PLAIN = ["a", "b c", " ", "\n", "\n\n", "\t", "12", "null", "K\u00f6ln", "\u6f22\U0001f642", "&amp;"]
_SIGNS = ['"', "'", "\\", "\\n", "{", "}", "[", "]", "(", ")", ",", ":", "<", ">", "</", "=", "]]>", "<![CDATA["]
_CODE = ["'", '"', "', ", '", ', "')", '")', "')]", '")]', "'), ", "end=", "text=", "count=", "print(", "note(", "]"]
_TAG = re.compile(r"\]<\]minimax\[>\[|<[^<>]{1,40}>|\[/?[A-Z_]{4,}\]|>>>|```|functools\[")
_SAMPLE = {"text": "a", "names": ["b"]}


@dataclass
class Reply:
    thought: str = ""
    text: str = ""
    # Each call is a name and its arguments.
    calls: list = field(default_factory=list)


def without_cuts(value):
    return json.loads(json.dumps(value, ensure_ascii=False).replace(_CUT, ""))


class ReplyWriter:
    """Writes replies as one model would, and reads them as the gateway does."""

    def __init__(self, model, tool_choice="auto"):
        self.model = model
        self.traits = model.encoder.chat_template.traits
        self.prompt = model.encoder.prompt(self._chat(tool_choice=tool_choice))
        self.constraint = request_grammar.build(model.encoder, None, self.prompt.reply, "")
        self._matcher = Grammars(model.vocabulary()).start(self.constraint.grammar)
        assert not self._matcher.get_error()
        self.most_calls = (
            3 if self.traits.call_format.separator and not getattr(self.traits.call_style, "one_per_message", 0) else 1
        )
        self._before, sample, self._after = self._find_calls()
        thoughts = self.traits.reasoning_format
        self._markers = sorted(set(_TAG.findall(sample + (thoughts.opening + thoughts.closing if thoughts else ""))))
        self._markers = [marker for marker in self._markers if not any(name in marker for name in NAMES)]

    def _chat(self, *messages, **options):
        return Conversation([*QUESTION, *messages], TOOLS, reasoning_effort="high", **options)

    def _rendered(self, calls=(), **message):
        """Gives the template's text for the assistant's message, from the question on."""
        listed = [{"id": f"abcdefgh{at}", "function": {"name": n, "arguments": a}} for at, (n, a) in enumerate(calls)]
        chat = self._chat({"role": "assistant", "tool_calls": listed, **message}, add_generation_prompt=False)
        return self.model.encoder.prompt(chat).text.partition("QUESTION")[2]

    def _closed(self, text):
        """Closes the calls once. One of DeepSeek's templates does that after each call but the first."""
        form = self.traits.call_format
        closing = example(form.closing)
        if "calls\u2581end" not in closing:
            return text
        calls = "".join(text.rpartition(example(form.tail))[:2])
        return re.sub(f"{re.escape(closing)}<.end\u2581of\u2581sentence.>", "", calls) + closing

    def _find_calls(self):
        """Splits the template's text for a call. A history has more around it than a model writes."""
        called = self._closed(self._rendered([(NAMES[0], _SAMPLE)]))
        answered = self._rendered(content="ANSWER")
        differs_at = next(at for at in itertools.count() if called[: at + 1] != answered[: at + 1])
        thought = self.tokens(self._thought(""))
        for begin in sorted(range(max(0, differs_at - 60), differs_at + 40), key=lambda at: abs(at - differs_at)):
            tokens = self.tokens(called[begin:])
            taken = self._matcher.deep_copy().try_consume_tokens(thought + tokens) - len(thought)
            for end in range(taken, max(taken - 30, 10), -1):
                if self.allows(thought + tokens[:end]) and self.read(thought + tokens[:end]).calls:
                    sample = self.model.encoder.decode(tokens[:end]).removesuffix("</s>")
                    if self.read(thought + tokens[:end]).text:
                        break
                    call = self._without_empty_channels(sample)
                    return called[: begin + len(sample) - len(call)], call, called[begin + len(sample) :]
        raise AssertionError(f"the grammar does not take {called[differs_at:]!r}")

    def _without_empty_channels(self, text):
        if form := self.prompt.reply.channel_format:
            return text.removeprefix(example(form.answer_opening) + example(form.answer_closing)).removeprefix(
                form.channel_separator
            )
        return text

    def _thought(self, text):
        form = self.traits.reasoning_format
        if self.prompt.reply.start == "thought":
            return text + form.closing + form.channel_separator
        return text and form.opening + text + form.closing + form.channel_separator

    def write(self, reply):
        """Writes a reply. Only the calls are the template's own, since not every template writes the rest."""
        thoughts = self.traits.reasoning_format
        form = self.traits.call_format
        text = reply.text
        if text and self.prompt.reply.channel_format:
            text = example(thoughts.answer_opening) + text
            text += example(thoughts.answer_closing) + thoughts.channel_separator if reply.calls else ""
        elif text:
            text = form.text_opening + text
        calls = self._calls(reply.calls) if reply.calls else ""
        if text and calls and form.marker_optional and not calls.lstrip().startswith(form.marker):
            text += form.marker
        return self._thought(reply.thought) + text + calls

    def _calls(self, calls):
        form = self.traits.call_format.parameters
        if form and form.values == "python":  # These templates escape nothing, but a backslash begins an escape.
            is_escaped = json.dumps("\\") in self._rendered([(NAMES[0], {"text": "\\"})])
            backslash = "\\" if is_escaped else "\\\\"
            calls = [
                (name, {k: v.replace("\\", backslash) if isinstance(v, str) else v for k, v in given.items()})
                for name, given in calls
            ]
        text = self._closed(self._rendered(calls))
        assert text.startswith(self._before)
        assert text.endswith(self._after)
        return text.removeprefix(self._before).removesuffix(self._after)

    def tokens(self, text):
        return [token for part in _CUTS.split(text) for token in self.model.encoder.encode(part, False)]

    def allows(self, tokens):
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def read(self, tokens, cuts=()):
        """Parses a reply that comes in pieces, which begin at `cuts`."""
        encoder = self.model.encoder
        parser = ReplyParser(self.prompt.reply, self.constraint.signatures)
        text = ReplyText(encoder, self.prompt, SamplingParams(), StopStrings(encoder, [], True), parser)
        whole = Completion()
        for start, end in itertools.pairwise([0, *cuts, len(tokens)]):
            text.write(whole, tokens[start:end])
        whole.finish_reason = "stop"
        text.write(whole, [END])
        calls = [
            (call.name, json.loads("".join(part.arguments for part in whole.tool_calls if part.index == call.index)))
            for call in whole.tool_calls
            if call.name
        ]
        assert whole.finish_reason == ("tool_calls" if calls else "stop")
        return Reply(whole.reasoning_content, whole.text, calls)

    def random_reply(self, random):
        thoughts = self.traits.reasoning_format
        form = self.traits.call_format
        reply = Reply(calls=[self._random_call(random) for _ in range(random.randint(0, self.most_calls))])
        if thoughts and self.prompt.reply.start != "answer" and random.random() < 0.7:
            barred = [thoughts.closing, *[form.marker] * form.ends_thought]
            reply.thought = f"Hm{self._random_text(random, lambda text: not any(tag in text for tag in barred))}."
        if not reply.calls or random.random() < 0.5:
            barred = ["" if form.common_marker else form.marker]
            barred += [thoughts.opening, thoughts.closing, example(thoughts.answer_closing)] if thoughts else []
            text = self._random_text(random, lambda text: not any(tag and tag in text for tag in barred))
            reply.text = f"So{text}."
        return reply

    def _random_call(self, random):
        form = self.traits.call_format.parameters
        closing = form and {"gemma": '<|"|>', "elements": form.prefix}.get(form.values, form.closing)
        tokens = [tag for tag in self.prompt.reply.compiler.tokens if tag not in (closing or "") and "\n" not in tag]

        def string():
            """Makes a string. A marker in it may also be its token, unless that is a part of the closing."""
            text = self._random_text(
                random, self._is_unambiguous, [_CODE] * 2 if form and form.values == "python" else []
            )
            longer = text + random.choice(tokens or [""]) + self._random_text(random, self._is_unambiguous)
            return longer if random.random() < 0.5 and self._is_unambiguous(without_cuts(longer)) else text

        values = {
            "digits": random.choice(["12", "true", "[1]", "", " "]),
            "count": random.randint(-999, 999),
            "exact": random.random() < 0.5,
            "names": [string() for _ in range(random.randint(0, 2))],
            "place": {"full name": string(), "x": random.choice([1.5, -2, 0.25])},
            "files": {random.choice(["src/a.py", "\u00e9 $", "item"]): string()},
        }
        members = [("text", string()), *random.sample(sorted(values.items()), random.randint(0, len(values)))]
        return random.choice(NAMES), dict(random.sample(members, len(members)))

    def _random_text(self, random, is_allowed, more_kinds=()):
        kinds = [_PLAIN, _SIGNS, self._markers or _SIGNS, *more_kinds]
        while True:
            parts = [random.choice(random.choice(kinds)) for _ in range(8)]
            text = "".join(parts[: random.randint(0, 8)])
            if is_allowed(text):
                return _TAG.sub(lambda found: _CUT.join(found[0]), text)

    def _is_unambiguous(self, value):
        """Tells whether the format can find the end of a string with this text."""
        call = self.traits.call_format
        compiler = self.prompt.reply.compiler
        form = call.parameters
        if not form:
            return True
        if form.values == "python":
            ending = rf"\)\s*{re.escape(example(call.closing))}|\),\s*({'|'.join(NAMES)})\("
            return not re.search(rf"[\"'](,\s*({'|'.join(PROPERTIES)})=|{ending})", value)
        closing = {"gemma": '<|"|>', "elements": form.prefix}.get(form.values, form.padding + form.closing)
        if any(token in closing for token in compiler.tokens):
            return True
        if form.values != "raw":
            return (value + closing).index(closing) == len(value)
        followers = [example(form.opening, key="\0", type="").partition("\0")[0], example(call.tail).partition(">")[0]]
        ending = rf"{re.escape(closing)}\s*({'|'.join(re.escape(follower.strip()) for follower in followers)})"
        return not re.search(ending, form.padding + value)


def seek_without_holding_back(cursor, pattern, emit):
    """Replaces `Cursor.seek` to plant a fault: text that may be the start of the pattern is passed on at once."""
    while True:
        found = regex.search(pattern, cursor.unread)
        cut = found.start() if found else len(cursor.unread)
        emit(cursor.unread[:cut])
        cursor.unread = cursor.unread[cut:]
        if found or cursor.ended:
            return bool(found)
        yield
