"""Describes the formats of integer weights that quantization at load can make."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gguf.quants import IQ4_NL

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.panels import PANEL
from quantmesh_loader.checkpoint import group_label
from quantmesh_loader.settings import Settings

# A scale of fewer than 16 bits is a multiple of a float16 that this many columns share.
COARSE_GROUP = 256
# Calibration orders the columns so that groups of these sizes stay together.
SEARCHED_GROUPS = (16, 32, 64, 128)
# The levels of nonuniform codes lie closer together near zero, where most weights are. The tables are not symmetric, so
# both signs of a scale are worth trying.
_TABLES = {3: np.array([-16, -10, -6, -2, 1, 4, 8, 13], np.float32), 4: np.array(IQ4_NL.kvalues, np.float32)}
_SCALE_BITS = (6, 8, 16)


@dataclass(frozen=True)
class Scheme:
    """One format. Its fields are the options of a rule in `quant_kwargs`."""

    num_bits: int
    group_size: int
    symmetric: bool = True
    nonuniform: bool = False
    scale_bits: int = 16

    @classmethod
    def read(cls, settings: Settings, bits: int, columns: int) -> "Scheme":
        scheme = cls(
            bits,
            settings.group_size(columns),
            settings.get("symmetric", bool, True),
            settings.get("nonuniform", bool, False),
            settings.count("scale_bits", 16),
        )
        if scheme.scale_bits not in _SCALE_BITS:
            raise settings.error(f"scale_bits cannot be {scheme.scale_bits}; choose from 6, 8 and 16", "scale_bits")
        if scheme.nonuniform and bits not in _TABLES:
            raise settings.error(f"nonuniform needs num_bits of 3 or 4, not {bits}", "nonuniform")
        if not scheme.is_plain and not scheme.is_searched(columns):
            key = "nonuniform" if scheme.nonuniform else "scale_bits"
            raise settings.error(f"{key} needs symmetric weights, and a group_size of 16, 32, 64 or 128", key)
        return scheme

    @property
    def is_plain(self) -> bool:
        """Tells whether the levels are evenly spaced and the scales are floats, as rounding to nearest needs."""
        return not self.nonuniform and self.scale_bits == 16

    @property
    def table(self) -> Floats | None:
        return _TABLES[self.num_bits] if self.nonuniform else None

    def is_searched(self, columns: int) -> bool:
        """Tells whether error feedback can choose the scales, for which a group's columns must be rounded together."""
        return self.symmetric and (
            self.group_size in SEARCHED_GROUPS or self.group_size == columns < SEARCHED_GROUPS[-1]
        )

    def label(self, columns: int) -> str:
        """Gives the name that users see, such as "nu4 g32 s8"."""
        kind = "nu" if self.nonuniform else "int"
        words = [f"{kind}{self.num_bits}", group_label(self.group_size, columns)]
        if self.scale_bits != 16:
            words.append(f"s{self.scale_bits}")
        if not self.symmetric:
            words.append("asymmetric")
        return " ".join(words)

    def memory_bytes(self, rows: int, columns: int) -> int:
        """Gives the size of a packed matrix, for a scheme that is searched."""
        groups = math.ceil(columns / self.group_size)
        scale_bytes = 2 * groups if self.scale_bits == 16 else groups + 2 * math.ceil(columns / COARSE_GROUP)
        code_bytes = math.ceil(columns / 32) * 4 * self.num_bits
        table_bytes = 4 << self.num_bits if self.nonuniform else 0
        padded_rows = math.ceil(rows / PANEL) * PANEL
        return padded_rows * (code_bytes + scale_bytes) + table_bytes

    def as_rule(self) -> dict[str, Any]:
        """Gives the options that select this scheme, without those that have their default values."""
        return {key: value for key, value in asdict(self).items() if value != getattr(Scheme, key, None)}
