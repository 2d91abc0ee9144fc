"""Any reply is parsed the same, however it is cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.replies.function_schema import FunctionSchema
from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS, REASONING_FORMATS
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import GEMMA_QUOTE, example
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.writer import write_calls
from tests.support.fuzz import examples


@examples(150)
@given(data=st.data(), calls=st.sampled_from(CALL_FORMATS), thoughts=st.sampled_from(REASONING_FORMATS))
def test_any_reply_is_parsed_the_same_however_it_is_cut(data, calls, thoughts):
    call = write_calls(calls, [{"name": "f", "arguments": {"a": " x\n", "b": [1.5, {"c": None}]}}])
    tags = [
        thoughts.opening,
        thoughts.closing,
        example(thoughts.answer_opening),
        thoughts.channel_separator,
        calls.marker,
    ]
    words = st.sampled_from([*tags, call, call[: len(call) // 2], GEMMA_QUOTE, *'{}[]"\\ \n;,f'])
    whole = "".join(data.draw(st.lists(words, max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=20)))
    shape = ReplyShape(reasoning_format=thoughts, call_format=calls, tools=ToolUse({"f": {}}))
    signature = FunctionSchema({"type": "object", "properties": {"a": {"type": "string"}}}, lenient=True).signature(
        nested=True
    )
    switches = data.draw(st.tuples(st.booleans(), st.booleans()))

    def parse(pieces):
        parser, thought, content, found = ReplyParser(shape, {"f": signature}, *switches), "", "", {}
        for parts in [*map(parser.push, pieces), parser.push("", ended=True)]:
            thought, content = thought + parts.reasoning, content + parts.content
            for part in parts.calls:
                found[part.index] = found.get(part.index, part.name) + part.arguments
        return thought, content, found

    assert parse(whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == parse([whole])
