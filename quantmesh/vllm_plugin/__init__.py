"""The `quantmesh` load format and quantization method for vLLM.

vLLM calls `register` in each of its processes. Until a model asks for either name, it imports only parts of vLLM.
"""

import functools
from typing import Any

NAME = "quantmesh"


@functools.cache
def register() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from quantmesh.vllm_plugin.classes import Config, Loader

    register_model_loader(NAME)(Loader)
    register_quantization_config(NAME)(Config)
    create = EngineArgs.create_engine_config

    # vLLM reads a model's config before it asks a load format anything, and a GGUF file has none that it can read.
    @functools.wraps(create)
    def create_from_store(arguments: Any, *more: Any, **named: Any) -> Any:
        if NAME in (arguments.load_format, arguments.quantization):
            from quantmesh.vllm_plugin.arguments import point_at_store

            point_at_store(arguments)
        return create(arguments, *more, **named)

    EngineArgs.create_engine_config = create_from_store
