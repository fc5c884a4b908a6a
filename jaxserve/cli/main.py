"""Parses the command line, runs a subcommand, and turns errors into a message and an exit status."""

import argparse
import contextlib
import difflib
import importlib
import logging
import os
import sys
from typing import NoReturn

from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.reporting import log_setup
from jaxserve_client import InvalidRequestError, JaxserveError, ModelNotFoundError, __version__

log = logging.getLogger("jaxserve")

# Each is a module of this package, with `add_arguments` and `run`. Its docstring is its help.
COMMANDS = ("serve", "run-batch", "chat", "plan", "doctor", "convert", "bench")

_EXIT_FAILURE = 1
_EXIT_USER_ERROR = 2
_EXIT_SIGINT = 130  # As a shell reports these two signals.
_EXIT_SIGPIPE = 141


class _ArgumentParser(argparse.ArgumentParser):
    """Reports a mistake as one line and a fix, like every other error."""

    def error(self, message: str) -> NoReturn:
        raise StartupError(message, f"{self.prog} --help")


def main() -> NoReturn:
    argv = sys.argv[1:]
    level = _peek_at_flag(argv, "--log-level", ("info", "debug", "warning", "error"))
    log_format = _peek_at_flag(argv, "--log-format", ("text", "json"))
    log_setup.configure_process(level, log_format)
    try:
        status = run(argv)
    except Exception:
        log.critical("jaxserve met a fault", exc_info=True)
        status = _EXIT_FAILURE
    finally:
        log_setup.release_stderr()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # An orderly exit would wait for the threads of an interrupted download.


def run(argv: list[str]) -> int:
    """Runs the command that `argv` names, and returns the exit status."""
    parser = _build_parser(argv)
    try:
        arguments = _parse(parser, argv)
        if not hasattr(arguments, "run"):
            parser.print_help(sys.stderr)
            return _EXIT_USER_ERROR
        return int(arguments.run(arguments))
    except JaxserveError as error:
        _show_error(error)
        return _exit_status(error)
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    except BrokenPipeError:  # As in `jaxserve chat ... | head`.
        return _EXIT_SIGPIPE


def _peek_at_flag(argv: list[str], flag: str, choices: tuple[str, ...]) -> str:
    """Returns a flag's value, or else the first choice. It never fails, so it can run before any error is shown."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    arguments, _ = parser.parse_known_args([_normalize_flag(word) for word in argv])
    value = str(arguments.value).lower()
    return value if value in choices else choices[0]


def _show_error(error: JaxserveError) -> None:
    if not log_setup.is_json():
        print(f"error: {error}", file=sys.stderr)
        return
    fields = {"event": "fatal", "exit_status": _exit_status(error)}
    if isinstance(error, StartupError):
        fields |= {"problem": error.problem, "fix": error.fix}
    log.error("%s", error, extra={"fields": fields})


def _build_parser(argv: list[str]) -> argparse.ArgumentParser:
    """If `argv` names a command, only that one is imported, so that it does not wait for the others' imports."""
    parser = _ArgumentParser(prog="jaxserve", description="A JAX inference server for Llama-family models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    names_a_command = argv and argv[0] in COMMANDS
    command_names = argv[:1] if names_a_command else COMMANDS
    for name in command_names:
        command = importlib.import_module(f"jaxserve.cli.{name.replace('-', '_')}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, parser=subparser)
    parser.set_defaults(commands=subparsers.choices)
    return parser


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """A command that takes the flags of `serve` sets `parse_words`, which reads them in argparse's place."""
    command = parser.get_default("commands").get(argv[0]) if argv else None
    if command and command.get_default("parse_words"):
        return command.get_default("parse_words")(command, argv[1:])
    arguments, unknown = parser.parse_known_args([_normalize_flag(word) for word in argv])
    if unknown:
        raise _unknown_argument_error(unknown[0], getattr(arguments, "parser", parser))
    return arguments


def _normalize_flag(word: str) -> str:
    """Turns `--max_model_len=a_b` into `--max-model-len=a_b`, and leaves other words alone."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or " " in name:
        return word
    return name.replace("_", "-") + equals + value


def _unknown_argument_error(word: str, parser: argparse.ArgumentParser) -> StartupError:
    """The fix is the command's own hint, or else a similar flag.

    A command sets `hints` for the flags that vLLM's users type. Its hint under "" is for an extra argument.
    """
    name = word.partition("=")[0]
    hints = parser.get_default("hints") or {}
    if word.startswith("-"):
        problem = f"{parser.prog} takes no flag {name}"
        hint = hints.get(name)
    else:
        problem = f"{parser.prog} takes no extra argument {name}"
        hint = hints.get("")
    if hint:
        return StartupError(problem, hint)
    similar = difflib.get_close_matches(name, parser._option_string_actions, n=1, cutoff=0.85)
    return StartupError(problem, similar[0] if similar else f"{parser.prog} --help")


def _exit_status(error: JaxserveError) -> int:
    if isinstance(error, EngineCrashError):
        return _EXIT_FAILURE
    if isinstance(error, StartupError | InvalidRequestError | ModelNotFoundError):
        return _EXIT_USER_ERROR
    return _EXIT_FAILURE
