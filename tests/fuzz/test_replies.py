"""Any reply is parsed the same, however it is cut into pieces."""

import functools
import itertools

from hypothesis import given
from hypothesis import strategies as st

from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.replies.cursor import Cursor
from quantmesh_gateway.text.replies.function_schema import FunctionSchema
from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS, REASONING_FORMATS
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import GEMMA_QUOTE, example
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.writer import write_calls
from tests.support.fuzz import assert_finds, examples
from tests.support.random_replies import seek_without_holding_back

SIGNATURE = FunctionSchema({"type": "object", "properties": {"a": {"type": "string"}}}, lenient=True).signature(
    nested=True
)


def parse(parser, pieces):
    """Gives the reasoning, the content, and each call's name and arguments as one text."""
    reasoning = ""
    content = ""
    calls = {}
    for delta in [*map(parser.push, pieces), parser.push("", ended=True)]:
        reasoning += delta.reasoning
        content += delta.content
        for part in delta.calls:
            calls[part.index] = calls.get(part.index, part.name) + part.arguments
    return reasoning, content, calls


@examples(150)
@given(data=st.data())
def test_any_reply_is_parsed_the_same_however_it_is_cut(data):
    call_format = data.draw(st.sampled_from(CALL_FORMATS))
    reasoning = data.draw(st.sampled_from(REASONING_FORMATS))
    call = write_calls(call_format, [{"name": "f", "arguments": {"a": " x\n", "b": [1.5, {"c": None}]}}])
    tags = [reasoning.opening, reasoning.closing, example(reasoning.answer_opening), reasoning.channel_separator]
    words = st.sampled_from([*tags, call_format.marker, call, call[: len(call) // 2], GEMMA_QUOTE, *'{}[]"\\ \n;,f'])
    whole = "".join(data.draw(st.lists(words, max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=20)))
    pieces = [whole[start:end] for start, end in itertools.pairwise([0, *cuts, len(whole)])]

    shape = ReplyShape(reasoning_format=reasoning, call_format=call_format, tools=ToolUse({"f": {}}))
    options = {"keep_thought": data.draw(st.booleans()), "calls_after_text": data.draw(st.booleans())}
    new_parser = functools.partial(ReplyParser, shape, {"f": SIGNATURE}, **options)
    assert parse(new_parser(), pieces) == parse(new_parser(), [whole])


def test_the_random_cuts_catch_a_parser_that_misses_a_tag_which_is_cut(monkeypatch):
    monkeypatch.setattr(Cursor, "seek", seek_without_holding_back)
    assert_finds(AssertionError, test_any_reply_is_parsed_the_same_however_it_is_cut)
