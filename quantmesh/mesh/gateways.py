"""Opens a gateway in this process, and tells the user how to reach one."""

import contextlib
import json
import logging
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime.local_users import is_loopback

# The gateway takes a second to import. `serve` does that while Ray starts, and the other actors never do.
if TYPE_CHECKING:
    from quantmesh_gateway.api.server import Gateway
    from quantmesh_gateway.text.model_text import Task

# This is the route and the body of an example request, for each kind of model.
_EXAMPLES: dict["Task", tuple[str, dict[str, object]]] = {
    # At the default temperature, a small model's first reply may be nonsense.
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64, "temperature": 0},
    ),
    "embed": ("embeddings", {"input": "Hello!"}),
    "score": ("rerank", {"query": "What is a llama?", "documents": ["Paris is in France.", "Llamas are camelids."]}),
}


@dataclass(frozen=True)
class GatewayAddresses:
    url: str
    grpc_address: str

    @classmethod
    def of(cls, gateway: "Gateway") -> Self:
        return cls(gateway.url, gateway.grpc_address)


async def open_gateway(stack: contextlib.AsyncExitStack, mesh: MeshOptions) -> "Gateway":
    """Opens both public ports until `stack` closes. The gateway has no routes until it follows a controller."""
    from quantmesh_gateway.api.server import serve_gateway
    from quantmesh_gateway.routing import access_log

    access_log.logger.setLevel(logging.INFO)
    return await stack.enter_async_context(serve_gateway(mesh))


def print_addresses(
    addresses: GatewayAddresses, mesh: MeshOptions, model: str | None = None, task: "Task" = "generate"
) -> None:
    """Prints the addresses, and a request to try. Without a model, that request lists the models."""
    if not mesh.api_key and not is_loopback(mesh.host):
        print(f"Warning: whoever reaches {mesh.host} can use the API; guard it with --api-key", file=sys.stderr)
    url = addresses.url
    print(f"  Chat page:   {url}/\n  OpenAI API:  {url}/v1\n  gRPC:        {addresses.grpc_address}")
    arguments = [f"{url}/v1/models"]
    if model:
        route, fields = _EXAMPLES[task]
        body = json.dumps({"model": model, **fields})
        arguments = [f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", body]
    key_header = ' -H "Authorization: Bearer $QUANTMESH_API_KEY"' if mesh.api_key else ""
    print(f"Try it:\n  curl {shlex.join(arguments)}{key_header}", flush=True)
