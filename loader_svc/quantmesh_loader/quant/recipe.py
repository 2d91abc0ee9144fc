"""The effective quantization settings, and what they say of each layer.

a method's defaults < quant_config.json < quantize_config.json < config.json < quant_kwargs < its first matching rule
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from quantmesh_loader.quant.config_keys import WAIVER, OtherKeys, check_keys
from quantmesh_loader.settings import Settings
from quantmesh_protos.validation import suggest

USER = "quant_kwargs"
DEFAULT = "default"

# Each writer has its own spelling.
_SPELLINGS = {
    "bits": "num_bits",
    "w_bit": "num_bits",
    "wbits": "num_bits",
    "q_group_size": "group_size",
    "sym": "symmetric",
    "method": "quant_method",
    "checkpoint_format": "format",
    "modules_to_not_convert": "ignore",
    "ignored_layers": "ignore",
}
_PER_LAYER = ("num_bits", "group_size", "symmetric", "desc_act", "nonuniform", "scale_bits")


def respell(settings: Settings) -> Settings:
    values: dict[str, Any] = {}
    for key, value in settings.values.items():
        name = _SPELLINGS.get(key, key)
        if value is not None and values.setdefault(name, value) != value:
            raise settings.error(f"{name} is given twice, as {values[name]!r:.60} and as {key}={value!r:.60}")
    return Settings(settings.origin, values)


class Recipe:
    """Layers one method's settings, and answers for each layer.

    `defaults` names a method's options. `others` are the keys that its files may hold besides.
    """

    def __init__(
        self,
        method: str,
        defaults: Mapping[str, Any],
        files: Sequence[Settings],
        overrides: Mapping[str, Any],
        others: OtherKeys,
    ) -> None:
        self.method = method
        self.notices: list[str] = []
        user = _checked(method, Settings(USER, overrides), [*defaults, "ignore", "rules", WAIVER])
        self._waived = _names(user, WAIVER)
        self._ignore = _names(user, "ignore")
        self._rules = {
            pattern: _checked(method, user.section("rules").section(pattern), set(_PER_LAYER) & set(defaults))
            for pattern in user.get("rules", dict, {})
        }
        self._unmatched = dict.fromkeys([*self._ignore, *self._rules])

        values, origins = dict(defaults), dict.fromkeys(defaults, DEFAULT)
        for file in files:
            self.check_keys(file, (*defaults, "quant_method", "ignore"), others)
            for key in filter(file.values.__contains__, (*defaults, "ignore")):
                if origins.get(key, DEFAULT) != DEFAULT and values[key] != file.values[key]:
                    self.notices.append(
                        f"{key} conflicts: it is {values[key]!r:.60} in {origins[key]} and "
                        f"{file.values[key]!r:.60} in {file.origin}, which takes precedence"
                    )
                values[key], origins[key] = file.values[key], file.origin
        self.from_files = Settings(DEFAULT, values, origins)
        self.settings = user.over(self.from_files)

    def check_keys(self, settings: Settings, read: Collection[str], others: OtherKeys) -> None:
        """Refuses unknown keys.

        For a file's settings, or a section of them. `read` are the keys that the method's reader looks at.
        """
        notices = check_keys(settings, read, others, self._waived)
        self.notices += [notice for notice in notices if notice not in self.notices]

    def is_overridden(self, settings: Settings, key: str) -> bool:
        return key in settings and settings.origin_of(key).startswith(USER)

    def for_layer(self, modules: Sequence[str], base: Settings | None = None) -> Settings:
        rules = [self._rules[pattern] for pattern in self._matching(self._rules, modules)]
        return rules[0].over(base or self.settings) if rules else base or self.settings

    def ignores(self, modules: Sequence[str]) -> bool:
        """Tells whether the user's `ignore` list names a layer."""
        return bool(self._matching(self._ignore, modules))

    def files_ignore(self, modules: Sequence[str]) -> bool:
        return (
            "ignore" in self.settings
            and not self.is_overridden(self.settings, "ignore")
            and bool(self._matching(_names(self.from_files, "ignore"), modules))
        )

    def check_patterns(self, example: str) -> None:
        """Refuses a pattern that matched nothing. Call it once every layer has been asked about."""
        for pattern in self._unmatched:
            raise Settings(USER, {}).error(
                f"the pattern {pattern!r} matches no layer; give a name such as {example!r}, its last parts, "
                "or 're:' and a regular expression that matches from the start"
            )

    def _matching(self, patterns: Iterable[str], modules: Sequence[str]) -> list[str]:
        found = [pattern for pattern in patterns if _matches(pattern, modules)]
        for pattern in found:
            self._unmatched.pop(pattern, None)
        return found


def _checked(method: str, given: Settings, known: Collection[str]) -> Settings:
    for key in given.values:
        if _SPELLINGS.get(key, key) not in known:
            raise given.error(f"{method} has no option {key!r}; {suggest(key, known)}")
        if key not in given:
            raise given.error(f"{key} has no value; give one, or leave it out")
    return respell(given)


def _names(settings: Settings, key: str) -> list[str]:
    given = settings.values.get(key, [])
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        kind = "layer names" if key == "ignore" else "keys"
        raise settings.error(f"{key} should be a list of {kind}, not {given!r:.60}", key)
    return names


def _matches(pattern: str, modules: Sequence[str]) -> bool:
    """Tells whether a pattern names any of the modules.

    As compressed-tensors matches. A plain name is also tried against the last parts of a module's.
    """
    from compressed_tensors.utils.match import match_name  # slow to import, and most loads have no patterns

    if not pattern.startswith("re:"):
        modules = [".".join(module.split(".")[-1 - pattern.count(".") :]) for module in modules]
    try:
        return any(match_name(module, pattern) for module in modules)
    except re.error as error:
        raise Settings(USER, {}).error(f"{pattern!r} is not a regular expression: {error}") from None
