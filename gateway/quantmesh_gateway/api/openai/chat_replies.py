"""The replies of /v1/chat/completions, whole and as the chunks of a stream."""

from collections.abc import Sequence

from quantmesh_gateway.api.openai.custom_tools import InputReader
from quantmesh_gateway.api.openai.replies import ChoicesReply, prompt_logprobs, token_text
from quantmesh_gateway.api.openai.requests import ChatRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos import limits
from quantmesh_protos.v1.inference_pb2 import Completion, Logprob, TokenLogprobs, ToolCall


class ChatReply(ChoicesReply):
    _ID_PREFIX = "chatcmpl"
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, request_id: str, model: Model) -> None:
        super().__init__(request, request_id, model)
        self._request = request
        self._shows_reasoning = request.include_reasoning is not False
        self._custom_tools = request.custom_tool_names()
        # Each call of a custom tool has a reader, under the indices of its output and of the call.
        self._input_readers: dict[tuple[int, int], InputReader] = {}

    def whole(self, results: Sequence[Completion]) -> Json:
        body = super().whole(results)
        # A chat has one prompt, so vLLM puts these beside the choices.
        if self._request.prompt_logprobs is not None:
            body["prompt_logprobs"] = prompt_logprobs(results[0])
        return body

    def first_events(self, prompt_tokens: int) -> str:
        # If checking a request is slow, its stream opens before `n` has been checked.
        outputs = min(max(self._outputs_per_prompt, 1), limits.N)
        opening = self._empty_content() | {"delta": {"role": "assistant", "content": ""}}
        return "".join(self._unfinished_event(index, opening) for index in range(outputs))

    def _has_content(self, piece: Completion) -> bool:
        return bool(piece.text or piece.tool_calls or (piece.reasoning_content and self._shows_reasoning))

    def _empty_content(self) -> Json:
        return {"delta": {"content": ""}, "logprobs": {"content": []} if self._request.logprobs else None}

    def _content(self, piece: Completion) -> Json:
        is_stream = self._request.stream
        message: Json = {} if is_stream else {"role": "assistant"}
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning_content and self._shows_reasoning:
            # Clients are divided over the name of this field.
            message["reasoning_content"] = piece.reasoning_content
            message["reasoning"] = piece.reasoning_content
        if piece.tool_calls:
            message["tool_calls"] = [self._tool_call(piece.index, call) for call in piece.tool_calls]
        logprobs = [_position_logprobs(position) for position in piece.logprobs]
        return {"delta" if is_stream else "message": message, "logprobs": {"content": logprobs} if logprobs else None}

    def _tool_call(self, output_index: int, call: ToolCall) -> Json:
        """Writes a call, or a part of one. Only the first part has the id and the name."""
        if call.name in self._custom_tools:
            self._input_readers[output_index, call.index] = InputReader()
        if reader := self._input_readers.get((output_index, call.index)):
            call_type = "custom"
            payload = {"input": reader.read(call.arguments)}
        else:
            call_type = "function"
            payload = {"arguments": call.arguments}
        position = {"index": call.index} if self._request.stream else {}
        if not call.id:
            return {**position, call_type: payload}
        return {**position, "id": call.id, "type": call_type, call_type: {"name": call.name, **payload}}

    def _completion_details(self) -> Json:
        return {"completion_tokens_details": {"reasoning_tokens": self._usage.reasoning_tokens}}


def _position_logprobs(position: TokenLogprobs) -> Json:
    return {**_token_logprob(position.chosen), "top_logprobs": [_token_logprob(token) for token in position.top]}


def _token_logprob(token: Logprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.token)}
