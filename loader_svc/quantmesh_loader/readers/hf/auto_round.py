"""AutoRound's own format, whose tensors are GPTQ's or AWQ's. Its config is translated into their keys."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_loader.quant.recipe import Recipe, respell
from quantmesh_loader.readers.hf import gptq
from quantmesh_loader.readers.hf.modules import Reader
from quantmesh_loader.settings import Settings

_DENSE_BITS = (16, 32)


def open_auto_round(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    config = functools.reduce(lambda lower, higher: higher.over(lower), files)
    layout = config.get("packing_format", str, config.get("backend", str, "auto_round:auto_gptq"))
    values = {key: value for key, value in config.values.items() if key not in ("packing_format", "backend")}
    values["dynamic"] = _dynamic_rules(config.section("extra_config"))
    if "awq" in layout:
        return gptq.open_awq([Settings(config.origin, values)], overrides)
    if not re.fullmatch(r"auto_round(:.*(gptq|exllamav2|triton).*)?|.*gptq.*", layout):
        raise config.error(f"the packing_format {layout!r:.60} is not supported; those of GPTQ and AWQ are")
    values["format"] = "gptq" if "gptq" in layout.replace("gptqmodel", "") else "gptq_v2"
    return gptq.open_gptq([Settings(config.origin, values)], overrides)


def _dynamic_rules(extra: Settings) -> dict[str, dict[str, Any]]:
    """Turns each layer's settings into one of GPTQModel's `dynamic` rules. Exact names come before patterns."""
    rules = {}
    for name in sorted(extra.values, key=_is_pattern):
        values = respell(extra.section(name)).values
        if values.get("num_bits") not in _DENSE_BITS:
            pattern = f".*(?:{name})" if _is_pattern(name) else rf"{re.escape(name)}(\.|$)"
            rules[f"+:{pattern}"] = {key: value for key, value in values.items() if not key.startswith("act_")}
    return rules


def _is_pattern(name: str) -> bool:
    return not re.fullmatch(r"[\w.]+", name)
