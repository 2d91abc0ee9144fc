"""Phi-3 and Phi-4: Mistral, with fused projections."""

from quantmesh_loader.families import mistral
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_NAMES, under

_FUSED_FIRST = {role: HF_NAMES[role][::-1] for role in ("query", "key", "value", "gate", "up")}

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    mistral.describe,
    Gguf(
        "phi3",
        gguf_keys.sliding_window,
        names=GGUF_NAMES | under(GGUF_LAYER, gate="ffn_gate ffn_up"),
        written_as={"gate": 1},
    ),
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    names=HF_NAMES | _FUSED_FIRST,
    converts_for_vllm=True,
)
