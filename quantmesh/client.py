"""A running mesh, over gRPC."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc

from quantmesh import inputs
from quantmesh.outputs import RequestOutput, collect
from quantmesh_gateway.codec import plain_messages
from quantmesh_protos import channels, errors, sampling
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub


class Client:
    """`generate` and `chat` are those of `LLM`. `model` may be left out when the mesh serves one."""

    def __init__(self, address: str = "127.0.0.1:50051") -> None:
        self._address = address
        self._channel = channels.open_channel(address)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompts: inputs.Prompts, sampling_params: inputs.Params = None, *, model: str | None = None
    ) -> list[RequestOutput]:
        fields = [{"text": p} if isinstance(p, str) else {"tokens": {"ids": p}} for p in inputs.list_prompts(prompts)]
        return self._call(self._stub.Generate, pb.GenerateRequest, fields, sampling_params, model)

    def chat(
        self, messages: inputs.Conversations, sampling_params: inputs.Params = None, *, model: str | None = None
    ) -> list[RequestOutput]:
        fields = [
            {"messages": [{"role": m["role"], "content": m["content"]} for m in plain_messages(conversation)]}
            for conversation in inputs.list_conversations(messages)
        ]
        return self._call(self._stub.Chat, pb.ChatRequest, fields, sampling_params, model)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self,
        method: Callable[[Any], Any],
        request_type: Callable[..., Any],
        fields: Sequence[dict[str, Any]],
        params: inputs.Params,
        model: str | None,
    ) -> list[RequestOutput]:
        calls = []
        try:
            for own, one in inputs.with_params(fields, params):  # all at once, so that the mesh batches them
                calls.append(method(request_type(model=model, sampling=sampling.to_message(one), **own)))
            return [collect(call) for call in calls]
        except ValueError as error:  # an id beyond 32 bits, text that is not Unicode, a closed channel
            raise errors.InvalidArgumentError(f"the request cannot be sent: {error}") from None
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise errors.UnavailableError(
                    f"quantmesh at {self._address} is unavailable: {error.details()}"
                ) from None
            raise errors.from_rpc(error) from None
        finally:
            for call in calls:
                call.cancel()
