"""Rewrites a command line that was written for vLLM or llama-server, before it is parsed."""

import json
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from quantmesh.cli.foreign_flags import ABSENT, FLAGS, HUB_FILE, HUB_REPOSITORY, Notice, Outcome, Refusal, Synonym

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_ADAPTERS_FLAG = "--lora-modules"
_DOMAINS_FLAG = "--allowed-media-domains"
_FLAGS_WITH_SEVERAL_VALUES = ("--served-model-name", "--api-key")
# These synonyms set the MODEL argument, which has no flag.
_MODEL_OPTIONS = ("model", HUB_REPOSITORY, HUB_FILE)


@dataclass
class Rewritten:
    """A command line in quantmesh's flags, with what the user must be told about the original."""

    arguments: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


class _Setting(NamedTuple):
    """The value that a foreign flag gives to an option, and that flag as it was typed."""

    value: str
    typed: str


def respell(arguments: Sequence[str]) -> list[str]:
    """Accepts vLLM's spellings: underscores in flags, and several adapters after one --lora-modules."""
    result: list[str] = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name.startswith("--"):
            argument = name.replace("_", "-") + equals + value
        follows_adapter = result[-2:-1] == [_ADAPTERS_FLAG]
        looks_like_adapter = not argument.startswith("-") and (equals or "{" in argument)
        if follows_adapter and looks_like_adapter:
            result.append(_ADAPTERS_FLAG)
        # A model's file or Hub id is no host's name.
        looks_like_host = re.fullmatch(r"\w[\w.:-]*", argument) and not os.path.exists(argument)
        if result[-2:-1] == [_DOMAINS_FLAG] and looks_like_host:
            result.append(_DOMAINS_FLAG)
        result.append(argument)
    return result


def translate(arguments: Sequence[str], native_flags: Mapping[str, bool]) -> Rewritten:
    """Applies the table of foreign flags. `native_flags` maps the command's flags to whether they take a value."""
    return _Translation(native_flags).run(deque(arguments))


def repeat_flags(arguments: Sequence[str], needs_model: bool) -> list[str]:
    """Accepts vLLM's several values after one flag. The arguments are translated ones, so a flag holds its first value.

    MODEL may also follow such a flag. If it is given nowhere else, it is the last word that may be a path or a Hub id.
    """
    flags_by_place = {}
    flag = ""
    for place, word in enumerate(arguments):
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in _FLAGS_WITH_SEVERAL_VALUES:
            flags_by_place[place] = flag
        else:
            needs_model = False
        if flag == "--config":
            needs_model = False
    if needs_model and flags_by_place:
        paths = [place for place in flags_by_place if "/" in arguments[place] or os.path.exists(arguments[place])]
        del flags_by_place[max(paths or flags_by_place)]
    return [
        f"{flags_by_place[place]}={word}" if place in flags_by_place else word for place, word in enumerate(arguments)
    ]


def _matching_key(table: Mapping[str, object], word: str) -> str | None:
    """Finds the first key of a table that has a pattern which matches the word."""

    def matches(pattern: str) -> bool:
        # fnmatch compiles each pattern, and doing that for all of them would slow every start.
        return fnmatchcase(word, pattern) if "*" in pattern else word == pattern

    return next((key for key in table if any(map(matches, key.split(" ")))), None)


def _flag_of(option: str) -> str:
    return "--" + option.partition(".")[0].replace("_", "-")


def _value_of(synonym: Synonym, given: str) -> str:
    return synonym.value if isinstance(synonym.value, str) else synonym.value(given)


class _Translation:
    """The state of one pass over a command line."""

    def __init__(self, native_flags: Mapping[str, bool]) -> None:
        self._native_flags = native_flags
        self._result = Rewritten()
        # The first holds what foreign flags have set, by option. The second holds what native flags have, by flag.
        self._settings: dict[str, _Setting] = {}
        self._native_values: dict[str, str] = {}

    def run(self, rest: deque[str]) -> Rewritten:
        while rest and rest[0] != "--":
            word = rest.popleft()
            name, equals, attached = word.partition("=")
            value = attached if equals else None
            if not _FLAG.fullmatch(name):
                self._result.arguments.append(word)
            elif name in self._native_flags:
                self._take_native(name, value, rest)
            else:
                self._take_foreign(name, value, rest)
        self._result.arguments = [*self._settings_as_arguments(), *self._result.arguments, *rest]
        return self._result

    def _take_native(self, name: str, value: str | None, rest: deque[str]) -> None:
        """Passes a flag on. The table may still translate its value, as for `--dtype half`."""
        if value is None and self._native_flags[name] and rest:
            value = rest.popleft()
        row = FLAGS.get(_matching_key(FLAGS, name) or "")
        if value is not None and isinstance(row, dict) and (key := _matching_key(row, value)):
            outcome = row[key]
            if not isinstance(outcome, Synonym):
                self._apply(outcome, f"{name} {value}", value)
                return
            name = _flag_of(outcome.option)
            value = _value_of(outcome, value)
        # After a short flag, the parser would take an equals sign for a part of the value.
        separator = "=" if name.startswith("--") else ""
        self._result.arguments.append(name if value is None else f"{name}{separator}{value}")
        self._native_values[name] = value or ""

    def _take_foreign(self, name: str, value: str | None, rest: deque[str]) -> None:
        names = _matching_key(FLAGS, name)
        if names is None:
            self._take_unknown(name)
            return
        row = FLAGS[names]
        if not isinstance(row, dict):
            self._apply(row, name, ABSENT)
            return
        is_value_optional = any(ABSENT in key.split(" ") for key in row)
        if value is None and rest and (not is_value_optional or _matching_key(row, rest[0])):
            value = rest.popleft()
        if not value and not is_value_optional:
            self._refuse(name, "it needs a value")
        elif (key := _matching_key(row, value or ABSENT)) is None:
            self._refuse(f"{name} {value}", "there is no such option")
        else:
            self._apply(row[key], f"{name} {value}" if value else name, value or ABSENT)

    def _take_unknown(self, name: str) -> None:
        if name.startswith("--"):
            # The parser will refuse it, and suggest a similar flag.
            self._result.arguments.append(name)
        else:
            self._refuse(name, "there is no such option")

    def _apply(self, outcome: Outcome, typed: str, value: str) -> None:
        match outcome:
            case Refusal(way_out):
                self._refuse(typed, way_out)
            case Notice(reason):
                self._result.notices.append(f"{typed} is not needed: {reason}")
            case Synonym():
                self._apply_synonym(outcome, typed, value)

    def _apply_synonym(self, synonym: Synonym, typed: str, value: str) -> None:
        if synonym.default_in and _flag_of(synonym.option) not in self._native_flags:
            synonym = replace(synonym, option=synonym.default_in)
        flag = _flag_of(synonym.option)
        if synonym.option not in _MODEL_OPTIONS and flag not in self._native_flags:
            self._refuse(typed, f"it stands for {flag}, which this command does not take")
            return
        self._set(synonym.option, _value_of(synonym, value), typed)
        for option, fixed_value in synonym.also.items():
            self._set(option, fixed_value, typed)
        if synonym.notice:
            self._result.notices.append(f"{typed}: {synonym.notice}")

    def _set(self, option: str, value: str, typed: str) -> None:
        first = self._settings.setdefault(option, _Setting(value, typed))
        if first.value != value:
            self._refuse(typed, f"it contradicts {first.typed}")

    def _refuse(self, typed: str, problem: str) -> None:
        self._result.refusals.append(f"{typed}: {problem}")

    def _settings_as_arguments(self) -> list[str]:
        """Writes what the foreign flags have set as native arguments."""
        self._name_hub_model()
        model = [self._settings.pop("model").value] if "model" in self._settings else []
        values: dict[str, str] = {}
        for option, setting in self._settings.items():
            flag = _flag_of(option)
            key = option.partition(".")[2]
            if key:
                earlier_keys = json.loads(values.get(flag, "{}"))
                values[flag] = json.dumps(earlier_keys | {key: setting.value})
            else:
                values[flag] = setting.value
            if flag in self._native_values and self._native_values[flag] != values[flag]:
                self._refuse(setting.typed, f"it contradicts {flag} {self._native_values[flag]}")
        return [*model, *(f"{flag}={value}" for flag, value in values.items())]

    def _name_hub_model(self) -> None:
        """Turns llama-server's --hf-repo and --hf-file into a MODEL, which is served under the name that was typed."""
        file = self._settings.pop(HUB_FILE).value if HUB_FILE in self._settings else ""
        if HUB_REPOSITORY not in self._settings:
            if file:
                self._refuse(f"--hf-file {file}", "it needs --hf-repo")
            return
        setting = self._settings.pop(HUB_REPOSITORY)
        repository, _, tag = setting.value.partition(":")
        self._set("model", f"{repository}:{file or tag or 'latest'}", setting.typed)
        if "--served-model-name" in self._native_flags and "--served-model-name" not in self._native_values:
            self._settings.setdefault("served_model_name", setting)
