"""Describes a model in the words of /api/tags, /api/ps and /api/show."""

import hashlib
import json
from collections import Counter

from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.v1.model_pb2 import WeightSummary

# Ollama has these names for fields of `SamplingParams`, and the same ones for the others.
_PARAMETER_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
# A model stays until it has been idle, so no time can be named for that.
_NEVER = "9999-01-01T00:00:00Z"


def describe_listed(model: Model, name: str, weights: WeightSummary, modified_at: str) -> Json:
    return _summary(model, name, weights) | {"modified_at": modified_at}


def describe_running(model: Model, weights: WeightSummary) -> Json:
    return _summary(model, model.name, weights) | {
        "expires_at": _NEVER,
        "size_vram": weights.bytes if model.route.uses_gpu else 0,
        "context_length": model.route.max_model_len,
    }


def describe_fully(model: Model, weights: WeightSummary, modified_at: str) -> Json:
    """Describes a model that has its encoder."""
    encoder = model.text.encoder
    parameters = [
        f"{_PARAMETER_NAMES.get(name, name)} {json.dumps(item)}"
        for name, value in encoder.defaults.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    return {
        "modified_at": modified_at,
        "details": _details(weights),
        "capabilities": _capabilities(model),
        "model_info": {
            "general.architecture": weights.architecture,
            "general.basename": model.name,
            "general.parameter_count": weights.parameters,
            f"{weights.architecture}.context_length": model.route.max_model_len,
            f"{weights.architecture}.vocab_size": model.route.vocab_size,
        },
        "template": encoder.spec.chat_template,
        "system": encoder.spec.default_system_prompt,
        "parameters": "\n".join(parameters),
    }


def _summary(model: Model, name: str, weights: WeightSummary) -> Json:
    digest = hashlib.sha256(f"{model.route.version} {model.text_id} {model.adapter}".encode()).hexdigest()
    return {"name": name, "model": name, "size": weights.bytes, "digest": digest, "details": _details(weights)}


def _details(weights: WeightSummary) -> Json:
    formats = Counter(name for layer in weights.layers for name in layer.formats.values())
    count = weights.parameters
    return {
        "parent_model": "",
        "format": "gguf" if weights.is_from_gguf else "safetensors",
        "family": weights.architecture,
        "families": [weights.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": max(sorted(formats), key=formats.__getitem__, default="unknown"),
    }


def _capabilities(model: Model) -> list[str]:
    encoder = model.text.encoder
    offered = model.capabilities
    traits = encoder.chat_template.traits if "chat" in offered else None
    has_capability = {
        "completion": "completion" in offered,
        "tools": traits and traits.call_format,
        "insert": "completion" in offered and encoder.can_infill,
        "vision": "vision" in offered,
        "embedding": "embedding" in offered,
        "thinking": traits and traits.reasoning_format,
    }
    return [name for name, has_it in has_capability.items() if has_it]
