"""Thoughts and histories, through real chat templates."""

import json

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support.replies import USER, model_of, real_model, start, template, written

QWEN3 = "Qwen-Qwen3-0.6B"
QWEN35 = "Qwen3.5-4B"
GEMMA4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
TAGGED = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"
ROME = [{"city": "Rome"}]
THINKING = {"reasoning_effort": "high"}


def parts(output):
    return (
        output.reasoning_content,
        output.text,
        [json.loads(call["function"]["arguments"]) for call in output.tool_calls],
    )


def prompt(model, messages=USER, **options):
    return model.encoder.prompt(Conversation(messages, **options)).text


def called(*cities, **more):
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    results = [{"role": "tool", "tool_call_id": city, "content": f"Rain in {city}"} for city in reversed(cities)]
    return [*USER, {"role": "assistant", "tool_calls": calls, **more}, *results]


@pytest.mark.parametrize("tags", [None, ""], ids=["tokens", "text"])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (QWEN3, "<think>\n", "\n</think>\n\n"),
        (QWEN35, "", "\n</think>\n\n"),  # The prompt opens the thought.
        (GEMMA4, "<|channel>thought\n", "\n<channel|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", "[/THINK]"),
        (GPT_OSS, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("muse-glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    ],
)
def test_a_thought_is_free_and_a_schema_binds_after_it(name, before, after, tags):
    model = model_of(template(name), tags)
    thought = "Is 1 < 2?\n\nYes {"
    reply = f"{before}{thought}{after}"
    schema = {"structured_outputs": {"json": CITY}}
    for options in ({}, {"tools": TOOLS}, {"sampling": schema}, {"sampling": schema, "tools": TOOLS}):
        assert parts(written(model, reply + '{"city": "a"}', **options, **THINKING)) == (thought, '{"city": "a"}', [])
    assert written(model, reply + "Free text", sampling=schema, **THINKING) is None
    assert written(model, before + thought, sampling=schema, **THINKING) is None
    assert parts(written(model, before + thought, "length", **THINKING)) == (thought, "", [])
    assert parts(written(model, f"{reply}Done.", sampling={"stop": ["Yes", "."]}, **THINKING))[0] == thought


def test_a_marker_in_a_thought_forces_no_call():
    thought = "I could write <tool_call> here"
    output = written(real_model(QWEN3), f"<think>{thought}</think>\n\n{HERMES}", tools=TOOLS)
    assert parts(output) == (thought, "", ROME)
    kept = written(real_model(QWEN3), f"<think>{thought}</think>\n\n{HERMES}", tools=TOOLS, split=False)
    assert parts(kept) == (None, f"<think>{thought}</think>", ROME)


def test_a_call_of_qwen_3_5_may_end_its_thought():
    assert parts(written(real_model(QWEN35), f"Hm\n\n{TAGGED}", tools=TOOLS)) == ("Hm", "", ROME)
    assert parts(written(real_model(QWEN35), f"Hm</think>\n\nSure.\n\n{TAGGED}", tools=TOOLS)) == ("Hm", "Sure.", ROME)
    assert written(real_model(QWEN35), f"Hm</think>{HERMES}", tools=TOOLS) is None


def test_gpt_oss_may_speak_before_its_call():
    joint = "<|end|><|start|>assistant<|channel|>commentary"
    call = ' to=functions.weather <|constrain|>json<|message|>{"city":"Rome"}'
    reply = f"<|channel|>analysis<|message|>Hm{joint}<|message|>Looking.{joint}{call}"
    assert parts(written(real_model(GPT_OSS), reply, tools=TOOLS)) == ("Hm", "Looking.", ROME)
    assert parts(written(real_model(GPT_OSS), "<|channel|>analy", "length")) == (None, "", [])


def test_without_a_parser_a_schema_binds_at_once():
    model = real_model(QWEN3, reasoning_parser="none")
    assert written(model, "<think>a</think>{}", sampling={"structured_outputs": {"json_object": True}}) is None
    assert parts(written(model, "<think>a</think>b")) == (None, "<think>a</think>b", [])


@pytest.mark.parametrize("name", [QWEN3, QWEN35, GEMMA4, "HuggingFaceTB-SmolLM3-3B", "deepseek-ai-DeepSeek-V3.1"])
def test_the_effort_sets_the_templates_own_switch(name):
    model = real_model(name)
    off, on = (prompt(model, chat_template_kwargs={"enable_thinking": switch}) for switch in (False, True))
    assert prompt(model, reasoning_effort="none") == off != on == prompt(model, reasoning_effort="low")


def test_an_effort_becomes_one_that_the_model_knows():
    assert "Reasoning: low" in prompt(real_model(GPT_OSS), reasoning_effort="none")
    assert "Reasoning: high" in prompt(real_model(GPT_OSS), reasoning_effort="xhigh")
    picky = "{{ reasoning_effort if reasoning_effort | default('low') in ['low', 'xhigh'] else raise_exception('') }}!"
    assert prompt(model_of(picky), reasoning_effort="high") == "xhigh!"
    assert prompt(real_model("deepseek-ai-DeepSeek-R1-Distill-Llama-8B"), reasoning_effort="none").endswith(
        "<think>\n</think>"
    )


def test_a_budget_closes_a_thought_between_characters():
    model = real_model(QWEN35)
    generation = start(model, sampling={"thinking_token_budget": 2})
    pieces = []
    for token in model.encoder.encode("a\u6f22"):
        assert not generation.needs_resubmit
        pieces.append(generation.advance(Output(token_id=token)))
    assert generation.needs_resubmit
    assert model.encoder.decode(generation.to_submit().resumed_token_ids) == "a\u6f22</think>"
    assert "".join(piece.reasoning_content for piece in pieces) == "a\u6f22"
    with pytest.raises(QuantmeshError, match=r"thinking_token_budget.*logprobs"):
        start(model, sampling={"thinking_token_budget": 2, "logprobs": 0})


@pytest.mark.parametrize("name", [QWEN3, GEMMA4, GPT_OSS, "LFM2.5-8B-A1B", "mistralai-Ministral-3-14B-Reasoning-2512"])
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_a_thought_goes_back_to_the_template(name, key):
    text = prompt(real_model(name), called("Rome", content="Looking.", **{key: "Pondering"}), tools=TOOLS)
    assert [text.count(part) for part in ("Pondering", "Looking.", "Rain in Rome")] == [1, 1, 1]


@pytest.mark.parametrize(
    "name",
    [
        *(QWEN35, GPT_OSS, "google-gemma-2-2b-it", "meta-llama-Llama-3.1-8B-Instruct", "HuggingFaceTB-SmolLM3-3B"),
        *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
        "ibm-granite-granite-3.3-2B-Instruct",
    ],
)
def test_an_agents_history_is_in_the_prompt_once(name):
    rules = [{"role": "system", "content": "First rule"}, {"role": "developer", "content": "Second rule"}]
    later = [{"role": "system", "content": "Third rule"}, {"role": "user", "content": "Thanks"}]
    text = prompt(real_model(name), [*rules, *called("Rome", "Oslo", content="Looking."), *later], tools=TOOLS)
    once = ("First rule", "Second rule", "Third rule", "Rain in Rome", "Rain in Oslo", "Thanks")
    assert [text.count(part) for part in once] == [1] * len(once)
    assert [text.count(city) for city in ("Rome", "Oslo")] == [2, 2]
    assert "weather" in text[: text.index("Rome")]


def test_parallel_calls_reach_llama_each_before_its_own_result():
    text = prompt(real_model("meta-llama-Llama-3.1-8B-Instruct"), called("Rome", "Oslo"), tools=TOOLS)
    places = [text.index(part) for part in ('"Rome"', "Rain in Rome", '"Oslo"', "Rain in Oslo")]
    assert places == sorted(places)


def test_phi_4_mini_takes_its_tools_in_the_system_message():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools is defined %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>"
    )
    model = model_of(source, source + "<|tool_call|><|/tool_call|>")
    assert prompt(model, tools=TOOLS).startswith(f"<|system|><|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|>")
    call = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Rome"}}]<|/tool_call|>'
    assert parts(written(model, call, tools=TOOLS)) == (None, "", ROME)
    assert call in prompt(model, called("Rome"), tools=TOOLS)


def test_tools_are_refused_where_the_format_of_calls_is_not_known():
    model = model_of("{{ tools }}{{ messages }}")
    with pytest.raises(QuantmeshError, match=r"tools.*not known.*--tool-call-parser"):
        start(model, tools=TOOLS)
    assert parts(written(model, "Hello", tools=TOOLS, tool_choice="none")) == (None, "Hello", [])


def test_without_a_parser_calls_stay_in_the_content_and_none_is_forced():
    model = real_model(QWEN3, tool_call_parser="none")
    assert parts(written(model, HERMES, tools=TOOLS)) == (None, HERMES, [])
    with pytest.raises(QuantmeshError, match=r"tool_choice.*--tool-call-parser"):
        start(model, tools=TOOLS, tool_choice="required")
