"""Distances between logits."""

import numpy as np
import torch
from safetensors.torch import load_file

from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.packing import unpack
from tests.support import loading, tiny

# These are options under which only the order of float32 sums separates quantmesh from a float32 reference.
EXACT = {"activations": "float", "kv_cache_dtype": "float32"}
MATCH = 1e-3
# This tolerance is for int8 activations and a 16-bit KV cache. Their rounding is 0.5% per product, and sharp attention
# magnifies it.
MATCH_INT8 = 5e-2


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_model(model, reference, **options):
    """Asserts that a Llama checkpoint has exactly a dense folder's weights, and the logits of that in transformers."""
    with loading.entry(model, **options) as entry:
        matrices = map_shard(entry).matrices
    for name, expected in load_file(reference / "model.safetensors").items():
        if expected.ndim == 2:
            np.testing.assert_array_equal(unpack(matrices[loading.role_of(name)]).dequantize(), expected.float(), name)
    expected = tiny.logits(reference)
    assert relative_error(loading.logits(model, **EXACT, **options), expected) < MATCH
    assert relative_error(loading.logits(model, **options), expected) < MATCH_INT8


def kl(expected, actual):
    """Gives the KL divergence at each token."""

    def divergence(*rows):
        p, q = (torch.tensor(row, dtype=torch.float64).log_softmax(0) for row in rows)
        return float(p.exp() @ (p - q))

    return np.array([divergence(*rows) for rows in zip(expected, actual, strict=True)])
