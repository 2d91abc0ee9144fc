"""Distances between logits."""

import numpy as np
import torch

# Options under which only the order of float32 sums separates quantmesh from a float32 reference.
EXACT = {"activations": "float", "kv_cache_dtype": "float32"}
MATCH = 1e-3
# With int8 activations and a 16-bit KV cache. Sharp attention magnifies their rounding, which is 0.5% per product.
MATCH_INT8 = 5e-2


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kl(expected, actual):
    """For each token."""
    p, q = (torch.tensor(logits, dtype=torch.float64).log_softmax(1) for logits in (expected, actual))
    return (p.exp() * (p - q)).sum(1).numpy()
