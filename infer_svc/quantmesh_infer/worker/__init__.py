"""Serves an engine over gRPC, inside a Ray actor."""
