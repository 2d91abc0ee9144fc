"""BERT's encoders, as embedding models and cross-encoders. In GGUF, XLM-RoBERTa has this architecture too."""

from collections import Counter
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_ACTIVATIONS = {"gelu": ModelSpec.Mlp.GELU, **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], ModelSpec.Mlp.GELU_TANH)}
DEFAULTS = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "max_position_embeddings": 512, "hidden_act": "gelu"}
BIASED = tuple("embedding_norm query key value output post_mixer_norm up down post_mlp_norm pooler scorer".split())

NAMES = (
    under("", head="embeddings.word_embeddings", pooler="pooler.dense", scorer="classifier")
    | under(
        "embeddings.",
        embedding="word_embeddings",
        positions="position_embeddings",
        token_types="token_type_embeddings",
        embedding_norm="LayerNorm",
    )
    | under(
        "encoder.layer.{layer}.",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        output="attention.output.dense",
        post_mixer_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        post_mlp_norm="output.LayerNorm",
    )
)
_NAMES_IN_GGUF = (
    GGUF_NAMES
    | under("", positions="position_embd", token_types="token_types", embedding_norm="token_embd_norm")
    | under("", pooler="cls", scorer="cls.output")
    | under(GGUF_LAYER, post_mixer_norm="attn_output_norm", post_mlp_norm="layer_output_norm")
)


def _is_cross_encoder(config: Settings) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures", list, []))


def describe(config: Settings, first_position: int = 0) -> ModelSpec:
    read.require(config, "position_embedding_type", "absolute")
    read.require(config, "is_decoder", False)
    read.require(config, "hidden_act", *_ACTIVATIONS)
    if _is_cross_encoder(config) and len(config.get("id2label", dict, {"0": ""})) != 1:
        raise config.error(
            "id2label has several labels; only a classifier with one score, as for reranking, is supported"
        )
    if config.values.get("lacks_pooler"):
        raise config.error("llama.cpp's converter has left out this cross-encoder's pooler; use its safetensors")
    norm = ModelSpec.Norm(kind=ModelSpec.Norm.LAYER, epsilon=config.number("layer_norm_eps"))
    attention = read.attention(config)
    attention.ClearField("rope")
    mlp = ModelSpec.Mlp(size=config.count("intermediate_size"), activation=_ACTIVATIONS[config.get("hidden_act", str)])
    layer = ModelSpec.Layer(attention=attention, mlp=mlp, post_mixer_norm=norm, post_mlp_norm=norm)
    positions = config.count("max_position_embeddings", least=first_position + 1)
    hidden = config.count("hidden_size")
    scoring = ModelSpec.Pooling(kind=ModelSpec.Pooling.FIRST, dimensions=1, scores=True, sigmoid=True)
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        max_positions=positions - first_position,
        layers=[layer] * read.layer_count(config),
        tied_embedding=True,
        embedding_norm=norm,
        encoder=ModelSpec.Encoder(
            first_position=first_position, positions=positions, token_types=config.count("type_vocab_size")
        ),
        pooling=scoring if _is_cross_encoder(config) else ModelSpec.Pooling(dimensions=hidden),
    )


def unused_tensors(config: Settings) -> str:
    """Matches the pretraining heads and the constant buffers, and the pooler unless a cross-encoder needs it."""
    pooler = "" if _is_cross_encoder(config) else r"|pooler\."
    return r"embeddings\.(position|token_type)_ids|cls\.(predictions|seq_relationship)\.|lm_head\." + pooler


def _from_tensors(stored: Counter[str]) -> dict[str, Any]:
    if not stored["cls.output.weight"]:
        return {}
    return {"architectures": ["BertForSequenceClassification"], "lacks_pooler": not stored["cls.weight"]}


FAMILY = Family(
    "bert",
    "BertModel",
    describe,
    Gguf(
        "bert",
        read_tensors=_from_tensors,
        names=_NAMES_IN_GGUF,
        epsilon_keys=("attention.layer_norm_epsilon", "layer_norm_eps"),
    ),
    DEFAULTS,
    NAMES,
    BIASED,
    unused_tensors=unused_tensors,
    exports=False,
    is_encoder=True,
)
