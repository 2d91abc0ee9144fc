"""The decoder, the encoder and their blocks, over a shard that is mapped from the store.

A model is written once, as a description in the ops of `quantmesh_kernels.ops`. The CPU and GPU back ends record that
description and replay it, and the reference back end runs it eagerly. Nothing here knows a file format or a device.
"""
