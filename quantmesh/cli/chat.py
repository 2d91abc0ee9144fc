"""`quantmesh chat`: a conversation with a running mesh."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantmesh.cli import terminal
from quantmesh.rpc_requests import chat_messages, explaining, has_tokens
from quantmesh_protos.errors import NotFoundError
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub


def chat(
    address: str,
    ca_file: str | None,
    key: str | None,
    model: str,
    sampling: pb.SamplingParams,
    system_prompt: str | None,
    image_files: Sequence[Path] = (),
) -> None:
    images = [terminal.read_image(file) for file in image_files]
    with channels.open_channel(address, ca_file) as channel:
        stub = InferenceStub(channel)
        metadata = keys.bearing(key)
        with explaining(address):
            served = stub.ListModels(pb.ListModelsRequest(), metadata=metadata)
        model = _choose_model(model, served)

        def reply_to(messages: Sequence[dict[str, Any]]) -> terminal.Reply:
            with explaining(address):
                request = pb.ChatRequest(model=model, sampling=sampling, messages=chat_messages(messages))
                call = stub.Chat(request, metadata=metadata)
                try:
                    yield from filter(has_tokens, call)
                finally:
                    call.cancel()

        terminal.converse(model, reply_to, system_prompt, images)


def _choose_model(wanted: str, served: pb.ListModelsResponse) -> str:
    """Checks the model that the user named, or picks the first that can chat."""
    names = [model.name for model in served.models]
    can_chat = [model.name for model in served.models if "chat" in model.capabilities]
    chosen = wanted or next(iter(can_chat or names), "")
    if chosen not in names:
        raise NotFoundError(f"the model {chosen!r} is not served; these are: {', '.join(names) or 'none'}")
    return chosen
