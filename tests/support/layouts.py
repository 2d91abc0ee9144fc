"""A weight of every layout that a reader can make."""

import ml_dtypes
import numpy as np

from quantmesh_kernels.weight import BFLOAT16, DENSE_TYPES, E4M3, E8M0, QuantWeight, minifloat_table
from tests.support.weights import random_level, random_weight

SHAPE = (70, 304)  # It ends inside a panel, a tile, a chunk and a block.
MINIFLOATS = {(4, 3): E4M3, (3, 2): ml_dtypes.float6_e3m2fn, (2, 3): ml_dtypes.float6_e2m3fn}

# For each width, this is the number of columns that share a fine scale.
K_QUANTS = {2: 16, 3: 16, 4: 32, 5: 32, 6: 16}


def layouts():
    rng = np.random.default_rng(1)

    def level(size, dtype, *bounds):
        return random_level(rng, SHAPE, size, dtype, *bounds)

    def k_quant_of(bits, span):
        # The kernel for one token needs whole blocks.
        shape = (70, 288)
        signed = bits in (3, 6)

        def pair():
            fine = (np.int8, -32, 32) if signed else (np.uint8, 0, 64)
            return random_level(rng, shape, span, *fine), random_level(rng, shape, 256, np.float16)

        return random_weight(bits, shape, scale=pair(), **{} if signed else {"zero": 0, "minimum": pair()})

    two_levels = (level(32, np.uint8, 0, 64), level(256, np.float16))
    k_quant = random_weight(4, scale=two_levels, zero=0, minimum=(level(32, np.uint8, 0, 64), level(256, np.float16)))
    return {
        **{f"{bits} bits in groups of {g}": random_weight(bits, group=g) for bits in range(1, 9) for g in (16, 32)},
        **{f"dense {dtype}": QuantWeight(rng.normal(size=SHAPE).astype(dtype)) for dtype in DENSE_TYPES},
        "two levels with a minimum": k_quant,
        **{f"a K-quant of {bits} bits": k_quant_of(bits, span) for bits, span in K_QUANTS.items()},
        "a slice that cuts groups": k_quant.slice_columns(80, 290),
        "signed fine scales": random_weight(6, scale=(level(16, np.int8, -128, 128), level(256, np.float16))),
        "a zero for each group": random_weight(4, group=128, scale_type=BFLOAT16, zero=level(128, np.uint8, 0, 16)),
        "a zero and a minimum": random_weight(8, zero=level(64, np.uint8, 0, 256), minimum=(level(32, np.float16),)),
        "a scale for each row": random_weight(8, group=304, scale_type=np.float32),
        "a table of bytes": random_weight(4, zero=0, table=np.linspace(-128, 127, 16).round().astype(np.float32)),
        "a table of floats": random_weight(4, zero=0, table=np.tanh(np.linspace(-1, 2, 16, dtype=np.float32))),
        "a table of small integers": random_weight(3, zero=0, table=np.float32([-16, 15, 0, 3, -3, 7, 1, -9])),
        **{f"E{e}M{m}": random_weight(1 + e + m, zero=0, table=minifloat_table(e, m)) for e, m in MINIFLOATS},
        **{
            f"E{e}M{m} in whole blocks": random_weight(1 + e + m, (70, 288), zero=0, table=minifloat_table(e, m))
            for e, m in MINIFLOATS
        },
        "E4M3 scales": random_weight(4, scale=(level(16, E4M3, 0, 0.1),)),
        "E8M0 scales": random_weight(4, scale=(level(32, E8M0, 0.01, 100),)),
        "permuted inputs": random_weight(4, permutation=rng.permutation(304).astype(np.int32)),
    }


LAYOUTS = layouts()
