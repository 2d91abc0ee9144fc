"""Puts the fields of Ollama, and other servers' switches for thinking, in this server's words.

Each function changes a body's values in place, before they are checked. What it cannot translate, it refuses by name.
"""

from typing import Any

from quantmesh_gateway.api.openai.request_fields import INERT, REFUSED, check_fields
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

_SAME_OPTIONS = (
    "temperature top_p top_k min_p seed stop repeat_penalty repeat_last_n presence_penalty frequency_penalty"
)
_OPTIONS = {"num_predict": "n_predict", **{name: name for name in _SAME_OPTIONS.split()}}
_INERT_OPTIONS = {
    *"num_thread num_batch num_gpu main_gpu low_vram numa use_mmap use_mlock num_keep".split(),
    *(name for names in INERT.values() for name in names),
}
_FILL_THE_CONTEXT = -2  # as num_predict; every output without a limit may do that
_THINKING_ON = "medium"


def translate_options(values: Json) -> None:
    """Reads Ollama's `options`."""
    options = _pop_object(values, "options")
    check_fields({name: value for name, value in options.items() if name not in _OPTIONS}, REFUSED, "options.")
    for name, value in options.items():
        if name in _OPTIONS:
            is_unlimited = name == "num_predict" and value == _FILL_THE_CONTEXT
            _put(values, _OPTIONS[name], -1 if is_unlimited else value, f"options.{name}")
        elif value is not None and name not in REFUSED and name not in _INERT_OPTIONS:
            advice = "the server's --max-model-len sets the context" if name == "num_ctx" else "leave it out"
            raise invalid(f"options.{name:.40}", f"it is not supported; {advice}")


def translate_thinking(values: Json) -> None:
    """Reads a chat's `think` (Ollama), `enable_thinking` (Qwen), `thinking` (DeepSeek) and `reasoning` (OpenRouter)."""
    thinking = _pop_object(values, "thinking")
    reasoning = _pop_object(values, "reasoning")
    think = values.pop("think", None)
    kind = thinking.pop("type", None)
    if kind not in (None, "enabled", "adaptive", "disabled"):
        raise invalid("thinking.type", "give enabled, adaptive or disabled")
    switches = {
        "think": None if isinstance(think, str) else think,
        "enable_thinking": values.pop("enable_thinking", None),
        "thinking.type": kind and kind != "disabled",
        "reasoning.enabled": reasoning.pop("enabled", None),
    }
    _put(values, "reasoning_effort", think if isinstance(think, str) else None, "think")
    _put(values, "reasoning_effort", reasoning.pop("effort", None), "reasoning.effort")
    for name, is_on in switches.items():
        if _switch(is_on, name) is False:
            _put(values, "reasoning_effort", "none", name)
        elif is_on and values.get("reasoning_effort") in (None, "none"):
            _put(values, "reasoning_effort", _THINKING_ON, name)
    _put(values, "thinking_token_budget", thinking.pop("budget_tokens", None), "thinking.budget_tokens")
    _put(values, "thinking_token_budget", reasoning.pop("max_tokens", None), "reasoning.max_tokens")
    if _switch(reasoning.pop("exclude", None), "reasoning.exclude"):
        _put(values, "include_reasoning", False, "reasoning.exclude")
    reasoning.pop("summary", None)  # The whole thought is returned, as in the Responses dialect.
    for field, rest in (("thinking", thinking), ("reasoning", reasoning)):
        for name, value in rest.items():
            if value is not None:
                raise invalid(
                    f"{field}.{name:.40}", "it is not supported; use reasoning_effort or chat_template_kwargs"
                )


def _switch(value: Any, name: str) -> bool | None:
    if not isinstance(value, bool | None):
        raise invalid(name, "give true or false")
    return value


def _pop_object(values: Json, name: str) -> Json:
    given = values.pop(name, None)
    if not isinstance(given, dict | None):
        raise invalid(name, "give an object")
    return given or {}


def _put(values: Json, name: str, value: Any, given_as: str) -> None:
    if value is None:
        return
    if values.get(name) not in (None, value):
        raise invalid(given_as, f"it differs from {name}, which means the same; give one of them")
    values[name] = value
