"""Names for the prefixes of a sequence, by which a worker finds cached pages and a gateway finds that worker."""

import array
import hashlib
from collections.abc import Sequence


def name_prefixes(tokens: Sequence[int], size: int, names: list[bytes]) -> list[bytes]:
    """Extends `names` until it has one for each whole run of `size` tokens. A name covers all the tokens up to it."""
    for start in range(len(names) * size, len(tokens) - size + 1, size):
        run = array.array("i", tokens[start : start + size]).tobytes()
        names.append(hashlib.blake2b(run, digest_size=16, key=names[-1] if names else b"").digest())
    return names
