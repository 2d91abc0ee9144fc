"""The base class of all options, which turns a validation failure into an error of one sentence."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

import pydantic

from quantmesh_protos.errors import InvalidArgumentError, invalid

_Group = TypeVar("_Group", bound="Checked")


def suggest(name: str, known: Iterable[str]) -> str:
    """Ends the message about a misspelt name, with the nearest known name or with all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


class Checked(pydantic.BaseModel):
    """A frozen pydantic model that refuses unknown fields, and raises `InvalidArgumentError`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise _explain(error, type(self).model_fields) from None

    def only(self, group: type[_Group]) -> _Group:
        """Picks out the options that a base class declares."""
        return group(**self.model_dump(include=set(group.model_fields)))


def _explain(error: pydantic.ValidationError, fields: Iterable[str]) -> InvalidArgumentError:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        return InvalidArgumentError(f"there is no option {name!r}; {suggest(name, fields)}")
    if first["type"] == "missing":
        return InvalidArgumentError(f"{name} is required")
    reason = first["msg"].removeprefix("Value error, ")
    return invalid(name, f"{reason[0].lower()}{reason[1:]}, not {first['input']!r:.80}")
