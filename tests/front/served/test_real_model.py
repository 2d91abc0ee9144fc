"""A real GGUF model through the whole mesh, with the official OpenAI client and gRPC."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import grpc
import httpx
import openai
import pydantic
import pytest
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from quantmesh import LLM, Client, QuantmeshError, SamplingParams
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.server import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = {"model": "smol", "prompt": "Once upon a time", "temperature": 0, "max_tokens": 24}
ENDLESS = {**STORY, "max_tokens": 8000, "ignore_eos": True}
IDLE = (0, 0, 0)


@pytest.fixture(scope="module", autouse=True)
def served_smol(mesh, smol_gguf):
    mesh.cli("deploy", smol_gguf("Q4_K_M"), "--served-model-name", "smol", "--max_num_seqs=4")
    yield
    mesh.cli("undeploy", "smol")


@pytest.fixture(scope="module")
def llm(smol_gguf):
    with LLM(smol_gguf("Q4_K_M"), threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def worker_load(mesh, served_smol):
    """Gives a function that asks the worker for its running outputs, its waiting outputs and its used pages."""
    [worker] = mesh.workers("smol")

    def ask():
        load = mesh.load_of(worker)
        return load.running, load.waiting, load.used_pages

    return ask


def test_chat_answers_with_usage(client, tokenizer):
    reply = client.chat.completions.create(model="smol", messages=QUESTION, temperature=0, max_tokens=100)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (reply.object, reply.model) == ("chat.completion", "smol")
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    output = len(tokenizer.encode(choice.message.content)) + 1
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), output)
    assert reply.usage.total_tokens == len(prompt) + output

    with client.chat.completions.stream(model="smol", messages=QUESTION, temperature=0, max_tokens=100) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)


def test_rest_and_grpc_list_the_same_models(mesh, client, channel):
    over_rest = {model.id: model.max_model_len for model in client.models.list()}
    over_grpc = {model.name: model for model in InferenceStub(channel).ListModels(pb.ListModelsRequest()).models}
    assert list(over_rest) == list(over_grpc) == mesh.model_names()
    assert over_rest["smol"] == 8192
    assert over_grpc["smol"] == pb.ModelInfo(name="smol", max_model_len=8192, capabilities=["chat", "completion"])


def test_health_and_reflection_answer(mesh, channel):
    assert mesh.health() == 200
    status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    assert "quantmesh.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_text_and_token_ids_give_the_same_completion(client, channel, tokenizer):
    ids = tokenizer.encode(STORY["prompt"])
    assert InferenceStub(channel).Tokenize(pb.TokenizeRequest(model="smol", text=STORY["prompt"])).token_ids == ids
    forms = (STORY["prompt"], ids, [ids], [STORY["prompt"]])
    assert len({client.completions.create(**STORY | {"prompt": prompt}).choices[0].text for prompt in forms}) == 1


def test_ignore_eos_runs_to_the_limit(client):
    request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 110}
    reply = client.chat.completions.create(**request, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (110, "length")


def test_rest_grpc_and_llm_agree_under_load(mesh, client, llm):
    prompts = [f"{n} facts about the sea:" + " water" * 7 * n for n in range(10)]
    params = [SamplingParams(seed=n, temperature=0.9, top_p=0.9, top_k=50, max_tokens=10 + n) for n in range(10)]
    alone = [llm.generate(prompt, sampling)[0] for prompt, sampling in zip(prompts, params, strict=True)]

    def rest(n):
        settings = {"seed": n, "temperature": 0.9, "top_p": 0.9, "max_tokens": 10 + n, "extra_body": {"top_k": 50}}
        return client.completions.create(model="smol", prompt=prompts[n], **settings).choices[0].text

    with ThreadPoolExecutor(10) as pool, Client(mesh.grpc_address) as remote:
        texts = pool.map(rest, range(10))
        assert remote.generate(prompts, params, model="smol") == alone
        assert list(texts) == [result.outputs[0].text for result in alone]
        assert remote.chat(QUESTION, params[0], model="smol") == llm.chat(QUESTION, params[0])


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_usage_comes_in_one_last_chunk_before_done(mesh, route):
    body = {**STORY, "messages": QUESTION, "max_tokens": 5, "stream": True}
    plain = mesh.post(f"/v1/{route}", json=body)
    assert plain.headers["content-type"].startswith("text/event-stream")
    assert "usage" not in plain.text

    reply = mesh.post(f"/v1/{route}", json=body | {"stream_options": {"include_usage": True}})
    *events, done, end = reply.text.split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, end) == ("data: [DONE]", "")
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert [chunk["usage"] for chunk in chunks] == [None] * 6
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 5 + ["length"]


def test_streamed_text_equals_whole_text_at_any_stop(client):
    whole = client.completions.create(**STORY).choices[0].text
    for stop in [whole[start : start + 9] for start in range(20, 26)] + [whole[-3:] + "\0"]:
        expected = (whole.partition(stop)[0], "stop" if stop in whole else "length")
        choice = client.completions.create(**STORY, stop=stop).choices[0]
        chunks = [chunk.choices[0] for chunk in client.completions.create(**STORY, stop=[stop], stream=True)]
        assert (choice.text, choice.finish_reason) == expected
        assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == expected


def test_an_emoji_arrives_whole_and_half_of_one_does_no_harm(client, tokenizer):
    size = len(tokenizer.encode("😀"))
    assert size > 1
    request = {**STORY, "prompt": "😀" * 12, "stream": True}
    texts = [chunk.choices[0].text for chunk in client.completions.create(**request | {"max_tokens": 2 * size + 1})]
    assert [text for text in texts if text] == ["😀", "😀", "\ufffd"]


def test_message_forms_are_honoured(client):
    def answer(messages, **extra):
        reply = client.chat.completions.create(model="smol", messages=messages, temperature=0, max_tokens=5, **extra)
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    parts = [{"type": "text", "text": "Be brief."}]
    varied = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}, *QUESTION]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}, *QUESTION]
    assert answer(varied, n=1, user="me", presence_penalty=0, logprobs=False) == answer(plain)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "gpt"}, 404, "'gpt' does not exist; this server has: .*smol"),
        ({"prompt": [5] * 8192}, 400, "8192 tokens, and the model's maximum context length is 8192"),
        ({"prompt": [5, 49152]}, 400, "token id 49152 is out of range"),
        ({"prompt": [-(2**70)]}, 400, "out of range"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1.5]}, 400, "prompt: give a string"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "more than 1024"),
        ({"prompt": "word " * 1_000_000}, 400, "more than 8192 tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": "many"}, 400, "max_tokens"),
        ({"n": 129}, 400, "n: input should be less than or equal to 128"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"logit_bias": {"49152": 1}}, 400, "logit_bias: token id 49152"),
        ({"stop": ["a"] * 257}, 400, "stop: .* at most 256"),
        ({"suffix": "a"}, 400, "suffix: it is not supported"),
        ({"best_of": 2}, 400, "best_of"),
        ({"extra_body": {"min_tokens": 25}}, 400, "min_tokens"),
    ],
)
def test_a_bad_request_gets_its_status_before_any_event(client, changes, status, message, stream):
    with pytest.raises(openai.APIStatusError, match=message.replace("'", ".{1,2}")) as caught:
        client.completions.create(**STORY | changes, stream=stream)
    assert caught.value.status_code == status
    assert client.completions.create(**STORY | {"max_tokens": 1}).choices[0].text


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("completions", "{", 400),
        ("completions", "[]", 400),
        ("completions", '{"model": "smol", "prompt": "\\ud800"}', 400),
        ("completions", '{"model": "smol", "prompt": "a", "stop": "\\ud800"}', 400),
        ("completions", '{"model": "smol", "prompt": "a", "temperature": NaN}', 400),
        ("chat/completions", '{"model": "smol", "messages": []}', 400),
        (
            "chat/completions",
            '{"model": "smol", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
            400,
        ),
        ("completions", '{"model": "smol", "prompt": "a", "user": %s}' % ("[" * 64 + "]" * 64), 400),
        pytest.param("completions", "[" * 100_000, 400, id="deep"),
        pytest.param("completions", " " * (16 << 20) + "{}", 413, id="large"),
        ("batches", "{}", 404),
    ],
)
def test_a_malformed_body_gets_an_error_in_openais_shape(mesh, route, body, status):
    reply = mesh.post(f"/v1/{route}", content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, sorted(reply.json()["error"])) == (status, ["code", "message", "param", "type"])


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"model": "gpt", "text": "a"}, grpc.StatusCode.NOT_FOUND),
        ({"tokens": {"ids": [49152]}}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": {"ids": [5] * 9000}}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"text": "a", "sampling": {"top_p": 0}}, grpc.StatusCode.INVALID_ARGUMENT),
        ({}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"text": "a", "sampling": {"n": 129}}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"text": "a" * (17 << 20)}, grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
)
def test_a_bad_grpc_request_gets_its_status(channel, fields, code):
    with pytest.raises(grpc.RpcError) as caught:
        list(InferenceStub(channel).Generate(pb.GenerateRequest(**{"model": "smol"} | fields)))
    assert caught.value.code() == code


def test_the_client_raises_quantmesh_errors(mesh):
    with Client(mesh.grpc_address) as remote, pytest.raises(QuantmeshError, match="'gpt' does not exist"):
        remote.generate("a", model="gpt")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            Client(f"127.0.0.1:{unused.getsockname()[1]}") as remote,
            pytest.raises(QuantmeshError, match="unavailable"),
        ):
            remote.generate("a")


def send_raw(mesh, body):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(mesh.url).port))
    data = json.dumps(body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n{data}".encode())
    return connection


@pytest.mark.parametrize("way", ["streaming", "waiting", "grpc"])
def test_clients_that_leave_free_the_engine(mesh, channel, worker_load, way):
    wait_until(lambda: worker_load() == IDLE)
    if way == "grpc":
        request = pb.GenerateRequest(model="smol", text="a", sampling={"ignore_eos": True})
        leaves = [InferenceStub(channel).Generate(request).cancel for _ in range(5)]
    else:
        leaves = [send_raw(mesh, ENDLESS | {"stream": way == "streaming"}).close for _ in range(5)]
    wait_until(lambda: worker_load()[:2] == (4, 1))
    for leave in leaves:
        leave()
    # Left alone, they would run for many minutes.
    wait_until(lambda: worker_load() == IDLE, seconds=15)


def test_a_grpc_deadline_frees_every_output(channel, worker_load):
    request = pb.GenerateRequest(model="smol", text="a", sampling={"ignore_eos": True, "n": 6})
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        list(InferenceStub(channel).Generate(request, timeout=1))
    wait_until(lambda: worker_load() == IDLE, seconds=15)


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    is_large: bool


def test_the_parse_and_stream_helpers_give_objects_and_calls(client):
    request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 80}
    parsed = client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed
    assert parsed.city == "Paris"
    with client.chat.completions.stream(**request, response_format=Capital) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed

    request |= {
        "tools": [openai.pydantic_function_tool(Capital)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    [call] = client.chat.completions.parse(**request).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_the_terminal_chat_remembers_and_shows_its_rate(mesh, llm):
    lines = [QUESTION[0]["content"], "And of Italy?"]
    result = mesh.run_cli("chat", "--model", "smol", "--temperature", 0, "--max-tokens", 12, stdin="\n".join(lines))
    assert result.returncode == 0, result.stderr
    history = []
    for line in lines:
        history.append({"role": "user", "content": line})
        [reply] = llm.chat(history, SamplingParams(temperature=0, max_tokens=12))[0].outputs
        history.append({"role": "assistant", "content": reply.text})
    assert result.stdout == "".join(f"{message['content']}\n" for message in history[1::2])
    assert result.stderr.count(" tokens/s") == 2


def test_a_stop_string_frees_the_engine(client, worker_load):
    client.completions.create(**STORY | {"max_tokens": 8000}, stop=" ", extra_body={"ignore_eos": True})
    wait_until(lambda: worker_load() == IDLE, seconds=15)


def test_every_port_and_connection_is_on_loopback(mesh):
    processes = [*mesh.workers("smol"), *mesh.descendants()]
    connections = [connection for process in processes for connection in process.net_connections()]
    addresses = {
        address.ip for connection in connections for address in (connection.laddr, connection.raddr) if address
    }
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_nothing_but_requests_and_events_is_logged_and_no_text_of_theirs(mesh, client, worker_load):
    """The log also holds the requests of all the tests that have used the mesh so far."""
    client.chat.completions.create(model="smol", messages=QUESTION, temperature=0, max_tokens=10)
    wait_until(lambda: worker_load() == IDLE)
    with send_raw(mesh, ENDLESS):
        wait_until(lambda: worker_load() != IDLE)
    wait_until(lambda: "status=499 model=smol" in mesh.output)
    banner_end = next(index for index, line in enumerate(mesh.messages) if line.startswith("  curl"))
    events = re.compile(r"\S+ ('\w+' is |A replica of |A restart would forget )")
    assert [line for line in mesh.messages[banner_end + 1 :] if not events.match(line)] == []
    assert not any(word in mesh.output for word in ("France", "Paris", "Once upon"))
