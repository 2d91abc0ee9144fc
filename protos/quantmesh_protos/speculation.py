"""The keys of `speculative_config`."""

from typing import Any, Literal

from pydantic import Field

from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.kwargs import parse_kwargs
from quantmesh_protos.validation import Checked

OPTION = "speculative_config"
MAX_DRAFT_TOKENS = 15


class SpeculativeConfig(Checked):
    method: Literal["auto", "none", "ngram", "draft_model", "mtp"] = "auto"
    # These two describe the draft model, or a prediction head or an assistant that has files of its own.
    model: str | None = Field(default=None, min_length=1)
    quantization: str | None = None
    # With a named method, each draft has this length. With "auto", it is an upper bound.
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFT_TOKENS)

    def model_post_init(self, _: Any) -> None:
        if self.method == "draft_model" and not self.model:
            raise InvalidArgumentError("the method draft_model needs a model")
        if self.model and self.method not in ("auto", "draft_model", "mtp"):
            raise InvalidArgumentError(f"the method {self.method} takes no model")
        if self.quantization and not self.model:
            raise InvalidArgumentError("quantization is that of a draft model, and there is none")

    @property
    def is_demanded(self) -> bool:
        """Whether the user has asked for speculation explicitly, so that an engine must either do it or refuse."""
        return self.method != "none" and self != SpeculativeConfig()


def parse_speculative_config(given: Any) -> dict[str, Any] | None:
    """Checks the option in any of its forms, and gives it as a mapping."""
    values = parse_kwargs(OPTION, given)
    if values is None:
        return None
    # The parser of key=value pairs reads `method=none` as a null.
    if "method" in values and values["method"] is None:
        values["method"] = "none"
    try:
        SpeculativeConfig(**values)
    except InvalidArgumentError as error:
        raise invalid(OPTION, str(error)) from None
    return values
