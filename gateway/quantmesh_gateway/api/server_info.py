"""The routes by which clients of vLLM and llama-server ask what a server is. Each has that server's fields."""

from importlib import metadata

from fastapi import FastAPI, Request, Response

from quantmesh_gateway.api.http_middleware import json_response
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos import sampling

# llama-server's /props has these fields of `SamplingParams` under the same names.
_SAME_PARAMS = {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop"}


def add_info_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": metadata.version("quantmesh")})

    @app.get("/props")
    async def props(request: Request) -> Response:
        """A model's context, template and defaults, as llama-server gives them. With several, add ?model=NAME."""
        return json_response(_props(await dispatcher.router.open(request.query_params.get("model"))))

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        """A model's template and special tokens, as vLLM gives them. With several, add ?model=NAME."""
        model = await dispatcher.router.open(request.query_params.get("model"))
        spec = model.text.encoder.spec
        return json_response(
            {
                **spec.special_tokens,
                "tokenizer_class": "PreTrainedTokenizerFast",
                "model_max_length": model.route.max_model_len,
                "chat_template": spec.chat_template or None,
            }
        )


def _props(model: Model) -> Json:
    encoder = model.text.encoder
    defaults = sampling.from_fields(encoder.defaults)
    params = defaults.model_dump(include=_SAME_PARAMS) | {
        "repeat_penalty": defaults.repetition_penalty,
        "n_predict": defaults.max_tokens or -1,
        "max_tokens": defaults.max_tokens or -1,
        "seed": -1 if defaults.seed is None else defaults.seed,
    }
    return {
        "default_generation_settings": {"params": params, "n_ctx": model.route.max_model_len},
        "total_slots": model.route.max_num_seqs * max(1, model.route.wanted),
        "model_alias": model.name,
        # The real path is for those who have the admin key.
        "model_path": model.name,
        "modalities": {"vision": "vision" in model.capabilities, "audio": False},
        "chat_template": encoder.spec.chat_template,
        "bos_token": encoder.spec.special_tokens.get("bos_token", ""),
        "eos_token": encoder.spec.special_tokens.get("eos_token", ""),
        "build_info": f"quantmesh {metadata.version('quantmesh')}",
        "is_sleeping": model.is_asleep,
    }
