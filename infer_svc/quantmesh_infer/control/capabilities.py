"""What a model can be asked for, in the words of /v1/models and `ListModels`."""

from quantmesh_protos.v1.model_pb2 import TextSpec


def capabilities(text: TextSpec) -> list[str]:
    if text.HasField("pooling"):
        return ["rerank" if text.pooling.scores else "embedding"]
    if not text.chat_template:
        return ["completion"]
    return ["chat", "completion", "vision"] if text.images.HasField("tiling") else ["chat", "completion"]
