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
from jaxserve_client import InvalidRequestError, JaxserveError, ModelNotFoundError, __version__

COMMANDS = ("serve", "chat", "plan", "doctor", "convert", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message, f"{self.prog} --help")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar replaces it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") and " " not in name else word


def run(words: list[str]) -> int:
    parser = _Parser(prog="jaxserve", description="A JAX inference server for Llama-family models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in [name for name in COMMANDS if [name] == words[:1]] or COMMANDS:  # None waits for another's imports.
        command = importlib.import_module(f"jaxserve.cli.{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, parser=subparser)
    try:
        arguments, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
        if unknown:
            raise _unknown(unknown[0], getattr(arguments, "parser", parser))
        if not hasattr(arguments, "run"):
            parser.print_help(sys.stderr)
            return 2
        return int(arguments.run(arguments))
    except JaxserveError as error:
        print(f"error: {error}", file=sys.stderr)
        users_mistake = isinstance(error, StartupError | InvalidRequestError | ModelNotFoundError)
        return 2 if users_mistake and not isinstance(error, EngineCrashError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `jaxserve chat ... | head`.
        return 141


def _unknown(word: str, parser: argparse.ArgumentParser) -> StartupError:
    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, parser._option_string_actions, n=1, cutoff=0.85)
    kind = "flag" if word.startswith("-") else "extra argument"
    hint = (parser.get_default("hints") or {}).get(name if word.startswith("-") else "")  # For habits from vLLM.
    return StartupError(
        f"{parser.prog} takes no {kind} {name}", hint or (close[0] if close else f"{parser.prog} --help")
    )


def main() -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", handlers=[_Stderr()])
    logging.getLogger("jaxserve").setLevel(logging.INFO)
    status = run(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # An orderly exit would wait for the threads of an interrupted download.
