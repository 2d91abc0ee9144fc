"""A server with keys, TLS, a model root, CORS and a short queue."""

import asyncio
import contextlib
import json
import shutil
import socket
import ssl

import anthropic
import grpc
import httpx
import openai
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from quantmesh import AsyncClient, Client, QuantmeshError
from quantmesh_protos import limits
from quantmesh_protos.runtime import keys
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import command_line
from tests.support.server import launch, listening_ports, wait_until

KEY = "sk-right"
PAGE = "https://page.example"
HEADERS = {"Authorization": f"Bearer {KEY}"}
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 99_000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def files(long_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    for place in ("outside", "root/inside"):
        shutil.copytree(long_model, folder / place)
    return folder


@pytest.fixture(scope="module")
def server(files):
    tls = ["--ssl-certfile", files / "chain.pem", "--ssl-keyfile", files / "key.pem"]
    guards = ["--api-key", KEY, "--model-root", files / "root", "--allowed-origins", PAGE, "--max-queue-length", 3]
    with (
        launch(files / "outside", "--served-model-name", "m", "--threads", 1, *tls, *guards) as launched,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("QUANTMESH_SSL_CA_CERTS", str(files / "ca.pem"))
        yield launched.wait()


@pytest.fixture(scope="module")
def trust(files):
    return ssl.create_default_context(cafile=files / "ca.pem")


@pytest.fixture
def client(server, trust):
    http = openai.DefaultHttpxClient(verify=trust)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=http) as opened:
        yield opened


@pytest.fixture
def channel(server, files):
    with open_channel(server.grpc_address, str(files / "ca.pem")) as opened:
        yield opened


def test_the_key_guards_every_route_but_health_and_docs(server, client, trust):
    assert client.completions.create(model="m", prompt="a").choices
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sk-wrong").completions.create(model="m", prompt="a")
    with httpx.Client(base_url=server.url, verify=trust) as http:
        paths = http.get("/openapi.json").json()["paths"]
        found = {path: http.request(method, path).status_code for path in paths for method in paths[path]}
    assert found == dict.fromkeys(paths, 401) | {"/health": 200}
    assert KEY not in server.output


def test_anthropics_client_shows_the_key_and_is_refused_in_its_own_form(server, trust):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    http = anthropic.DefaultHttpxClient(verify=trust)
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, http_client=http) as claude:
        assert claude.messages.create(**request).usage.output_tokens
        with pytest.raises(anthropic.AuthenticationError) as caught:
            claude.with_options(api_key="sk-wrong").messages.create(**request)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "authentication_error"
    assert "key" in error.message
    assert caught.value.request_id


def test_the_page_is_open_and_its_data_needs_the_key(server, trust):
    statuses = [server.get(path, trust).status_code for path in ("/", "/page/chat.js", "/page/mesh")]
    assert statuses == [200, 200, 401]
    for headers in (HEADERS, {"x-api-key": KEY}):
        assert server.get("/page/mesh", trust, headers=headers).status_code == 200


def test_every_route_has_the_limits_and_the_errors_of_its_dialect(server, trust):
    huge = b" " * (limits.BODY_BYTES + 1)
    with httpx.Client(base_url=server.url, verify=trust, headers={"content-type": "application/json"}) as http:
        paths = [path for path, methods in http.get("/openapi.json").json()["paths"].items() if "post" in methods]
        assert {"/v1/responses", "/v1/messages", "/infill", "/v1/embeddings", "/v1/rerank"} < set(paths)
        for path in paths:
            for status, headers, body in ((401, {}, b"{}"), (400, HEADERS, b"[" * 10**5), (413, HEADERS, huge)):
                reply = http.post(path, headers=headers, content=body)
                assert reply.status_code == status, path
                is_anthropic = path.startswith("/v1/messages")
                assert (reply.json().get("type") == "error") == is_anthropic, path
                fields = {"type", "message"} if is_anthropic else {"type", "message", "param", "code"}
                if path.startswith("/api/"):
                    assert isinstance(reply.json()["error"], str), path
                else:
                    assert fields <= reply.json()["error"].keys(), path


def test_the_key_guards_grpc_alike(server, files, channel):
    with Client(server.grpc_address, api_key=KEY, ssl_ca_certs=files / "ca.pem") as remote:
        assert remote.generate("a")
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
        for metadata in ((), keys.bearing("sk-wrong")):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                channel.unary_unary(f"/quantmesh.v1.Inference/{method.name}")(b"", metadata=metadata)
    checked = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="quantmesh.v1.Inference"))
    assert checked.status == health_pb2.HealthCheckResponse.SERVING


def test_the_async_client_shows_the_key(server, files):
    async def generate():
        async with AsyncClient(server.grpc_address, api_key=KEY, ssl_ca_certs=files / "ca.pem") as remote:
            return await remote.generate("a")

    assert asyncio.run(generate())


def test_a_request_need_not_name_the_only_model(server, trust):
    assert server.post("/v1/completions", trust, json={"prompt": "a"}, headers=HEADERS).json()["model"] == "m"
    refused = server.post("/v1/completions", trust, json={"model": "gpt", "prompt": "a"}, headers=HEADERS)
    assert refused.json()["error"]["message"].endswith("this server has: m")
    chat = server.run_cli("chat", "--api-key", KEY, "--max-tokens", 1, stdin="Hi")
    assert (chat.returncode, "Chatting with m." in chat.stderr) == (0, True), chat.stderr


def test_neither_port_speaks_without_tls(server):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{server.url.replace('https', 'http')}/health")
    with Client(server.grpc_address, api_key=KEY) as remote, pytest.raises(QuantmeshError, match="unavailable"):
        remote.generate("a")


def test_the_inner_ports_need_the_mesh_secret(server):
    status = json.loads(server.cli("status", "--json"))
    owners = {
        "Worker/Run": server.worker.pid,
        "Worker/GetLoad": server.worker.pid,
        "Loader/Load": status["loaders"][0]["pid"],
        "Controller/WatchRoutes": status["controller"]["pid"],
        "Admin/Deploy": status["controller"]["pid"],
    }
    for method, pid in owners.items():
        refusals = 0
        for port in listening_ports(psutil.Process(pid)):
            with open_channel(f"127.0.0.1:{port}") as inner, pytest.raises(grpc.RpcError) as caught:
                inner.unary_unary(f"/quantmesh.v1.{method}")(b"", metadata=keys.bearing(KEY), timeout=10)
            refusals += "own mesh only" in caught.value.details()
        # The process's other port is Ray's.
        assert refusals == 1


def test_the_mesh_secret_is_kept_where_only_its_user_reads_it(tmp_path, monkeypatch):
    monkeypatch.delenv(keys.SECRET_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert keys.mesh_secret() == keys.mesh_secret()
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "quantmesh").iterdir()] == [0o600]


def test_admin_loads_only_from_the_model_root(server, files):
    inside = files / "root/inside"
    outside = files / "outside"
    (files / "root/link").symlink_to(outside)
    linked = shutil.copytree(inside, files / "root/linked")
    (linked / "chat_template.jinja").symlink_to(files / "key.pem")
    for arguments in (
        [outside],
        [files / "root/link"],
        [files / "root/../absent.gguf"],
        [linked],
        [inside, "--chat-template", files / "key.pem"],
        [inside, "--tokenizer", outside],
    ):
        assert "outside this mesh's --model-root" in server.cli_error("deploy", *arguments)
    server.cli("deploy", inside, "--served-model-name", "inside")
    server.cli("undeploy", "inside")


@pytest.mark.parametrize(("origin", "allowed"), [(PAGE, PAGE), ("https://other.example", None)])
def test_cors_lets_in_the_named_origins(server, trust, origin, allowed):
    asking = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    reply = httpx.options(f"{server.url}/v1/completions", headers=asking, verify=trust)
    assert reply.headers.get("access-control-allow-origin") == allowed


def test_a_full_queue_refuses_at_once_and_recovers(server, client, channel, trust):
    with client.completions.create(**ENDLESS, n=3):
        with pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(**ENDLESS)
        assert caught.value.response.headers["retry-after"] == "1"
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            list(InferenceStub(channel).Generate(pb.GenerateRequest(text="a"), metadata=keys.bearing(KEY)))
        wait_until(lambda: server.metrics(headers=HEADERS, verify=trust)["kv_cache_usage_ratio"] > 0)
    gauges = ("queue_length", "num_requests_running", "kv_cache_usage_ratio")
    wait_until(lambda: not any(map(server.metrics(headers=HEADERS, verify=trust).get, gauges)), seconds=15)
    assert client.completions.create(model="m", prompt="a").choices


def test_a_client_that_reads_nothing_holds_up_no_other(server, client, trust):
    body = json.dumps({"prompt": "a", "max_tokens": 3000, "stream": True, "ignore_eos": True, "logprobs": 20, "n": 2})
    head = f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with contextlib.closing(trust.wrap_socket(socket.socket(), server_hostname="127.0.0.1")) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", httpx.URL(server.url).port))
        deaf.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n{body}".encode())
        reply = client.completions.create(**ENDLESS | {"max_tokens": 3500, "stream": False})
        assert reply.usage.completion_tokens == 3500
    wait_until(lambda: not server.metrics(headers=HEADERS, verify=trust)["queue_length"], seconds=15)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--ssl-certfile", "chain.pem"], "its own unencrypted key"), (["--ssl-certfile", "absent"], "cannot be read")],
)
def test_a_bad_certificate_is_refused_at_the_start(files, flags, message):
    assert message in command_line.error("serve", "outside", *flags, "--port", 0, "--grpc-port", 0, cwd=files)
