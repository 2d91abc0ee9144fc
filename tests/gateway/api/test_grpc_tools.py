"""A chat's tools reach the template through gRPC as they do through REST."""

from quantmesh.rpc_requests import _chat_request
from quantmesh_gateway.api.grpc_requests import read_conversation
from quantmesh_gateway.text.conversation import Conversation, plain_tools


def test_a_deferred_tool_stays_deferred():
    tools = [
        {"type": "function", "function": {"name": "now"}},
        {"type": "function", "function": {"name": "later"}, "defer_loading": True},
    ]
    sent = _chat_request(Conversation([{"role": "user", "content": "Hello"}], tools=tools))
    received = plain_tools(read_conversation(sent).tools)
    assert [function.get("defer_loading") for function in received.values()] == [None, True]
