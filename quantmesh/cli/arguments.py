"""Rewrites a command line that was written for vLLM or llama-server, before it is parsed."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from quantmesh.cli.foreign_flags import ABSENT, FLAGS, HUB_FILE, HUB_REPOSITORY, Notice, Outcome, Refusal, Synonym

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")


@dataclass
class Rewritten:
    arguments: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def respell(arguments: Sequence[str]) -> list[str]:
    """Takes vLLM's spellings: underscores in flags, and several adapters after one --lora-modules."""
    adapters, result = "--lora-modules", list[str]()
    for argument in arguments:
        name, sign, value = argument.partition("=")
        if name.startswith("--"):
            argument = name.replace("_", "-") + sign + value
        is_further = result[-2:-1] == [adapters] and not argument.startswith("-") and (sign or "{" in argument)
        result += [adapters, argument] if is_further else [argument]
    return result


def translate(arguments: Sequence[str], own: Mapping[str, bool]) -> Rewritten:
    """Applies the table of foreign flags. `own` has the command's flags, and whether each takes a value."""
    return _Translation(own).run(deque(arguments))


def _look_up(patterns: Mapping[str, object], word: str) -> str | None:
    def matches(pattern: str) -> bool:
        return fnmatchcase(word, pattern) if "*" in pattern else word == pattern  # compiling all would slow a start

    return next((key for key in patterns if any(map(matches, key.split(" ")))), None)


def _flag_of(option: str) -> str:
    return "--" + option.partition(".")[0].replace("_", "-")


class _Translation:
    def __init__(self, own: Mapping[str, bool]) -> None:
        self._own = own
        self._result = Rewritten()
        self._settings: dict[str, tuple[str, str]] = {}  # for each option, its value and the flag that gave it
        self._own_values: dict[str, str] = {}

    def run(self, rest: deque[str]) -> Rewritten:
        while rest and rest[0] != "--":
            word = rest.popleft()
            name, sign, value = word.partition("=")
            if not _FLAG.fullmatch(name):
                self._result.arguments.append(word)
            elif name in self._own:
                self._take_own(name, value if sign else rest.popleft() if self._own[name] and rest else None)
            else:
                self._take_foreign(name, value if sign else None, rest)
        self._result.arguments = [*self._settled(), *self._result.arguments, *rest]
        return self._result

    def _take_own(self, name: str, value: str | None) -> None:
        row = FLAGS.get(_look_up(FLAGS, name) or "")
        if value is not None and isinstance(row, dict) and (key := _look_up(row, value)):
            outcome = row[key]
            if not isinstance(outcome, Synonym):
                return self._apply(outcome, f"{name} {value}", value)
            name, value = _flag_of(outcome.option), _value_of(outcome, value)
        self._result.arguments += [name] if value is None else [f"{name}={value}"]
        self._own_values[name] = value or ""

    def _take_foreign(self, name: str, value: str | None, rest: deque[str]) -> None:
        if (names := _look_up(FLAGS, name)) is None:
            if name.startswith("--"):  # the parser names it, and suggests another
                self._result.arguments.append(name)
            else:
                self._result.refusals.append(f"{name}: there is no such option")
            return
        row = FLAGS[names]
        if not isinstance(row, dict):
            return self._apply(row, name, ABSENT)
        is_optional = any(ABSENT in key.split(" ") for key in row)
        if value is None and rest and (not is_optional or _look_up(row, rest[0])):
            value = rest.popleft()
        if not value and not is_optional:
            self._result.refusals.append(f"{name}: it needs a value")
        elif (key := _look_up(row, value or ABSENT)) is None:
            self._result.refusals.append(f"{name} {value}: there is no such option")
        else:
            self._apply(row[key], f"{name} {value}" if value else name, value or ABSENT)

    def _apply(self, outcome: Outcome, given: str, value: str) -> None:
        match outcome:
            case Refusal(way_out):
                self._result.refusals.append(f"{given}: {way_out}")
            case Notice(reason):
                self._result.notices.append(f"{given} is not needed: {reason}")
            case Synonym(option) if option not in ("model", HUB_REPOSITORY, HUB_FILE) and (
                _flag_of(option) not in self._own
            ):
                way_out = outcome.otherwise or f"it stands for {_flag_of(option)}, which this command does not take"
                self._result.refusals.append(f"{given}: {way_out}")
            case Synonym(option):
                for name, setting in {option: _value_of(outcome, value), **outcome.also}.items():
                    self._set(name, setting, given)
                if outcome.notice:
                    self._result.notices.append(f"{given}: {outcome.notice}")

    def _set(self, option: str, value: str, given: str) -> None:
        earlier, by = self._settings.setdefault(option, (value, given))
        if earlier != value:
            self._result.refusals.append(f"{given}: it contradicts {by}")

    def _settled(self) -> list[str]:
        """Spells what the synonyms have set as arguments of ours."""
        self._name_hub_model()
        model = [self._settings.pop("model")[0]] if "model" in self._settings else []
        values: dict[str, str] = {}
        for option, (value, given) in self._settings.items():
            flag, key = _flag_of(option), option.partition(".")[2]
            values[flag] = json.dumps(json.loads(values.get(flag, "{}")) | {key: value}) if key else value
            if self._own_values.get(flag, values[flag]) != values[flag]:
                self._result.refusals.append(f"{given}: it contradicts {flag} {self._own_values[flag]}")
        return [*model, *(f"{flag}={value}" for flag, value in values.items())]

    def _name_hub_model(self) -> None:
        file, _ = self._settings.pop(HUB_FILE, ("", ""))
        if HUB_REPOSITORY not in self._settings:
            if file:
                self._result.refusals.append(f"--hf-file {file}: it needs --hf-repo")
            return
        typed, given = self._settings.pop(HUB_REPOSITORY)
        repository, _, tag = typed.partition(":")
        self._set("model", f"{repository}:{file or tag or 'latest'}", given)
        if "--served-model-name" in self._own.keys() - self._own_values.keys():
            self._settings.setdefault("served_model_name", (typed, given))


def _value_of(synonym: Synonym, given: str) -> str:
    return synonym.value if isinstance(synonym.value, str) else synonym.value(given)
