"""Every format of calls, and every chat template in llama.cpp's collection: replies pass the grammar and parse back."""

import dataclasses
import os
import random

import pytest

from quantmesh_gateway.text.grammars import request_grammar
from quantmesh_gateway.text.replies.cursor import Cursor
from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS, REASONING_FORMATS
from quantmesh_protos.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from tests.support.random_replies import Reply, ReplyWriter, seek_without_holding_back, without_cuts
from tests.support.replies import TEMPLATES, model_named

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "tool_call" in path.read_text())
# No template of the collection has these formats. They are named to a template that knows nothing of tools.
PARSERS = ["pythonic", "phi4_mini_json"]
# These have every format of calls and of reasoning between them. The slow tests take the other templates.
ONE_OF_EACH_FORMAT = """
    Qwen-Qwen3-0.6B Qwen3.5-4B ByteDance-Seed-OSS GLM-4.7-Flash IFM-K2-Horizon tencent-Hy3 openbmb-MiniCPM5-1B
    MiniMax-M2 MiniMax-M3 deepseek-ai-DeepSeek-V3.2 deepseek-ai-DeepSeek-V4 muse-glimmer Kimi-K3 google-gemma-4-31B-it
    LFM2.5-8B-A1B pythonic meta-llama-Llama-3.1-8B-Instruct mistralai-Mistral-Nemo-Instruct-2407
    mistralai-Ministral-3-14B-Reasoning-2512 Mistral-Small-3.2-24B-Instruct-2506 openai-gpt-oss-120b
    deepseek-ai-DeepSeek-R1-Distill-Llama-8B deepseek-ai-DeepSeek-V3.1 moonshotai-Kimi-K2 phi4_mini_json
    fireworks-ai-llama-3-firefunction-v2 ibm-granite-granite-3.3-2B-Instruct NVIDIA-Nemotron-Nano-v2 unsloth-Apriel-1.5
    Apertus-8B-Instruct Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use
    CohereForAI-c4ai-command-r-plus-tool_use MiniMax-M1 meetkai-functionary-medium-v3.1 meetkai-functionary-medium-v3.2
    GigaChat3.1-10B-A1.8B GigaChat3-10B-A1.8B upstage-Solar-Open-100B thinkingmachines-Inkling
""".split()
# These have each syntax of arguments, and channels. They are also tried in a vocabulary that has no tags.
ONE_OF_EACH_SYNTAX = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "MiniMax-M3",
    "google-gemma-4-31B-it",
    "LFM2.5-8B-A1B",
    "openai-gpt-oss-120b",
]
HARD = ' She said "it\'s" <b>1 < 2</b> & {so}\n\n\tK\u00f6ln \u6f22\U0001f642 '
ARGUMENTS = {"text": HARD, "digits": "12", "count": -7, "exact": True, "names": ["a b", "c"], "place": {"x": 1.5}}
# This asks for that many times the examples, at random.
FUZZ = int(os.environ.get("QUANTMESH_FUZZ", 0))


def every_template_and_vocabulary():
    for name in NAMES + PARSERS:
        for tokens, quick_names in ((True, ONE_OF_EACH_FORMAT), (False, ONE_OF_EACH_SYNTAX)):
            marks = [] if name in quick_names else [pytest.mark.slow]
            yield pytest.param(name, tokens, id=f"{name}-{'tokens' if tokens else 'text'}", marks=marks)


def assert_parses_back(writer, reply, draw):
    text = writer.write(reply)
    tokens = writer.tokens(text)
    expected = Reply(**without_cuts(dataclasses.asdict(reply)))
    expected.calls = list(map(tuple, expected.calls))
    assert writer.allows(tokens), without_cuts(text)
    places = range(1, len(tokens))
    for cuts in ([], places, sorted(draw.sample(places, len(places) // 6))):
        assert writer.read(tokens, cuts) == expected, without_cuts(text)


@pytest.mark.parametrize(("name", "tokens"), list(every_template_and_vocabulary()))
def test_random_replies_pass_the_grammar_and_parse_back_however_they_are_cut(name, tokens):
    """With `tokens`, the vocabulary has a token for each of the format's tags."""
    draw = random.Random(None if FUZZ else name + str(tokens))
    writer = ReplyWriter(model_named(name, tokens))
    for _ in range(4 * max(1, FUZZ)):
        assert_parses_back(writer, writer.random_reply(draw), draw)

    forced = ReplyWriter(writer.model, tool_choice="required")
    reply = Reply(calls=[("note", ARGUMENTS), ("note_2", {"text": ""})][: writer.most_calls])
    assert_parses_back(forced, reply, draw)
    assert not forced.allows(forced.tokens(forced.write(reply).replace("-7", "x")))


def test_the_random_replies_catch_a_parser_that_misses_a_tag_which_is_cut(monkeypatch):
    monkeypatch.setattr(Cursor, "seek", seek_without_holding_back)
    with pytest.raises(AssertionError, match=r"Reply\("):
        test_random_replies_pass_the_grammar_and_parse_back_however_they_are_cut("Qwen-Qwen3-0.6B", tokens=False)


def test_the_random_replies_catch_a_grammar_that_bars_tags_in_strings(monkeypatch):
    monkeypatch.setattr(request_grammar, "_string_tags", lambda *_: [])
    with pytest.raises(AssertionError, match="allows"):
        test_random_replies_pass_the_grammar_and_parse_back_however_they_are_cut("Qwen-Qwen3-0.6B", tokens=True)


def test_the_options_take_the_names_of_the_formats_and_no_others():
    assert {name for row in CALL_FORMATS for name in row.names} == TOOL_CALL_PARSERS
    assert {name for row in REASONING_FORMATS for name in row.names} == REASONING_PARSERS


def test_the_quick_cases_cover_every_format():
    assert set(ONE_OF_EACH_FORMAT) <= {*NAMES, *PARSERS}
    found = [model_named(name, True).encoder.chat_template.traits for name in ONE_OF_EACH_FORMAT]
    assert {traits.call_format for traits in found} == set(CALL_FORMATS)
    assert {traits.reasoning_format for traits in found} - {None} == set(REASONING_FORMATS)
