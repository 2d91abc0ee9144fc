"""Digests all that shapes a model's keys, values and states, so that only the same computation ever finds them.

The rest of a block's key is in its hash: the tokens so far, the adapter, the RoPE variant, the API key and the salt.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import xxhash

import quantmesh_infer
import quantmesh_kernels
from quantmesh_infer.engine.cache.planning import CachePlan
from quantmesh_kernels import _native
from quantmesh_protos.options import ModelOptions, WeightOptions
from quantmesh_protos.v1.model_pb2 import Manifest

# Of a manifest, these only speak to people. Its `version` and checksums stand for the checkpoint's content.
_IRRELEVANT_FIELDS = ("source", "text", "notices")


def computation_digest(
    manifest: Manifest, options: ModelOptions, plan: CachePlan, arithmetic: Sequence[str], is_draft: bool
) -> bytes:
    """Gives one rank's digest. A draft model's is apart, since it takes its block hashes from another model."""
    weights = Manifest(
        **{field.name: value for field, value in manifest.ListFields() if field.name not in _IRRELEVANT_FIELDS}
    )
    config = plan.step_config
    parts = [
        _source_digest(),
        list(arithmetic),
        options.only(WeightOptions).model_dump(),
        options.activations,
        config.kv_dtype,
        sorted(config.placements.items(), key=str),
        list(plan.windows),
        is_draft,
    ]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
    digest.update(weights.SerializeToString(deterministic=True))
    return digest.digest()


@functools.cache
def _source_digest() -> str:
    """Covers the code that computes and lays out the cache, so that no release reads another's blocks."""
    digest = xxhash.xxh3_128(Path(_native.__file__).read_bytes())
    for package in (quantmesh_kernels, quantmesh_infer):
        for source in sorted(Path(str(package.__file__)).parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
