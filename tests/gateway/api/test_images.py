"""Every dialect takes images, through its official client. A model that cannot see keeps a conversation going."""

import base64
import json

import anthropic
import openai
import pytest
from PIL import Image

from quantmesh import Client, QuantmeshError, SamplingParams
from quantmesh_gateway.text.images.chat_images import NOTE
from tests.support import command_line, vision
from tests.support.compare import EXACT
from tests.support.local_gateway import local_mesh
from tests.support.traffic import connect
from tests.support.vision import data_url, file_of, picture, said

FAMILY = "qwen3_vl"
PICTURE = picture(100, 60)
URL = data_url(PICTURE)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
QUESTION = "What is it?"
CHAT = [said(PICTURE, QUESTION)]
GREEDY = {"model": "m", "temperature": 0}
TOKENS = 8


@pytest.fixture(scope="module")
def seer(seeing):
    with local_mesh(seeing(FAMILY), [None], **EXACT) as served:
        yield served.gateways[0]


@pytest.fixture(scope="module")
def expected(seeing):
    """Transformers' count of the chat's tokens, and its greedy reply."""
    tokens = []
    for _ in range(TOKENS):
        prompt, rows = vision.expected(seeing(FAMILY), FAMILY, CHAT, tokens)
        tokens.append(int(rows[-1].argmax()))
    return len(prompt), vision.make_tokenizer(vision.SEEING[FAMILY]).decode(tokens, skip_special_tokens=True)


def claude_at(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key="first", max_retries=0, timeout=60)


def chat_with_result(result):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [
        said("Look."),
        {"role": "assistant", "tool_calls": [call]},
        said(result, role="tool") | {"tool_call_id": "a"},
    ]


def count_with_result(gateway, dialect, is_image):
    """Counts the tokens of a prompt that ends in a tool's result: the picture, or else the note."""
    if dialect == "messages":
        result = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK] if is_image else NOTE}
        messages = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [result]},
        ]
        usage = claude_at(gateway).messages.create(model="m", messages=messages, max_tokens=1).usage
        return usage.input_tokens + (usage.cache_read_input_tokens or 0)
    client = connect(gateway.url).with_options(api_key="first")
    if dialect == "chat":
        messages = chat_with_result(PICTURE if is_image else NOTE)
        return client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens
    output = [{"type": "input_image", "image_url": URL}] if is_image else NOTE
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    return client.responses.create(model="m", input=items, max_output_tokens=1).usage.input_tokens


def test_chat_completions(seer, expected):
    answer = connect(seer.url).chat.completions.create(messages=CHAT, max_tokens=TOKENS, **GREEDY)
    assert (answer.usage.prompt_tokens, answer.choices[0].message.content) == expected


def test_responses_keep_an_image_for_the_next_turn(seer, expected):
    client = connect(seer.url)
    content = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    first = client.responses.create(input=[{"role": "user", "content": content}], max_output_tokens=TOKENS, **GREEDY)
    assert (first.usage.input_tokens, first.output_text) == expected
    second = client.responses.create(input="And?", previous_response_id=first.id, max_output_tokens=1, **GREEDY)
    assert second.usage.input_tokens_details.cached_tokens > expected[0] - 16


def test_messages(seer, expected):
    messages = [{"role": "user", "content": [BLOCK, {"type": "text", "text": QUESTION}]}]
    claude = claude_at(seer)
    answer = claude.messages.create(model="m", messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0})
    assert (claude.messages.count_tokens(model="m", messages=messages).input_tokens, answer.content[0].text) == expected


@pytest.mark.parametrize("part", [said(PICTURE)["content"][0], {"type": "image_pil", "image_pil": PICTURE}])
def test_grpc_through_the_client(seer, expected, part):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]
    with Client(seer.grpc_address) as client:
        [output] = client.chat(messages, SamplingParams(temperature=0, max_tokens=TOKENS))
    assert (len(output.prompt_token_ids), output.outputs[0].text) == expected


def test_the_commands_run_and_chat(seer, seeing, expected, tmp_path):
    path = tmp_path / "my picture.png"
    PICTURE.save(path)
    flags = ["--temperature", 0, "--max-tokens", TOKENS]
    exact = ["--activations", "float", "--kv-cache-dtype", "float32"]
    printed = [
        command_line.output("run", seeing(FAMILY), QUESTION, "--image", path, *flags, *exact),
        command_line.output("chat", "--address", seer.grpc_address, *flags, stdin=f"/image '{path}'\n{QUESTION}"),
    ]
    assert printed == [expected[1] + "\n"] * 2
    assert "No such file" in command_line.error("run", seeing(FAMILY), QUESTION, "--image", tmp_path / "missing")


def test_a_schema_holds_after_an_image(seer):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    answer = connect(seer.url).chat.completions.create(messages=CHAT, response_format=form, **GREEDY)
    assert json.loads(answer.choices[0].message.content) in ({"a": 1}, {"a": 2})


def test_low_detail_takes_fewer_tokens(seer):
    def count(detail):
        part = {"type": "image_url", "image_url": {"url": data_url(picture(400, 400)), "detail": detail}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        return connect(seer.url).chat.completions.create(**body, **GREEDY).usage.prompt_tokens

    assert count("high") - count("low") == 25 * 25 - 256


def test_text_that_spells_an_images_token_stays_text(seer, expected):
    messages = [said(PICTURE, QUESTION + "<|image_pad|>")]
    answer = connect(seer.url).chat.completions.create(messages=messages, max_tokens=1, **GREEDY)
    assert answer.usage.prompt_tokens > expected[0] + 5


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_tools_image_is_seen_or_else_replaced_by_a_note(seer, mesh, expected, caplog, dialect):
    tokenizer = vision.make_tokenizer(vision.SEEING[FAMILY])
    without_picture = [said(QUESTION)]
    image_tokens = expected[0] - len(
        tokenizer.apply_chat_template(without_picture, add_generation_prompt=True).input_ids
    )
    note_tokens = len(tokenizer.encode(NOTE))
    difference = count_with_result(seer, dialect, True) - count_with_result(seer, dialect, False)
    assert difference == image_tokens - note_tokens
    assert "A note replaces" not in caplog.text

    blind = mesh.gateways[0]
    assert count_with_result(blind, dialect, True) == count_with_result(blind, dialect, False)
    assert "A note replaces 1 of a request's images" in caplog.text


def test_a_model_that_cannot_see_refuses_only_the_users_new_image(gpt, claude):
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content: this model takes no images"):
        gpt.chat.completions.create(model="m", messages=CHAT)
    with pytest.raises(anthropic.BadRequestError, match="this model takes no images"):
        claude.messages.create(model="m", messages=[{"role": "user", "content": [BLOCK]}], max_tokens=1)

    def count(first, *between):
        messages = [said(first, QUESTION), *between, said("Never mind.")]
        return gpt.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    # After a refusal, a client's history has the image and no answer to it.
    for between in ([], [said("A cat.", role="assistant")]):
        assert count(PICTURE, *between) == count(NOTE, *between)
    retried = [{"role": "user", "content": [BLOCK]}, {"role": "user", "content": "Never mind."}]
    assert claude.messages.create(model="m", messages=retried, max_tokens=1).usage.output_tokens == 1


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(file_of(PICTURE)[:-2000]), "image 1: the image is damaged"),
        (data_url(Image.new("1", (9000, 9000))), "scale it down"),
        (data_url(Image.new("1", (4000, 4000))), "maximum context length"),
        ("data:image/png;base64," + base64.b64encode(b"<svg/>").decode(), "no PNG, JPEG"),
        ("data:image/png,abc", "must be in base64"),
        ("data:image/png;base64,é", "not valid base64"),
    ],
    ids=range(6),
)
def test_a_bad_image_gets_a_400(seer, url, message):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with pytest.raises(openai.BadRequestError, match=message):
        connect(seer.url).chat.completions.create(model="m", messages=messages)
    with Client(seer.grpc_address) as client, pytest.raises(QuantmeshError, match=message):
        client.chat(messages)
