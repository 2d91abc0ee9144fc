"""Serves an engine over gRPC, inside a Ray actor.

`actor.py` is what the controller calls, and `service.py` is what the gateways call. No token passes through Ray.
"""
