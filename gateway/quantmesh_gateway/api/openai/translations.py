"""Puts the fields of Ollama, and other servers' switches for thinking, in this server's words.

Each function changes a body's values in place, before they are checked. What it cannot translate, it refuses by name.
"""

from typing import Any

from quantmesh_gateway.api.openai.request_fields import INERT_NAMES, REFUSED, check_fields, conflicting_synonym
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

_SAME_OPTIONS = (
    "temperature top_p top_k min_p seed stop repeat_penalty repeat_last_n presence_penalty frequency_penalty".split()
)
# For each of Ollama's options that is honoured, this has the field of the body that means the same.
_FIELD_BY_OPTION = {"num_predict": "n_predict", **{name: name for name in _SAME_OPTIONS}}
_INERT_OPTIONS = INERT_NAMES | {
    *"num_thread num_batch num_gpu main_gpu low_vram numa use_mmap use_mlock num_keep".split()
}
# With this `num_predict`, Ollama generates until the context is full. Here every output without a limit may do that.
_FILL_THE_CONTEXT = -2
# A switch that turns thinking on, but names no effort, gets this one.
_DEFAULT_EFFORT = "medium"


def translate_options(values: Json) -> None:
    """Reads Ollama's `options`."""
    options = _pop_object(values, "options")
    untranslated = {name: value for name, value in options.items() if name not in _FIELD_BY_OPTION}
    check_fields(untranslated, REFUSED, "options.")
    for name, value in options.items():
        if name in _FIELD_BY_OPTION:
            is_unlimited = name == "num_predict" and value == _FILL_THE_CONTEXT
            _set_field(values, _FIELD_BY_OPTION[name], -1 if is_unlimited else value, f"options.{name}")
        elif value is not None and name not in REFUSED and name not in _INERT_OPTIONS:
            advice = "the server's --max-model-len sets the context" if name == "num_ctx" else "leave it out"
            raise invalid(f"options.{name:.40}", f"it is not supported; {advice}")


def translate_thinking(values: Json) -> None:
    """Reads a chat's `think` (Ollama), `enable_thinking` (Qwen), `thinking` (DeepSeek) and `reasoning` (OpenRouter)."""
    thinking = _pop_object(values, "thinking")
    reasoning = _pop_object(values, "reasoning")
    _translate_effort(values, thinking, reasoning)
    _set_field(values, "thinking_token_budget", thinking.pop("budget_tokens", None), "thinking.budget_tokens")
    _set_field(values, "thinking_token_budget", reasoning.pop("max_tokens", None), "reasoning.max_tokens")
    if _check_switch(reasoning.pop("exclude", None), "reasoning.exclude"):
        _set_field(values, "include_reasoning", False, "reasoning.exclude")
    # There are no summaries. The whole thought is returned, as in the Responses dialect.
    reasoning.pop("summary", None)
    _refuse_remaining_keys(thinking, "thinking")
    _refuse_remaining_keys(reasoning, "reasoning")


def _translate_effort(values: Json, thinking: Json, reasoning: Json) -> None:
    """Sets `reasoning_effort` from every effort and switch, and removes those from the three objects."""
    # Ollama's `think` is either a switch or an effort.
    think = values.pop("think", None)
    thinking_type = thinking.pop("type", None)
    if thinking_type not in (None, "enabled", "adaptive", "disabled"):
        raise invalid("thinking.type", "give enabled, adaptive or disabled")
    switches = {
        "think": None if isinstance(think, str) else think,
        "enable_thinking": values.pop("enable_thinking", None),
        "thinking.type": None if thinking_type is None else thinking_type != "disabled",
        "reasoning.enabled": reasoning.pop("enabled", None),
    }
    if isinstance(think, str):
        _set_field(values, "reasoning_effort", think, "think")
    _set_field(values, "reasoning_effort", reasoning.pop("effort", None), "reasoning.effort")
    for name, is_on in switches.items():
        if _check_switch(is_on, name) is False:
            _set_field(values, "reasoning_effort", "none", name)
        elif is_on and values.get("reasoning_effort") in (None, "none"):
            _set_field(values, "reasoning_effort", _DEFAULT_EFFORT, name)


def _refuse_remaining_keys(remaining: Json, field: str) -> None:
    for name, value in remaining.items():
        if value is not None:
            raise invalid(f"{field}.{name:.40}", "it is not supported; use reasoning_effort or chat_template_kwargs")


def _check_switch(value: Any, name: str) -> bool | None:
    if not isinstance(value, bool | None):
        raise invalid(name, "give true or false")
    return value


def _pop_object(values: Json, name: str) -> Json:
    given = values.pop(name, None)
    if not isinstance(given, dict | None):
        raise invalid(name, "give an object")
    return given or {}


def _set_field(values: Json, name: str, value: Any, given_as: str) -> None:
    """Sets a field to a value that the caller gave under another name, unless the field has a different one."""
    if value is None:
        return
    if values.get(name) not in (None, value):
        raise conflicting_synonym(given_as, name)
    values[name] = value
