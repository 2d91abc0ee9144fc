"""A real embedding model and a real cross-encoder, over REST and gRPC. `LLM` gives the expected values."""

import grpc
import numpy as np
import pytest

from quantmesh import LLM
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import embedders
from tests.support.embedders import MINILM, RERANKER
from tests.support.traffic import connect


@pytest.fixture(scope="module")
def server(mesh):
    repos = {"embed": MINILM, "rank": RERANKER}
    for name, repo in repos.items():
        mesh.cli("deploy", embedders.download(repo), "--served-model-name", name, "--threads", 1)
    yield mesh
    for name in repos:
        mesh.cli("undeploy", name)


@pytest.fixture
def stub(server):
    with open_channel(server.grpc_address) as channel:
        yield InferenceStub(channel)


def test_embeddings_are_the_same_on_every_route_and_after_a_crash(server, stub):
    # These are more texts than one call to a worker takes.
    texts = embedders.TEXTS * 12
    with LLM(embedders.download(MINILM), threads=1) as llm:
        results = llm.embed(texts, dimensions=64)
    expected = [result.outputs.embedding for result in results]
    tokens = sum(len(result.prompt_token_ids) for result in results)

    server.workers("embed")[0].kill()
    # The client's default format is base64.
    for options in ({}, {"encoding_format": "float"}):
        reply = connect(server.url).embeddings.create(model="embed", input=texts, dimensions=64, **options)
        assert [item.embedding for item in reply.data] == expected
        assert reply.usage.prompt_tokens == tokens
    request = pb.EmbedRequest(model="embed", inputs=[pb.Prompt(text=text) for text in texts], dimensions=64)
    assert [list(embedding.values) for embedding in stub.Embed(request).embeddings] == expected


def test_rerank_gives_the_best_first(server, stub):
    query = "How is the soup made?"
    documents = embedders.TEXTS
    with LLM(embedders.download(RERANKER), threads=1) as llm:
        scores = [result.outputs.score for result in llm.score(query, documents)]
    expected = [(index, scores[index]) for index in np.argsort(scores)[::-1][:3]]

    body = {"model": "rank", "query": query, "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3}
    results = server.post("/v1/rerank", json=body).json()["results"]
    assert [(result["index"], result["relevance_score"]) for result in results] == expected
    assert "soup" in results[0]["document"]["text"]
    for path in ("/rerank", "/v2/rerank"):
        assert server.post(path, json=body).json()["results"] == results
    reply = stub.Rerank(pb.RerankRequest(model="rank", query=query, documents=documents, top_n=3))
    assert [(result.index, result.relevance_score) for result in reply.results] == expected


def test_each_model_is_listed_with_its_task(server):
    assert server.listed() == {"m": None, "a": "m", "rare": None, "embed": None, "rank": None}
    capabilities = {model.id: model.capabilities for model in connect(server.url).models.list()}
    assert (capabilities["rank"], capabilities["embed"]) == (["rerank"], ["embedding"])
    assert "completion" in capabilities["rare"]


def test_a_cross_encoder_gives_no_embeddings_over_grpc(stub):
    with pytest.raises(grpc.RpcError, match="it is a cross-encoder"):
        stub.Embed(pb.EmbedRequest(model="rank", inputs=[pb.Prompt(text="a")]))


def test_an_embedding_model_takes_no_adapter(server, files):
    assert "need a model that generates" in server.cli_error("load-adapter", "embed", "c", files / "a")
    assert "c" not in server.listed()


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"model": "m", "input": "a"}, "it generates text"),
        ("completions", {"model": "embed", "prompt": "a"}, "it is an embedding model"),
        (
            "chat/completions",
            {"model": "rank", "messages": [{"role": "user", "content": "a"}]},
            "it is a cross-encoder",
        ),
        ("embeddings", {"model": "embed", "input": "a " * 300}, "truncate_prompt_tokens"),
        ("embeddings", {"model": "embed", "input": []}, "input: give from 1 to 2048"),
        ("embeddings", {"model": "embed", "input": [True]}, "input: give a string"),
        ("embeddings", {"model": "embed", "input": [101, 2**40, 102]}, "1099511627776"),
        ("embeddings", {"model": "embed", "input": "a", "normalize": False}, "normalize: it is not supported"),
        ("rerank", {"model": "rank", "query": "a", "documents": [{"image": "b"}]}, "documents: give strings"),
    ],
)
def test_a_wrong_request_gets_a_400_that_says_why(server, route, body, message):
    reply = server.post(f"/v1/{route}", json=body)
    assert reply.status_code == 400, reply.text
    assert message in reply.json()["error"]["message"]
