"""The classes that are registered with vLLM. Their work is in modules that are imported once a model needs them."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import BaseModelLoader

from quantmesh.vllm_plugin import NAME


class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """Does nothing, since the entry was made with the engine's config."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        from quantmesh.vllm_plugin.weights import load_weights

        load_weights(model, model_config.model, model_config.dtype)


class Config(QuantizationConfig):
    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return None
        from quantmesh.vllm_plugin.linear import Method

        # The router of a mixture of experts is stored dense.
        return UnquantizedLinearMethod() if prefix.endswith(".gate") else Method()
