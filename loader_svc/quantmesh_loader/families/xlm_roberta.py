"""XLM-RoBERTa: BERT, with its positions after the padding token's id, and its own names for a cross-encoder's head."""

from dataclasses import replace

from quantmesh_loader.families import bert
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.names import under
from quantmesh_protos.v1.model_pb2 import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return bert.describe(config, first_position=config.count("pad_token_id", 1, least=0) + 1)


FAMILY = replace(
    bert.FAMILY,
    model_type="xlm-roberta",
    class_name="XLMRobertaModel",
    describe=describe,
    gguf=None,
    names=bert.NAMES | under("classifier.", pooler="dense", scorer="out_proj"),
    unused_tensors=lambda config: bert.unused_tensors(config) + r"|pooler\.",
)
