"""Prints, as JSON, what stubs that protoc wrote get from the address in its argument."""

import json
import sys

import admin_pb2
import admin_pb2_grpc
import grpc
import inference_pb2
import inference_pb2_grpc

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    request = inference_pb2.ChatRequest(
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        sampling={"temperature": 0, "max_tokens": 40, "structured_outputs": {"regex": "The capital of France is \\w+"}},
    )
    pieces = inference_pb2_grpc.InferenceStub(channel).Chat(request, metadata=[("authorization", "Bearer key")])
    admin = admin_pb2_grpc.AdminStub(channel)
    [model] = admin.Status(admin_pb2.StatusRequest(), metadata=[("authorization", "Bearer admin")]).models
    print(json.dumps(["".join(piece.text for piece in pieces), model.name]))
