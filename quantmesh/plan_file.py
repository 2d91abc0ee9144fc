"""Writes the plan of `--quantization auto` in the form that `--quant-kwargs` reads."""

from collections.abc import Mapping
from typing import Any

import yaml


def plan_as_yaml(plan: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(plan), default_flow_style=None, sort_keys=False, width=200)
