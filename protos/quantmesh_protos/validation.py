"""Checked, frozen keyword arguments whose errors read as one sentence."""

import difflib
from collections.abc import Iterable
from typing import Any

import pydantic

from quantmesh_protos.errors import InvalidArgumentError, invalid


def suggest(name: str, known: Iterable[str]) -> str:
    """The way out of a misspelt name: the nearest known one, or all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


class Checked(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                message = f"there is no option {name!r}; {suggest(name, type(self).model_fields)}"
            elif first["type"] == "missing":
                message = f"{name} is required"
            else:
                reason = first["msg"].removeprefix("Value error, ")
                raise invalid(name, f"{reason[0].lower()}{reason[1:]}, not {first['input']!r:.80}") from None
            raise InvalidArgumentError(message) from None
