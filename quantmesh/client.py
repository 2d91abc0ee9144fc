"""A running mesh, over gRPC."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import grpc

from quantmesh import inputs
from quantmesh.outputs import RequestOutput, collect
from quantmesh_gateway.text.conversation import SWITCHES, Conversation, plain_messages, plain_tools, tool_use
from quantmesh_protos import channels, errors, keys
from quantmesh_protos.options import DEFAULT_ADDRESS
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub

_NO_LIMIT = 2**31 - 1
_WINDOW = 256  # outputs that are asked for at once: enough to fill the workers, and not the gateway's queue


class Client:
    """`generate` and `chat` are those of `LLM`. `model` may be left out when the mesh serves one.

    It uses TLS if the address begins with https://, or if `ssl_ca_certs` names a file of certificates to trust.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
    ) -> None:
        self._address = address
        self._metadata = keys.bearing(api_key or os.environ.get("QUANTMESH_API_KEY"))
        self._channel = channels.open_channel(address, os.fspath(ssl_ca_certs) if ssl_ca_certs else None)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompts: inputs.Prompts, sampling_params: inputs.Params = None, *, model: str | None = None
    ) -> list[RequestOutput]:
        def request(prompt: str | list[int]) -> pb.GenerateRequest:
            if isinstance(prompt, str):
                return pb.GenerateRequest(text=prompt)
            return pb.GenerateRequest(tokens=pb.TokenIds(ids=prompt))

        return self._call(self._stub.Generate, request, inputs.list_prompts(prompts), sampling_params, model)

    def chat(
        self,
        messages: inputs.Conversations,
        sampling_params: inputs.Params = None,
        *,
        model: str | None = None,
        **options: Unpack[inputs.ChatOptions],
    ) -> list[RequestOutput]:
        return self._call(
            self._stub.Chat, _chat_request, inputs.list_conversations(messages, options), sampling_params, model
        )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, method: Any, make: Callable[[Any], Any], given: Sequence[Any], params: inputs.Params, model: str | None
    ) -> list[RequestOutput]:
        calls: list[tuple[Any, bool]] = []
        results = []
        try:
            for one, fields in inputs.with_params(given, params):  # many at once, so that the mesh batches them
                request = make(one)
                request.model = model or ""
                request.sampling.CopyFrom(pb.SamplingParams(**fields))
                request.sampling.max_tokens = fields["max_tokens"] or _NO_LIMIT
                while len(calls) * max(1, request.sampling.n) >= _WINDOW:
                    results.append(collect(*calls[0]))
                    del calls[0]
                calls.append((method(request, metadata=self._metadata), request.sampling.HasField("prompt_logprobs")))
            return results + [collect(*call) for call in calls]
        except (ValueError, TypeError) as error:  # an id beyond 32 bits, text that is not Unicode, a closed channel
            raise errors.InvalidArgumentError(f"the request cannot be sent: {error}") from None
        except grpc.RpcError as error:
            raise explain(self._address, error) from None
        finally:
            for call, _ in calls:
                call.cancel()


def explain(address: str, error: grpc.RpcError) -> errors.QuantmeshError:
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return errors.UnavailableError(f"quantmesh at {address} is unavailable: {error.details()}")
    return errors.from_rpc(error)


def _chat_request(chat: Conversation) -> pb.ChatRequest:
    functions, choice = plain_tools(chat.tools), chat.tool_choice
    use = tool_use(chat, functions)
    request = pb.ChatRequest(
        chat_template_kwargs=_dump(chat.chat_template_kwargs),
        **{name: getattr(chat, name) for name in SWITCHES},
    )
    if isinstance(choice, str):
        request.tool_choice = choice
    elif choice and choice.get("type") == "allowed_tools":
        request.tool_choice = choice["allowed_tools"]["mode"] if use.functions else "none"
        request.allowed_tools.extend(use.functions)
    elif choice:
        request.tool_name = choice["function"]["name"]
    for message in plain_messages(chat.messages):
        added = request.messages.add(**{key: message.get(key) for key in ("role", "content", "name", "tool_call_id")})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            added.tool_calls.add(id=call.get("id"), name=name, arguments=text)
    for function in functions.values():
        plain = {key: function.get(key) for key in ("name", "description", "strict")}
        request.tools.add(parameters=_dump(function.get("parameters")), **plain)
    return request


def _dump(value: Any) -> str | None:
    return None if value is None else json.dumps(value)
