"""`--quantization auto`: chooses a scheme for each matrix within a budget, and writes the plan as ordinary rules.

A sample of each matrix's rows is rounded in every scheme, which gives an estimate of the KL divergence that the scheme
would add. `planner.py` then spends the budget where it lowers that most.
"""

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
# These are stored exactly by Q3_K, IQ4_XS, Q6_K, IQ4_NL, Q5_0 and Q8_0, in that order.
_GGUF_SCHEMES = (
    Scheme(3, 16, scale_bits=6),
    Scheme(4, 32, nonuniform=True, scale_bits=6),
    Scheme(6, 16, scale_bits=8),
    Scheme(4, 32, nonuniform=True),
    Scheme(5, 32),
    _WIDEST,
)
# The losses of this many of a layer's experts are measured, and stand for those of all.
_SAMPLED_EXPERTS = 4

# Estimated KL divergences, by a group's pattern and then by a scheme's label.
Losses = dict[str, dict[str, float]]


@dataclass(frozen=True)
class MatrixGroup:
    """The matrices that one rule names: those of one module, or one projection of all of a layer's experts."""

    pattern: str
    specs: Sequence[TensorSpec]
    candidates: Sequence[Scheme]

    @property
    def weight_count(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs)

    def label(self, scheme: Scheme) -> str:
        return scheme.label(self.specs[0].shape[1])

    def size(self, scheme: Scheme) -> int:
        return sum(scheme.memory_bytes(*spec.shape) for spec in self.specs)


@dataclass(frozen=True)
class Plan:
    """A scheme for each matrix's name, and settings whose rules give the same model again."""

    schemes: Mapping[str, Scheme]
    settings: Settings
    notice: str


def make_plan(
    checkpoint: Checkpoint,
    specs: Sequence[TensorSpec],
    rounded_by_rules: Mapping[str, Tensor],
    recipe: Recipe,
    calibrator: Calibrator,
) -> Plan:
    """Chooses a scheme for each of `specs`. All other tensors keep their size, and count against the budget."""
    settings = recipe.settings
    for key in ("num_bits", "group_size", "symmetric", "nonuniform", "scale_bits"):
        if recipe.is_overridden(settings, key):
            raise settings.error(f"auto chooses {key} for each layer; give it in a rule, or use rtn", key)
    groups = _group_matrices(checkpoint, specs, settings.get("gguf_types", bool, False))

    planned_names = {spec.name for spec in specs}
    fixed_bytes = sum(
        budget.memory_bytes(tensor, name in checkpoint.matrices)
        for name, tensor in {**checkpoint.tensors, **rounded_by_rules}.items()
        if name not in planned_names
    )
    weight_count = budget.count_weights(checkpoint)
    budget_bytes = budget.read_budget(settings, weight_count)
    least_bytes = fixed_bytes + sum(min(map(group.size, group.candidates)) for group in groups)
    budget.check_budget(budget_bytes, least_bytes, weight_count)

    calibration = settings.values.get("calibration")
    if not groups:
        calibration = calibration or SELF
        chosen = []
    elif fixed_bytes + sum(group.size(_WIDEST) for group in groups) <= budget_bytes:
        # At 8 bits, calibration gains too little to be the default.
        chosen = [_WIDEST] * len(groups)
    else:
        calibration = calibration or SELF
        statistics, folder = calibrator.sensitivity(checkpoint, calibration)
        losses = _measure_losses(checkpoint, groups, statistics, folder / "losses.json", calibrator.report)
        chosen = _choose_schemes(groups, losses, budget_bytes - fixed_bytes)

    rules = dict(settings.get("rules", dict, {}))
    schemes: dict[str, Scheme] = {}
    total_bytes = fixed_bytes
    for group, scheme in zip(groups, chosen, strict=True):
        rules[group.pattern] = scheme.as_rule()
        schemes |= {spec.name: scheme for spec in group.specs}
        total_bytes += group.size(scheme)
    planned_settings = {"rules": rules} if "calibration" in settings else {"rules": rules, "calibration": calibration}
    notice = (
        f"auto chose {8 * total_bytes / weight_count:.2f} bits per weight: {total_bytes / 1e6:,.1f} MB, "
        f"of a budget of {budget_bytes / 1e6:,.1f} MB. `quantmesh inspect` shows the plan"
    )
    return Plan(schemes, Settings("auto", planned_settings).over(settings), notice)


def _group_matrices(checkpoint: Checkpoint, specs: Sequence[TensorSpec], gguf_types: bool) -> list[MatrixGroup]:
    names = checkpoint.family.names
    by_pattern = defaultdict(list)
    for spec in specs:
        pattern = spec.modules(names)[0]
        if "{expert}" in names[spec.role][0]:
            any_expert = re.escape(pattern).replace(rf"experts\.{spec.expert}\.", r"experts\.\d+\.")
            pattern = f"re:{any_expert}$"
        by_pattern[pattern].append(spec)
    return [
        MatrixGroup(pattern, members, _candidate_schemes(members[0].shape[1], gguf_types))
        for pattern, members in by_pattern.items()
    ]


def _candidate_schemes(columns: int, gguf_types: bool) -> Sequence[Scheme]:
    if not gguf_types:
        return _SCHEMES
    # GGUF's types with two levels of scales need rows of whole super-blocks.
    return [scheme for scheme in _GGUF_SCHEMES if scheme.scale_bits == 16 or columns % COARSE_GROUP == 0]


def _measure_losses(
    checkpoint: Checkpoint, groups: Sequence[MatrixGroup], statistics: Statistics, cache_file: Path, report: Report
) -> Losses:
    """Estimates the loss of every candidate of every group, and keeps the results in `cache_file` for later loads."""
    cached: Losses = json.loads(cache_file.read_text()) if cache_file.exists() else {}

    def measure_missing(group: MatrixGroup) -> dict[str, float]:
        known = cached.get(group.pattern, {})
        missing = [scheme for scheme in group.candidates if group.label(scheme) not in known]
        return _measure_group(checkpoint, group, missing, statistics)

    losses = dict(cached)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done, (group, measured) in enumerate(zip(groups, pool.map(measure_missing, groups), strict=True), 1):
            if measured:
                losses[group.pattern] = cached.get(group.pattern, {}) | measured
                report("plan", done, len(groups))
    if losses != cached:
        _save_losses(losses, cache_file)
    return losses


def _save_losses(losses: Losses, file: Path) -> None:
    partial = file.with_suffix(f".{os.getpid()}.partial")
    with explained_writes():
        try:
            partial.write_text(json.dumps(losses))
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _measure_group(
    checkpoint: Checkpoint, group: MatrixGroup, schemes: Sequence[Scheme], statistics: Statistics
) -> dict[str, float]:
    """Gives each scheme's loss by its label. The result is empty if calibration reached none of the matrices."""
    calibrated = [spec.name for spec in group.specs if spec.name in statistics]
    if not calibrated or not schemes:
        return {}
    is_experts = group.specs[0].expert is not None
    sample = calibrated[:: math.ceil(len(calibrated) / _SAMPLED_EXPERTS)] if is_experts else calibrated
    losses = np.sum([_measure_matrix(checkpoint.tensors[name], statistics[name], schemes) for name in sample], axis=0)
    total_sensitivity = sum(_sensitivity(statistics[name]) for name in calibrated)
    sampled_sensitivity = sum(_sensitivity(statistics[name]) for name in sample)
    losses *= total_sensitivity / (sampled_sensitivity or 1)
    return {group.label(scheme): loss for scheme, loss in zip(schemes, losses.tolist(), strict=True)}


def _sensitivity(statistics: MatrixStatistics) -> float:
    """Gives a number that is proportional to the loss from errors of one size in all of a matrix's weights."""
    assert statistics.row_importance is not None
    return math.fsum(statistics.row_importance.tolist()) * math.fsum(statistics.inputs.importance.tolist())


def _measure_matrix(tensor: Tensor, statistics: MatrixStatistics, schemes: Sequence[Scheme]) -> list[float]:
    """Estimates each scheme's loss from one panel of rows.

    Rows are sampled in proportion to their importance, so each stands for an equal share of the total.
    """
    assert statistics.row_importance is not None
    cumulative = np.cumsum(statistics.row_importance, dtype=np.float64)
    total_importance = cumulative[-1]
    rows = np.searchsorted(cumulative, (np.arange(PANEL) + 0.5) / PANEL * total_importance)
    values = tensor.read(rows).dequantize()
    losses = []
    for scheme in schemes:
        _, row_errors = round_matrix(values, scheme, statistics.inputs)
        losses.append(total_importance * math.fsum(row_errors.tolist()) / PANEL / 2)
    return losses


def _choose_schemes(groups: Sequence[MatrixGroup], losses: Losses, budget_bytes: int) -> list[Scheme]:
    """Spends the budget. A group that calibration did not reach is given the median loss per weight of the others."""
    losses_per_weight = defaultdict(list)
    for group in groups:
        if measured := losses.get(group.pattern):
            for scheme in group.candidates:
                losses_per_weight[scheme].append(measured[group.label(scheme)] / group.weight_count)

    def loss(group: MatrixGroup, scheme: Scheme) -> float:
        if measured := losses.get(group.pattern):
            return measured[group.label(scheme)]
        return float(np.median(losses_per_weight[scheme] or [math.inf])) * group.weight_count

    options = [
        [planner.Choice(group.size(scheme), loss(group, scheme)) for scheme in group.candidates] for group in groups
    ]
    picks = planner.spend(options, budget_bytes)
    return [group.candidates[index] for group, index in zip(groups, picks, strict=True)]
