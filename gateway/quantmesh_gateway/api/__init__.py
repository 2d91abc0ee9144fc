"""The public ports: their server, their guards, gRPC and REST."""
