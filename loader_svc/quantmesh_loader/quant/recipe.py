"""Works out the effective quantization settings, for the model and for each layer.

Each of these overrides the ones before it: the method's defaults, quant_config.json, quantize_config.json, config.json,
the user's quant_kwargs, and the first of the user's rules that matches the layer.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from quantmesh_loader.quant.config_keys import WAIVER, OtherKeys, check_keys
from quantmesh_loader.settings import Settings
from quantmesh_protos.validation import suggest

# These are the origins of settings that come from no file.
USER = "quant_kwargs"
DEFAULT = "default"

# Quantizers spell the same option in different ways. This maps their spellings to ours.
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
# A rule may set these options.
_PER_LAYER_OPTIONS = ("num_bits", "group_size", "symmetric", "desc_act", "nonuniform", "scale_bits")


def respell(settings: Settings) -> Settings:
    """Renames the keys to our spellings, and drops the null ones."""
    values: dict[str, Any] = {}
    for key, value in settings.values.items():
        name = _SPELLINGS.get(key, key)
        if value is not None and values.setdefault(name, value) != value:
            raise settings.error(f"{name} is given twice, as {values[name]!r:.60} and as {key}={value!r:.60}")
    return Settings(settings.origin, values)


class Recipe:
    """The settings of one quantization method, merged from its defaults, the checkpoint's files and the user.

    `defaults` lists the method's options, and `others` the keys that its files may hold besides those.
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
        user = _checked_options(method, Settings(USER, overrides), [*defaults, "ignore", "rules", WAIVER])
        self._waived = _read_names(user, WAIVER)
        self._ignore = _read_names(user, "ignore")
        self._rules = {
            pattern: _checked_options(
                method, user.section("rules").section(pattern), set(_PER_LAYER_OPTIONS) & set(defaults)
            )
            for pattern in user.get("rules", dict, {})
        }
        # The user's patterns that have matched no layer so far, in the order in which they were given.
        self._unmatched = dict.fromkeys([*self._ignore, *self._rules])
        self.from_files = self._merge_files(defaults, files, others)
        self.settings = user.over(self.from_files)

    def _merge_files(self, defaults: Mapping[str, Any], files: Sequence[Settings], others: OtherKeys) -> Settings:
        values = dict(defaults)
        origins = dict.fromkeys(defaults, DEFAULT)
        for file in files:
            self.check_keys(file, (*defaults, "quant_method", "ignore"), others)
            for key in (*defaults, "ignore"):
                if key not in file.values:
                    continue
                if origins.get(key, DEFAULT) != DEFAULT and values[key] != file.values[key]:
                    self.notices.append(
                        f"{key} conflicts: it is {values[key]!r:.60} in {origins[key]} and "
                        f"{file.values[key]!r:.60} in {file.origin}, which takes precedence"
                    )
                values[key] = file.values[key]
                origins[key] = file.origin
        return Settings(DEFAULT, values, origins)

    def check_keys(self, settings: Settings, read: Collection[str], others: OtherKeys) -> None:
        """Refuses unknown keys in a file's settings, or in a section of them. The method's reader uses `read`."""
        notices = check_keys(settings, read, others, self._waived)
        self.notices += [notice for notice in notices if notice not in self.notices]

    def is_overridden(self, settings: Settings, key: str) -> bool:
        """Tells whether a key's value came from the user."""
        return key in settings and settings.origin_of(key).startswith(USER)

    def for_layer(self, modules: Sequence[str], base: Settings | None = None) -> Settings:
        """Applies the first rule that matches a layer to `base`, which by default is the model's settings.

        `modules` are all the names by which the layer is known. If no rule matches, `base` itself is returned.
        """
        base = base or self.settings
        patterns = self._matching(self._rules, modules)
        return self._rules[patterns[0]].over(base) if patterns else base

    def ignores(self, modules: Sequence[str]) -> bool:
        """Tells whether the user's `ignore` list names a layer."""
        return bool(self._matching(self._ignore, modules))

    def files_ignore(self, modules: Sequence[str]) -> bool:
        """Tells whether the checkpoint's `ignore` list names a layer. A list from the user replaces that one."""
        return (
            "ignore" in self.settings
            and not self.is_overridden(self.settings, "ignore")
            and bool(self._matching(_read_names(self.from_files, "ignore"), modules))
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


def _checked_options(method: str, given: Settings, known: Collection[str]) -> Settings:
    """Refuses a user's options that are unknown or have no value, and respells the others."""
    for key in given.values:
        if _SPELLINGS.get(key, key) not in known:
            raise given.error(f"{method} has no option {key!r}; {suggest(key, known)}")
        if key not in given:
            raise given.error(f"{key} has no value; give one, or leave it out")
    return respell(given)


def _read_names(settings: Settings, key: str) -> list[str]:
    """Reads a list of strings, for which a single string may stand."""
    given = settings.values.get(key, [])
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        kind = "layer names" if key == "ignore" else "keys"
        raise settings.error(f"{key} should be a list of {kind}, not {given!r:.60}", key)
    return names


def _matches(pattern: str, modules: Sequence[str]) -> bool:
    """Tells whether a pattern names any of the modules.

    Patterns follow the rules of compressed-tensors. A plain name also matches the last parts of a module's name.
    """
    # This is slow to import, and most loads have no patterns.
    from compressed_tensors.utils.match import match_name

    if not pattern.startswith("re:"):
        modules = [".".join(module.split(".")[-1 - pattern.count(".") :]) for module in modules]
    try:
        return any(match_name(module, pattern) for module in modules)
    except re.error as error:
        raise Settings(USER, {}).error(f"{pattern!r} is not a regular expression: {error}") from None
