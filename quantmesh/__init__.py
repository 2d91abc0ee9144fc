"""quantmesh serves quantized language models. The names in `__all__` are its whole Python interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantmesh.async_client import AsyncClient
    from quantmesh.client import Client
    from quantmesh.inputs import LoRARequest
    from quantmesh.llm import LLM
    from quantmesh.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from quantmesh.tokenizer import load_tokenizer
    from quantmesh_protos.errors import QuantmeshError
    from quantmesh_protos.sampling import SamplingParams

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "QuantmeshError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "load_tokenizer",
]

# Each name is imported on first use, so that the command line and a client do not pay for importing the engine.
_MODULES = {
    "LLM": "quantmesh.llm",
    "AsyncClient": "quantmesh.async_client",
    "Client": "quantmesh.client",
    "CompletionOutput": "quantmesh.outputs",
    "LoRARequest": "quantmesh.inputs",
    "Logprob": "quantmesh.outputs",
    "QuantmeshError": "quantmesh_protos.errors",
    "RequestOutput": "quantmesh.outputs",
    "EmbeddingOutput": "quantmesh.outputs",
    "EmbeddingRequestOutput": "quantmesh.outputs",
    "ScoringOutput": "quantmesh.outputs",
    "ScoringRequestOutput": "quantmesh.outputs",
    "SamplingParams": "quantmesh_protos.sampling",
    "load_tokenizer": "quantmesh.tokenizer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'quantmesh' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
