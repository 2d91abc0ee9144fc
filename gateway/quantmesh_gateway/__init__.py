"""Text in and out, routing, and the public REST and gRPC interfaces."""
