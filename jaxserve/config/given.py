"""Parses the settings that a user gave, and makes a `Config` of them or reports all of their mistakes at once."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxserve.config import parsers, vllm_flags
from jaxserve.config.mistakes import Conflict, SettingsError, no_model_error
from jaxserve.config.names import find_switch, setting_name, similar_name
from jaxserve.config.settings import KEY_VARIABLES, SETTINGS, Config
from jaxserve.errors import StartupError

# A reference to a variable, as shells, Kubernetes, Helm and Windows write one.
_UNEXPANDED_VARIABLE = re.compile(r"\$\{.+\}|\$\([A-Za-z_]\w*\)|\{\{.+\}\}|^\$[A-Z_][A-Z0-9_]*$|^%[A-Z_][A-Z0-9_]*%$")

DisplayName = Callable[[str], str]  # It writes a setting's name as the user knows it: as a flag, a key or a keyword.


@dataclass
class GivenSettings:
    """What one source gave, such as the command line or a config file. In `a | b`, the values of `b` win."""

    values: dict[str, Any] = field(default_factory=dict)  # Keywords for `Config`.
    mistakes: list[StartupError] = field(default_factory=list)
    # The settings whose values a mistake has left unknown. A conflict with the default of one may be no conflict.
    unknown: set[str] = field(default_factory=set)

    def __or__(self, other: "GivenSettings") -> "GivenSettings":
        return GivenSettings(self.values | other.values, self.mistakes + other.mistakes, self.unknown | other.unknown)

    def add_mistake(self, mistake: StartupError, *unknown: str) -> None:
        self.mistakes.append(mistake)
        self.unknown.update(unknown)

    def to_config(self, *, needs_model: bool = True) -> Config:
        """Raises `SettingsError`, with every mistake and every conflict, if there is any."""
        mistakes = list(self.mistakes)
        if needs_model and "model" not in self.values and "model" not in self.unknown:
            mistakes.append(no_model_error(len(self.values.get("api_key", ()))))
        try:
            config = Config(**self.values)
        except SettingsError as error:
            for conflict in error.mistakes:
                assert isinstance(conflict, Conflict)
                if self.unknown.isdisjoint(conflict.settings):
                    mistakes.append(conflict)
        if mistakes:
            raise SettingsError(mistakes)
        return config


def key_from_environment() -> tuple[str, ...]:
    """Returns the API key that the environment sets, as a value for `api_key`."""
    for variable in KEY_VARIABLES:
        if os.environ.get(variable):
            return _parse_value(parsers.keys, os.environ[variable], variable)
    return ()


def parse_settings(raw_values: Mapping[str, Any], display_name: DisplayName) -> GivenSettings:
    """Checks and converts each value. It raises nothing: the result holds the mistakes."""
    given = GivenSettings()
    runners = {}  # What --task and --convert say of the runner.
    for key, value in raw_values.items():
        name = setting_name(key)
        try:
            name, value = _resolve_switch(name, value, display_name)
            if runner := vllm_flags.RUNNERS.get((name, str(value).lower())):
                runners[name] = runner
            elif name in vllm_flags.ALL:
                vllm_flags.ignore_or_refuse(name, value, display_name(name))
            else:
                _add_setting(given, name, value, display_name)
        except StartupError as mistake:
            given.add_mistake(mistake, similar_name(name) or name)

    for name, runner in runners.items():
        if given.values.get("runner", "auto") in ("auto", runner):
            given.values["runner"] = runner
        else:
            problem = f"{display_name(name)} means the runner {runner}, but the runner is {given.values['runner']}"
            given.add_mistake(StartupError(problem, f"{display_name('runner')} alone"))
    return given


def _resolve_switch(name: str, value: Any, display_name: DisplayName) -> tuple[str, Any]:
    """Turns the opposite of a switch, such as `no_enforce_eager`, into the switch itself."""
    switch = find_switch(name)
    if switch is None:
        return name, value
    switch_name, turns_on = switch
    if turns_on or value is None:
        return switch_name, value
    return switch_name, not _parse_value(parsers.switch, value, display_name(name))


def _add_setting(given: GivenSettings, name: str, value: Any, display_name: DisplayName) -> None:
    if name not in SETTINGS:
        similar = similar_name(name)
        fix = display_name(similar) if similar else "jaxserve serve --help, which lists the settings"
        raise StartupError(f"{display_name(name)} is not a setting", fix)
    if name in given.values:
        raise StartupError(f"{display_name(name)} is given twice", "keep one")
    # None means the default. But a key that was left blank must be an error, and not an open server.
    if value is None and name != "api_key":
        return
    parsed = _parse_value(SETTINGS[name].metadata["parse"], value, display_name(name))
    if name == "api_key" and any(map(_UNEXPANDED_VARIABLE.search, parsed)):
        raise StartupError(
            f"{display_name(name)} names a variable, which is not expanded here, so its name would be the key",
            f"leave it out, and put the key in the environment as {KEY_VARIABLES[0]}",
        )
    given.values[name] = parsed


def _parse_value(parse: Callable[[Any], Any], value: Any, display_name: str) -> Any:
    try:
        return parse(value)
    except parsers.BadValue as error:
        is_secret = parse is parsers.keys
        complaint = "is empty or malformed" if is_secret else f"cannot be {value!r}"
        raise StartupError(f"{display_name} {complaint}", str(error)) from None
