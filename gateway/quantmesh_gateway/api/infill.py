"""The body and the reply of /infill, which are llama-server's."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from quantmesh_gateway.api.generation_response import server_sent_event
from quantmesh_gateway.api.openai.bodies import SingleOutputBody
from quantmesh_gateway.api.openai.field_types import FAIL_FAST
from quantmesh_gateway.api.openai.replies import error_body
from quantmesh_gateway.api.openai.request_fields import Refusal
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.prompts.infill import Infill
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion


class ExtraFile(BaseModel):
    filename: str = "tmp"
    text: str


class InfillRequest(SingleOutputBody):
    refused = SingleOutputBody.refused | {"add_special_tokens": Refusal("it belongs to /v1/completions", (True,))}

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], FAIL_FAST] | None = None
    prompt: str | None = Field(default=None, description="Follows the prefix.")
    n_predict: int | None = Field(
        default=None, ge=-1, description="As max_tokens; -1 is no limit, and 0 only fills the cache."
    )

    def generation_request(self) -> GenerationRequest:
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        gap = Infill(self.input_prefix + (self.prompt or ""), self.input_suffix, files, "input_suffix")
        # A worker generates at least one token. The reply leaves it out if the request only fills the cache.
        return self._single_request(gap, max_tokens=1 if self.max_tokens == 0 else self.max_tokens)


class InfillReply:
    streamed_refusals: tuple[type[QuantmeshError], ...] = ()

    def __init__(self, request: InfillRequest, _: str, model: Model) -> None:
        self._model_name = model.name
        self._only_fills_cache = request.max_tokens == 0

    def whole(self, results: Sequence[Completion]) -> Json:
        [piece] = results
        body = {"index": 0, "content": "" if self._only_fills_cache else piece.text, "stop": bool(piece.finish_reason)}
        if not piece.finish_reason:
            return body
        return body | {
            "model": self._model_name,
            "stop_type": _stop_type(piece),
            "stopping_word": piece.stop_string,
            "tokens_predicted": 0 if self._only_fills_cache else piece.usage.completion_tokens,
            "tokens_evaluated": piece.usage.prompt_tokens,
            "tokens_cached": piece.usage.cached_tokens,
            "truncated": False,
        }

    def first_events(self, prompt_tokens: int) -> str:
        return self.keep_alive_event(0)

    def keep_alive_event(self, index: int) -> str:
        return server_sent_event(self.whole([Completion()]))

    def events(self, piece: Completion) -> str:
        return server_sent_event(self.whole([piece])) if piece.text or piece.finish_reason else ""

    def last_events(self, error: QuantmeshError | None) -> str:
        return server_sent_event(error_body(error)) if error else ""


def _stop_type(last_piece: Completion) -> str:
    if last_piece.stop_string:
        return "word"
    return "limit" if last_piece.finish_reason == "length" else "eos"
