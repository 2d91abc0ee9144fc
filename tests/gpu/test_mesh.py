"""Models that share the cards of a mesh. The interpreter stands in for two."""

import subprocess

import psutil
import pytest

from quantmesh import LLM, SamplingParams
from quantmesh_infer.engine.backends import devices
from tests.support import embedders
from tests.support.server import is_alive, launch, wait_until
from tests.support.traffic import connect

pytestmark = pytest.mark.slow
CARDS = devices.count_gpus()
ON_GPU = ["--device", "cuda"]


@pytest.fixture(scope="module")
def expected(small):
    with LLM(small, device="cpu") as llm:
        return llm.generate("The", SamplingParams(temperature=0, max_tokens=3))[0].outputs[0].text


def complete(server, name):
    return connect(server.url).completions.create(model=name, prompt="The", temperature=0, max_tokens=3).choices[0].text


def deploy(server, model, name, *options):
    return server.admin("deploy", model, "--served-model-name", name, *options, stderr=subprocess.STDOUT)


def test_models_share_the_cards_and_one_that_does_not_fit_is_told_so(small, expected):
    share = ["--gpu-memory-utilization", 0.4, "--replicas", CARDS]
    with launch(small, "--served-model-name", "m", *ON_GPU, *share) as server:
        deploy(server.wait(), small, "n", *ON_GPU, *share)
        assert [complete(server, name) for name in "mn"] == [expected] * 2
        assert all("Triton" in replica["kernels"] for name in "mn" for replica in server.replicas(name))

        # Without an answer at once, the command would outlast the test's own limit.
        with pytest.raises(subprocess.CalledProcessError) as caught:
            deploy(server, small, "o", *ON_GPU, "--gpu-memory-utilization", 0.3, "--placement-timeout", 9999)
        assert "no GPU has room for a replica: it wants 1 x 0.3 GPU" in caught.value.output

        server.admin("undeploy", "n")
        deploy(server, small, "o", *ON_GPU, "--gpu-memory-utilization", 0.6)
        assert complete(server, "o") == expected


def test_an_idle_model_sleeps_when_another_needs_its_card(small, expected):
    sleeper = [*ON_GPU, "--min-replicas", 0, "--max-replicas", 1, "--tensor-parallel-size", CARDS]
    with launch(small, "--served-model-name", "m", *sleeper) as server:
        first_worker = psutil.Process(server.wait().replicas()[0]["ranks"][0]["pid"])
        deploy(server, small, "n", *sleeper)
        wait_until(lambda: not is_alive(first_worker))
        for name in "nmn":
            assert complete(server, name) == expected
            assert [model["name"] for model in server.status()["models"] if not model["asleep"]] == [name]


def test_an_embedding_model_keeps_only_the_share_that_it_needs(small, expected, tmp_path):
    embedder = embedders.add_modules(embedders.save_bert(tmp_path), "mean_tokens")
    with launch(embedder, "--served-model-name", "e", *ON_GPU) as server:
        deploy(server.wait(), small, "m", *ON_GPU, "--replicas", CARDS)
        assert complete(server, "m") == expected
        assert len(connect(server.url).embeddings.create(model="e", input="a tower").data[0].embedding) == 64
        assert "Triton" in server.replicas("e")[0]["kernels"]
