"""Who shares cached prefixes with whom. The count of cached tokens would tell one caller what another has sent."""

import asyncio

import pytest

from quantmesh import LLM, AsyncClient, Client, QuantmeshError, SamplingParams

ONE_TOKEN = SamplingParams(max_tokens=1)


def cached_by_rest(client, prompt, **fields):
    reply = client.completions.create(model="m", prompt=prompt, max_tokens=1, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "known to both"}])
def test_requests_with_different_api_keys_share_no_prefix(gpt, stranger, fields):
    assert [cached_by_rest(client, [9] * 40, **fields) for client in (gpt, stranger, gpt, stranger)] == [0, 0, 32, 32]


def test_a_key_is_the_same_over_grpc_and_in_either_header(mesh, gpt, claude):
    first_address, second_address = (gateway.grpc_address for gateway in mesh.gateways)
    messages = [{"role": "user", "content": "A secret plan. " * 10}]
    assert claude.messages.create(model="m", messages=messages, max_tokens=1).usage.cache_read_input_tokens == 0
    with Client(second_address, api_key="second") as client:
        assert client.chat(messages, ONE_TOKEN)[0].num_cached_tokens == 0
    with Client(first_address, api_key="first") as client:
        assert client.chat(messages, ONE_TOKEN)[0].num_cached_tokens > 0
        assert cached_by_rest(gpt, [10] * 40) == 0
        assert client.generate([10] * 40, ONE_TOKEN)[0].num_cached_tokens == 32


def test_python_takes_a_cache_salt_for_a_call_or_in_a_prompt(mesh, gpt, scripted_folder):
    address = mesh.gateways[0].grpc_address
    prompt = [11] * 40
    messages = [{"role": "user", "content": "Another plan. " * 10}]
    salts = ("a", "b", None, "a")
    with Client(address, api_key="first") as client, LLM(scripted_folder, threads=1, max_model_len=512) as llm:
        for caller in (client, llm):
            cached = [caller.generate(prompt, ONE_TOKEN, cache_salt=salt)[0].num_cached_tokens for salt in salts]
            assert cached == [0, 0, 0, 32]
            cached = [caller.chat(messages, ONE_TOKEN, cache_salt=salt)[0].num_cached_tokens for salt in salts]
            assert list(map(bool, cached)) == [False, False, False, True]
            list(caller.generate_stream(prompt, ONE_TOKEN, cache_salt="streamed"))
            salted = [{"prompt_token_ids": prompt, "cache_salt": salt} for salt in ("c", "streamed")]
            assert [result.num_cached_tokens for result in caller.generate(salted, ONE_TOKEN)] == [0, 32]
            with pytest.raises(QuantmeshError, match="cache_salt"):
                caller.generate(salted, cache_salt="a")
    assert cached_by_rest(gpt, prompt, cache_salt="b") == 32

    async def ask():
        async with AsyncClient(address, api_key="first") as client:
            return [(await client.generate(prompt, ONE_TOKEN, cache_salt=salt))[0].num_cached_tokens for salt in "da"]

    assert asyncio.run(ask()) == [0, 32]
