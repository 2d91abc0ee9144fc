"""Hashes the blocks of a sequence, for the prefix cache.

A worker finds its cached pages by these hashes, and a gateway uses them to route a request to that worker.
"""

import array
import hashlib
from collections.abc import Sequence


def extend_block_hashes(hashes: list[bytes], tokens: Sequence[int], size: int, salt: bytes = b"") -> list[bytes]:
    """Extends `hashes` until it has one for each whole block of `size` tokens, and returns it.

    A hash covers every token up to its block's end, and the `salt`: whatever else the cached values depend on.
    """
    for start in range(len(hashes) * size, len(tokens) - size + 1, size):
        parent = hashes[-1] if hashes else hashlib.blake2b(salt).digest()
        block = array.array("i", tokens[start : start + size]).tobytes()
        hashes.append(hashlib.blake2b(block, digest_size=16, key=parent).digest())
    return hashes
