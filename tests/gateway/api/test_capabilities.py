"""What /v1/models and ListModels say that a model can do."""

import pytest

from quantmesh_infer.control.capabilities import capabilities
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.v1.inference_pb2 import ListModelsRequest
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from quantmesh_protos.v1.model_pb2 import TextSpec


def test_both_ports_list_a_models_capabilities(mesh, gpt):
    with channels.open_channel(mesh.gateways[0].grpc_address) as channel:
        [model] = InferenceStub(channel).ListModels(ListModelsRequest(), metadata=keys.bearing("first")).models
    assert list(model.capabilities) == gpt.models.retrieve("m").capabilities == ["chat", "completion"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TextSpec(), ["completion"]),
        (TextSpec(chat_template="a", pooling={}), ["embedding"]),
        (TextSpec(chat_template="a", pooling={"scores": True}), ["rerank"]),
    ],
)
def test_a_model_without_a_template_or_that_pools_cannot_chat(text, expected):
    assert capabilities(text) == expected
