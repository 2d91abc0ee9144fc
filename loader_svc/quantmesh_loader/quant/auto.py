"""`--quantization auto`: measures what each scheme would cost each matrix, and writes the plan as ordinary rules."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmesh_kernels.panels import PANEL
from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.progress import Report
from quantmesh_loader.quant import budget, planner
from quantmesh_loader.quant.calibration import SELF, Calibrator
from quantmesh_loader.quant.feedback import round_matrix
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.quant.scheme import COARSE_GROUP, Scheme
from quantmesh_loader.quant.statistics import MatrixStatistics, Statistics
from quantmesh_loader.quant.statistics_cache import explained_writes
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import TensorSpec

_WIDEST = Scheme(8, 32)
# All of these have integer kernels that keep up with memory.
_SCHEMES = (
    *(Scheme(2, size, scale_bits=8) for size in (32, 16)),
    *(Scheme(3, size, nonuniform=True, scale_bits=8) for size in (64, 32, 16)),
    *(Scheme(4, size, nonuniform=True, scale_bits=8) for size in (64, 32, 16)),
    *(Scheme(bits, size, scale_bits=8) for bits in (5, 6) for size in (64, 32, 16)),
    Scheme(7, 32, scale_bits=8),
    _WIDEST,
)
# Q3_K, IQ4_XS, Q6_K, IQ4_NL, Q5_0 and Q8_0.
_GGUF_SCHEMES = (
    Scheme(3, 16, scale_bits=6),
    Scheme(4, 32, nonuniform=True, scale_bits=6),
    Scheme(6, 16, scale_bits=8),
    Scheme(4, 32, nonuniform=True),
    Scheme(5, 32),
    _WIDEST,
)
_SAMPLED_EXPERTS = 4

Losses = dict[str, dict[str, float]]  # by a unit's pattern, then by a scheme's label


@dataclass(frozen=True)
class Unit:
    """The matrices that one rule names: those of one module, or one part of all of a layer's experts."""

    pattern: str
    specs: Sequence[TensorSpec]
    schemes: Sequence[Scheme]

    @property
    def columns(self) -> int:
        return self.specs[0].shape[1]

    def size(self, scheme: Scheme) -> int:
        return sum(scheme.memory_bytes(*spec.shape) for spec in self.specs)


@dataclass(frozen=True)
class Plan:
    schemes: Mapping[str, Scheme]  # by the matrices' names
    settings: Settings  # whose rules give the same model again
    notice: str


def make_plan(
    checkpoint: Checkpoint,
    specs: Sequence[TensorSpec],
    ruled: Mapping[str, Tensor],
    recipe: Recipe,
    calibrator: Calibrator,
) -> Plan:
    """Chooses for `specs`. `ruled` are the tensors that the user's own rules have rounded, and all others stay."""
    settings, weights = recipe.settings, budget.count_weights(checkpoint)
    for key in ("num_bits", "group_size", "symmetric", "nonuniform", "scale_bits"):
        if recipe.is_overridden(settings, key):
            raise settings.error(f"auto chooses {key} for each layer; give it in a rule, or use rtn", key)
    units = _find_units(checkpoint, specs, settings.get("gguf_types", bool, False))
    planned = {each.name for each in specs}
    others = {name: tensor for name, tensor in {**checkpoint.tensors, **ruled}.items() if name not in planned}
    fixed = sum(budget.memory_bytes(tensor, name in checkpoint.matrices) for name, tensor in others.items())
    allowed, given = budget.read_budget(settings, weights), settings.values.get("calibration")
    budget.check_budget(allowed, fixed + sum(min(map(unit.size, unit.schemes)) for unit in units), weights)

    if units and fixed + sum(unit.size(_WIDEST) for unit in units) <= allowed:
        picked = [_WIDEST] * len(units)  # at which calibration gains too little to be the default
    else:
        given, losses = given or SELF, {}
        if units:
            statistics, folder = calibrator.sensitivity(checkpoint, given)
            losses = _measure_losses(checkpoint, units, statistics, folder / "losses.json", calibrator.report)
        picked = _pick(units, losses, allowed - fixed)

    pairs = list(zip(units, picked, strict=True))
    rules = {**settings.get("rules", dict, {}), **{unit.pattern: scheme.as_rule() for unit, scheme in pairs}}
    size = fixed + sum(unit.size(scheme) for unit, scheme in pairs)
    notice = (
        f"auto chose {8 * size / weights:.2f} bits per weight: {size / 1e6:,.1f} MB, "
        f"of a budget of {allowed / 1e6:,.1f} MB. `quantmesh inspect` shows the plan"
    )
    own = Settings("auto", {"rules": rules} | ({} if "calibration" in settings else {"calibration": given}))
    return Plan({spec.name: scheme for unit, scheme in pairs for spec in unit.specs}, own.over(settings), notice)


def _find_units(checkpoint: Checkpoint, specs: Sequence[TensorSpec], gguf_types: bool) -> list[Unit]:
    by_pattern = defaultdict(list)
    for spec in specs:
        name = checkpoint.family.names[spec.role][0]
        if "{expert}" in name:
            pattern = "re:" + re.escape(spec.modules(checkpoint.family.names)[0]) + "$"
            pattern = pattern.replace(rf"experts\.{spec.expert}\.", r"experts\.\d+\.")
        else:
            pattern = spec.modules(checkpoint.family.names)[0]
        by_pattern[pattern].append(spec)

    def schemes(columns: int) -> list[Scheme]:
        if gguf_types:
            return [each for each in _GGUF_SCHEMES if each.scale_bits == 16 or columns % COARSE_GROUP == 0]
        return list(_SCHEMES)

    return [Unit(pattern, own, schemes(own[0].shape[1])) for pattern, own in by_pattern.items()]


def _measure_losses(
    checkpoint: Checkpoint, units: Sequence[Unit], statistics: Statistics, cache: Path, report: Report
) -> Losses:
    """Estimates the KL divergence that each scheme would add, by rounding a sample of rows. `cache` keeps them."""
    losses: Losses = json.loads(cache.read_text()) if cache.exists() else {}

    def measure(unit: Unit) -> dict[str, float]:
        known, seen = losses.get(unit.pattern, {}), [spec for spec in unit.specs if spec.name in statistics]
        lacking = [each for each in unit.schemes if each.label(unit.columns) not in known]
        if not seen or not lacking:
            return known
        sample = seen if seen[0].expert is None else seen[:: math.ceil(len(seen) / _SAMPLED_EXPERTS)]
        found = np.sum([_losses(checkpoint.tensors[s.name], statistics[s.name], lacking) for s in sample], axis=0)
        all_mass, sampled_mass = (sum(_mass(statistics[spec.name]) for spec in specs) for specs in (seen, sample))
        found *= all_mass / (sampled_mass or 1)
        return known | {each.label(unit.columns): loss for each, loss in zip(lacking, found.tolist(), strict=True)}

    before = dict(losses)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done, (unit, own) in enumerate(zip(units, pool.map(measure, units), strict=True), 1):
            if own != losses.get(unit.pattern, {}):
                losses[unit.pattern] = own
                report("plan", done, len(units))
    if losses != before:
        partial = cache.with_suffix(f".{os.getpid()}.partial")
        with explained_writes():
            try:
                partial.write_text(json.dumps(losses))
                partial.replace(cache)
            finally:
                partial.unlink(missing_ok=True)
    return losses


def _pick(units: Sequence[Unit], losses: Losses, allowed: int) -> list[Scheme]:
    """A unit that calibration did not reach is taken to be as sensitive, for each weight, as the median one."""
    per_weight = defaultdict(list)
    for unit in units:
        for scheme in unit.schemes if losses.get(unit.pattern) else ():
            per_weight[scheme].append(losses[unit.pattern][scheme.label(unit.columns)] / _weights(unit))

    def loss(unit: Unit, scheme: Scheme) -> float:
        if own := losses.get(unit.pattern):
            return own[scheme.label(unit.columns)]
        return float(np.median(per_weight[scheme] or [math.inf])) * _weights(unit)

    options = [[planner.Choice(unit.size(each), loss(unit, each)) for each in unit.schemes] for unit in units]
    return [unit.schemes[index] for unit, index in zip(units, planner.spend(options, allowed), strict=True)]


def _weights(unit: Unit) -> int:
    return sum(math.prod(spec.shape) for spec in unit.specs)


def _mass(own: MatrixStatistics) -> float:
    assert own.row_importance is not None
    return math.fsum(own.row_importance.tolist()) * math.fsum(own.inputs.importance.tolist())


def _losses(tensor: Tensor, own: MatrixStatistics, schemes: Sequence[Scheme]) -> list[float]:
    """Takes rows in proportion to their importance, so each stands for an equal share of it."""
    assert own.row_importance is not None
    totals = np.cumsum(own.row_importance, dtype=np.float64)
    values = tensor.read(np.searchsorted(totals, (np.arange(PANEL) + 0.5) / PANEL * totals[-1])).dequantize()
    return [totals[-1] * math.fsum(round_matrix(values, each, own.inputs)[1].tolist()) / PANEL / 2 for each in schemes]
