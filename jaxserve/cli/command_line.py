"""Takes the settings out of a command line, in all of the spellings that vLLM accepts.

Argparse knows no dotted flags, and stops at the first mistake. So it gets only the model and the command's own flags.
"""

import argparse
import difflib
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from jaxserve.config import parsers, vllm_flags
from jaxserve.config.dotted import with_dotted_key
from jaxserve.config.given import GivenSettings
from jaxserve.config.names import KNOWN_NAMES, find_switch, setting_name, similar_name, takes_object
from jaxserve.config.settings import SETTINGS, flag
from jaxserve.errors import StartupError

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_SHORT_FLAGS = vllm_flags.SHORT_FLAGS | {
    setting.metadata["short"]: name for name, setting in SETTINGS.items() if setting.metadata["short"]
}
_LISTS = vllm_flags.LISTS | {name for name in SETTINGS if SETTINGS[name].metadata["parse"] in parsers.LIST_PARSERS}


class CommandLine:
    """The words after a command's name, sorted into settings, mistakes and the words for argparse."""

    def __init__(self, words: Sequence[str], parser: argparse.ArgumentParser) -> None:
        self.raw_values: dict[str, Any] = {}
        self.given = GivenSettings()  # It holds only mistakes, since the values are parsed later.
        self.other_words: list[str] = []
        self._command = parser.prog
        self._hints: dict[str, str] = parser.get_default("hints") or {}  # The command's own fixes for some flags.
        self._own_flags = {
            spelling: action
            for spelling, action in parser._option_string_actions.items()
            if action.dest not in SETTINGS
        }
        self._words = deque(word for word in words if word != "--")
        self._has_model = False
        self._dotted: list[tuple[str, str, str]] = []  # A name, a path and a value for each dotted flag.
        while self._words:
            word = self._words.popleft()
            if _FLAG.fullmatch(word):
                self._read_flag(word)
            else:
                self._read_argument(word)
        for name, path, value in self._dotted:  # They add to a whole JSON object, wherever that was given.
            self._set_dotted(name, path, value)

    def _read_argument(self, word: str) -> None:
        first_word, *others = word.split() or [""]
        if others and _FLAG.fullmatch(first_word):  # This happens in the `args` of a pod.
            problem = f"{first_word} and its value are one argument"
            self.given.add_mistake(StartupError(problem, f"two arguments, or {first_word}=VALUE"), *SETTINGS)
        elif self._has_model or word.startswith("-"):
            problem = f"{self._command} takes no extra argument {word!r}"
            self.given.add_mistake(StartupError(problem, "one MODEL, and quotes around any value that has spaces"))
        else:
            self._has_model = True
            self.other_words.append(word)

    def _read_flag(self, word: str) -> None:
        spelling, attached_value = _split_value(word)
        own_spelling = spelling.replace("_", "-")
        if own_spelling in self._own_flags:
            self._read_own_flag(own_spelling, attached_value)
            return
        head, dot, path = spelling.partition(".")
        name = _full_name(head)
        switch = find_switch(name)
        if not switch and name not in KNOWN_NAMES:
            self._refuse_unknown(head, attached_value)
        elif dot:
            self._read_dotted(name, path, attached_value)
        elif switch:
            self._read_switch(*switch, attached_value)
        elif values := self._take_values(spelling, attached_value, several=name in _LISTS):
            self.raw_values[name] = values if name in _LISTS else values[0]

    def _read_own_flag(self, spelling: str, attached_value: str | None) -> None:
        if self._own_flags[spelling].nargs != 0:
            self.other_words += [f"{spelling}={value}" for value in self._take_values(spelling, attached_value)]
        elif attached_value is None or spelling == "--help":  # vLLM's --help=all is the same as --help here.
            self.other_words.append(spelling)
        else:
            self.given.add_mistake(StartupError(f"{spelling} takes no value", f"{spelling} alone"))

    def _read_switch(self, name: str, turns_on: bool, attached_value: str | None) -> None:
        """Templates often write true or false after a switch."""
        value = attached_value
        if value is None and self._words and self._words[0].lower() in ("true", "false"):
            value = self._words.popleft()
        try:
            is_meant = value is None or parsers.switch(value)
        except parsers.BadValue as error:
            self.given.add_mistake(StartupError(f"{flag(name)} cannot be {value!r}", str(error)), name)
        else:
            self.raw_values[name] = turns_on == is_meant

    def _read_dotted(self, name: str, path: str, attached_value: str | None) -> None:
        spelling = f"{flag(name)}.{path}"
        values = self._take_values(spelling, attached_value)
        if name in vllm_flags.IGNORED:
            self.raw_values[name] = values
        elif takes_object(name):
            self._dotted += [(name, path, value) for value in values]
        else:
            problem = f"{spelling} names a key, but {flag(name)} takes no JSON object"
            self.given.add_mistake(StartupError(problem, f"{flag(name)} without a dot"), name)

    def _set_dotted(self, name: str, path: str, value: str) -> None:
        try:
            self.raw_values[name] = with_dotted_key(self.raw_values.get(name), path, value)
        except parsers.BadValue as error:
            self.given.add_mistake(StartupError(f"{flag(name)}.{path} cannot be set", str(error)), name)

    def _take_values(self, spelling: str, attached_value: str | None, *, several: bool = False) -> list[str]:
        """Returns the flag's values. If it has none, that is a mistake."""
        if attached_value is not None:
            return [attached_value]
        values: list[str] = []
        if self._words and not _is_known_form(self._words[0]):  # A key may begin with a dash.
            values.append(self._words.popleft())
        while several and values and self._next_is_value():
            values.append(self._words.popleft())
        if not values:
            mistake = StartupError(f"{spelling} expected one argument", f"{spelling} VALUE")
            self.given.add_mistake(mistake, _full_name(spelling))
        return values

    def _next_is_value(self) -> bool:
        return bool(self._words) and not _FLAG.fullmatch(self._words[0])

    def _refuse_unknown(self, spelling: str, attached_value: str | None) -> None:
        """The words after it are dropped, and never shown. They may be its values, such as a key, or the model."""
        while attached_value is None and self._next_is_value():
            self._words.popleft()
            self.given.unknown.add("model")
        name = setting_name(spelling)
        similar = _SHORT_FLAGS.get(f"-{name}") or similar_name(name)
        own_flags = difflib.get_close_matches(spelling, self._own_flags, n=1, cutoff=0.85)
        fix = f"{self._command} --help"
        if spelling in self._hints:
            fix = self._hints[spelling]
        elif own_flags:
            fix = own_flags[0]
        elif similar:
            fix = flag(similar)
        self.given.add_mistake(StartupError(f"{self._command} takes no flag {spelling}", fix), similar or name)


def _is_known_form(word: str) -> bool:
    """Returns whether the word is a long flag, or one of the short ones."""
    spelling = re.split(r"[=.]", word)[0]
    is_long = word.startswith("--") and _FLAG.fullmatch(word) is not None
    return is_long or spelling in _SHORT_FLAGS or re.fullmatch(r"-O\d|-h", word) is not None


def _split_value(word: str) -> tuple[str, str | None]:
    """Returns the flag, and the value that is in the same word, as in `--port=8000` or `-O3`."""
    spelling, equals, value = word.partition("=")
    is_whole_short_flag = spelling.partition(".")[0] in _SHORT_FLAGS
    if word[:2] in _SHORT_FLAGS and not is_whole_short_flag:
        return word[:2], word[2:]
    return spelling, value if equals else None


def _full_name(spelling: str) -> str:
    """As in vLLM, a flag may be cut short while only one begins that way. Here it must keep part of its second word."""
    if not spelling.startswith("--"):
        return _SHORT_FLAGS.get(spelling, "")
    name = setting_name(spelling)
    if name in KNOWN_NAMES or find_switch(name) or "_" not in name:
        return name
    candidates = [known for known in KNOWN_NAMES if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 else name
