"""Hashes the blocks of a sequence, for the prefix cache.

A worker finds its cached pages by these hashes, and a gateway uses them to route a request to that worker.
"""

import array
import hashlib
from collections import defaultdict
from collections.abc import Sequence

from quantmesh_protos.v1.vision_pb2 import Image


def extend_block_hashes(
    hashes: list[bytes], tokens: Sequence[int], size: int, salt: bytes = b"", images: Sequence[Image] = ()
) -> list[bytes]:
    """Extends `hashes` until it has one for each whole block of `size` tokens, and returns it.

    A hash covers every token up to its block's end, and the `salt`: whatever else the cached values depend on. All
    images have the same tokens, so an image's digest counts from the block in which it begins.
    """
    digests_by_block: dict[int, bytes] = defaultdict(bytes)
    for image in images:
        digests_by_block[image.positions[0] // size] += image.digest
    for start in range(len(hashes) * size, len(tokens) - size + 1, size):
        parent = hashes[-1] if hashes else hashlib.blake2b(salt).digest()
        block = array.array("i", tokens[start : start + size]).tobytes() + digests_by_block.get(len(hashes), b"")
        hashes.append(hashlib.blake2b(block, digest_size=16, key=parent).digest())
    return hashes
