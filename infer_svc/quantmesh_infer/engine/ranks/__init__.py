"""Tensor parallelism: how the ranks of a replica meet, and how a batch reaches them."""
