"""Every format of calls, and every chat template in llama.cpp's collection: replies pass the grammar and parse back."""

import dataclasses
import os
import random

import pytest

from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS, REASONING_FORMATS
from quantmesh_protos.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from tests.support.random_replies import Reply, Speaker, uncut
from tests.support.replies import TEMPLATES, model_named

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "tool_call" in path.read_text())
# No template of the collection has these formats. They are named to a template that knows nothing of tools.
PARSERS = ["pythonic", "phi4_mini_json"]
HARD = ' She said "it\'s" <b>1 < 2</b> & {so}\n\n\tK\u00f6ln \u6f22\U0001f642 '
ARGUMENTS = {"text": HARD, "digits": "12", "count": -7, "exact": True, "names": ["a b", "c"], "place": {"x": 1.5}}
FUZZ = int(os.environ.get("QUANTMESH_FUZZ", 0))  # That many times the examples, at random.


def assert_parses_back(speaker, reply, choices):
    text = speaker.write(reply)
    tokens = speaker.tokens(text)
    expected = Reply(**uncut(dataclasses.asdict(reply)))
    expected.calls = list(map(tuple, expected.calls))
    assert speaker.allows(tokens), uncut(text)
    places = range(1, len(tokens))
    for cuts in ([], places, sorted(choices.sample(places, len(places) // 6))):
        assert speaker.read(tokens, cuts) == expected, uncut(text)


@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", NAMES + PARSERS)
def test_random_replies_pass_the_grammar_and_parse_back_however_they_are_cut(name, tokens):
    """With `tokens`, the vocabulary has a token for each of the format's tags."""
    choices = random.Random(None if FUZZ else name + str(tokens))
    speaker = Speaker(model_named(name, tokens))
    for _ in range(4 * max(1, FUZZ)):
        assert_parses_back(speaker, speaker.random_reply(choices), choices)

    forced = Speaker(speaker.model, tool_choice="required")
    reply = Reply(calls=[("note", ARGUMENTS), ("note_2", {"text": ""})][: speaker.most_calls])
    assert_parses_back(forced, reply, choices)
    assert not forced.allows(forced.tokens(forced.write(reply).replace("-7", "x")))


def test_the_options_take_the_names_of_the_formats_and_no_others():
    assert {name for row in CALL_FORMATS for name in row.names} == TOOL_CALL_PARSERS
    assert {name for row in REASONING_FORMATS for name in row.names} == REASONING_PARSERS


@pytest.mark.slow
def test_those_replies_cover_every_format():
    found = {model_named(name, True).encoder.chat_template.traits.call_format for name in NAMES + PARSERS}
    assert [row.names for row in CALL_FORMATS if row not in found] == []
