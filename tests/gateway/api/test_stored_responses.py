"""Responses that later requests refer to, through the official client."""

import gc
import json
import tracemalloc

import openai
import pytest

from quantmesh_gateway.api.responses.store import ResponseStore, StoredResponse
from quantmesh_protos import limits
from tests.support import scripted

ANSWER = "".join(scripted.ANSWER)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
HELLO = {"role": "user", "content": "Hello"}
AGAIN = {"role": "user", "content": "Again"}


def create(client, stream=False, **fields):
    if not stream:
        return client.responses.create(model="m", **fields)
    with client.responses.stream(model="m", **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_a_reference_gives_the_same_prompt_as_the_items_themselves(gpt, stream):
    asked = {"tools": TOOLS, "extra_body": {"cache_salt": f"references {stream}"}}
    first = create(gpt, stream, input=[HELLO], tool_choice="required", instructions="Only for this turn.", **asked)
    _, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = create(gpt, stream, input=[result], previous_response_id=first.id, **asked)
    assert (second.output_text, second.previous_response_id) == (ANSWER, first.id)
    third = create(gpt, stream, input="Again", previous_response_id=second.id, **asked)

    items = [[item.to_dict() for item in response.output] for response in (first, second)]
    references = [
        [{"type": "item_reference", "id": item["id"]} for item in items[0]],
        [{"id": item["id"]} for item in items[1]],
    ]
    for earlier, later in (items, references):
        # Every whole page of the prompt is in the cache, so its tokens are the same, and not only as many.
        usage = create(gpt, input=[HELLO, *earlier, result, *later, AGAIN], **asked).usage
        assert usage.input_tokens == third.usage.input_tokens
        assert usage.input_tokens_details.cached_tokens >= usage.input_tokens - 16


def test_a_response_can_be_fetched_until_it_is_deleted(gpt):
    first = create(gpt, input="Hello", metadata={"a": "b"})
    second = create(gpt, input="Again", previous_response_id=first.id)
    assert gpt.responses.retrieve(first.id) == first
    with pytest.raises(openai.BadRequestError, match="stream"):
        gpt.responses.retrieve(first.id, stream=True)
    gpt.responses.delete(first.id)
    assert_unknown(gpt, first)
    assert create(gpt, input="More", previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_a_response_with_store_false_is_not_kept(gpt):
    assert_unknown(gpt, create(gpt, input="Hello", store=False))


def test_a_client_cannot_choose_a_responses_id(gpt):
    first, second = (create(gpt, input="Hello", extra_headers={"x-request-id": "1"}) for _ in range(2))
    assert first.id != second.id


def assert_unknown(client, response):
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match=response.id):
            call(response.id)
    with pytest.raises(openai.BadRequestError) as caught:
        create(client, stream=True, input="Again", previous_response_id=response.id)
    assert (caught.value.param, caught.value.code) == ("previous_response_id", "previous_response_not_found")
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]: the item_reference"):
        create(client, input=[HELLO, {"type": "item_reference", "id": response.output[0].id}])


def test_references_cannot_make_a_request_larger_than_a_body(gpt, monkeypatch):
    reference = {"type": "item_reference", "id": create(gpt, input="Hello").output[1].id}
    monkeypatch.setattr(limits, "BODY_BYTES", 10_000)
    with pytest.raises(openai.APIStatusError, match="stored items") as caught:
        create(gpt, input=[reference] * 100)
    assert caught.value.status_code == 413


def stored(name, size=1000, earlier=()):
    return StoredResponse(b"{}", [*earlier, json.dumps(name.ljust(size)).encode()], [f"item {name}"])


def test_another_key_can_neither_read_nor_delete_a_response():
    store = ResponseStore()
    store.keep("first", "a", stored("a"))
    store.keep("second", "b", stored("b"))
    assert store.find("second", "a") is None
    assert store.find_item("second", "item a") is None
    assert store.delete("second", "a") is False
    assert store.find_item("first", "item a") == stored("a").items[0]


def test_a_full_store_evicts_the_least_recently_used_of_the_key_that_holds_most():
    store = ResponseStore(max_bytes=450_000)
    store.keep("quiet", "old", stored("old", 100_000))
    for name in "abc":
        store.keep("busy", name, stored(name, 100_000))
    store.find_item("busy", "item a")
    store.keep("busy", "d", stored("d", 100_000))
    assert [name for name in "abcd" if store.find("busy", name)] == ["a", "c", "d"]
    assert store.find_item("busy", "item b") is None
    assert store.find("quiet", "old")


def test_a_conversation_takes_room_in_proportion_to_its_length():
    store = ResponseStore(max_bytes=2_000_000)
    items = []
    for turn in map(str, range(100)):
        resent = [bytes(bytearray(item)) for item in items]
        items = stored(turn, 10_000, resent).items
        store.keep("", turn, StoredResponse(b"{}", items, [turn]))
    assert store.find("", "0")


@pytest.mark.parametrize("size", [1, 5000])
def test_the_bound_holds_for_the_memory_that_python_takes(size):
    # A collection empties Python's free lists. With the older objects frozen, it does not have to walk them.
    gc.freeze()
    tracemalloc.start()
    try:
        store = ResponseStore(max_bytes=500_000)
        for name in map(str, range(2000)):
            store.keep("", name, stored(name, size))
        gc.collect()
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    held = snapshot.filter_traces([tracemalloc.Filter(True, path) for path in (__file__, "*/store.py")])
    assert 250_000 < sum(trace.size for trace in held.traces) <= 500_000
