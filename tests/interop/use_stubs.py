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
    [model] = admin_pb2_grpc.AdminStub(channel).Status(admin_pb2.StatusRequest()).models
    print(json.dumps(["".join(piece.text for piece in pieces), model.name]))
