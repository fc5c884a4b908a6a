"""Streams one answer from a running server, or with no prompt, holds a conversation."""

import argparse
import contextlib
import importlib
import os
import sys
from typing import Any

from jaxserve.bench.failures import kind_of_sdk_error
from jaxserve.cli.connection import CONNECTION_FIXES, add_connection_arguments, resolve_api_key
from jaxserve.errors import StartupError
from jaxserve_client import AuthenticationError, Client, InvalidRequestError, UnavailableError
from jaxserve_client.grpc_clients import DEFAULT_ADDRESS
from jaxserve_client.keywords import REASONING_EFFORTS
from jaxserve_client.replies import Chunk, join

# These are the fixes for a flag of `vllm chat`, and under "" for an extra argument.
_HINTS = {"--url": "--server, with the gRPC port", "": "quotes around the prompt"}
_DIM = "\x1b[2m"
_NORMAL = "\x1b[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(hints=_HINTS)
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help='in quotes, or "$(cat FILE)"; without it, each line of input is a message',
    )
    parser.add_argument(
        "--server",
        metavar="HOST:PORT",
        default=DEFAULT_ADDRESS,
        help="its gRPC port; several may be given, with commas (default: %(default)s)",
    )
    add_connection_arguments(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's system message")
    parser.add_argument("--max-tokens", metavar="N", type=int, help="default: until the context is full")
    parser.add_argument("--model", metavar="NAME", help="a LoRA adapter (default: the base model)")
    parser.add_argument(
        "--reasoning-effort", choices=REASONING_EFFORTS, help="none switches reasoning off (default: the model's own)"
    )
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: the model's own)")


def run(arguments: argparse.Namespace) -> int:
    with _connect(arguments) as client:
        conversation = _Conversation(client, arguments)
        if arguments.prompt is None:
            _answer_each_line(conversation)
        else:
            conversation.ask(arguments.prompt)
    return 0


def _connect(arguments: argparse.Namespace) -> Client:
    """Returns a client whose server has answered a first call."""
    addresses = [address.strip() for address in arguments.server.split(",")]
    api_key = resolve_api_key(arguments)
    try:
        client = Client(addresses, api_key=api_key, tls=arguments.tls, ca_file=arguments.ca_file)
        client.model_info()
    except ValueError as error:
        raise StartupError(str(error), "jaxserve chat --help") from None
    except (AuthenticationError, UnavailableError) as error:
        fix = CONNECTION_FIXES[kind_of_sdk_error(error)]
        raise StartupError(str(error), fix) from None
    return client


class _Conversation:
    """Keeps the messages so far, and prints each answer as it streams."""

    def __init__(self, client: Client, arguments: argparse.Namespace) -> None:
        self._client = client
        self._arguments = arguments
        self._history: list[dict[str, Any]] = []
        if arguments.system_prompt:
            self._history.append({"role": "system", "content": arguments.system_prompt})

    def ask(self, question: str) -> None:
        """Prints the answer. If it fails or is interrupted, the question does not enter the history."""
        message = {"role": "user", "content": question}
        chunks = self._client.stream(
            [*self._history, message],
            model=self._arguments.model,
            max_tokens=self._arguments.max_tokens,
            temperature=self._arguments.temperature,
            reasoning_effort=self._arguments.reasoning_effort,
        )
        printer = _Printer()
        received = []
        try:
            for chunk in chunks:
                printer.show(chunk)
                received.append(chunk)
        finally:
            chunks.close()
            printer.close()
        reply = join(received)
        if reply.finish_reason == "length":
            print("(the answer was cut off at the length limit)", file=sys.stderr)
        self._history += [message, reply.message]


class _Printer:
    """Prints one reply. Its reasoning goes to standard error, dimmed in a terminal, so a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._is_dimmed = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._in_reasoning = False
        self._has_answer = False

    def show(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            text = f"{_DIM}{chunk.reasoning}{_NORMAL}" if self._is_dimmed else chunk.reasoning
            print(text, end="", file=sys.stderr, flush=True)
            self._in_reasoning = True
        if chunk.text:
            self._end_reasoning()
            print(chunk.text, end="", flush=True)
            self._has_answer = True

    def close(self) -> None:
        self._end_reasoning()
        if self._has_answer:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            print("\n", file=sys.stderr, flush=True)
            self._in_reasoning = False


def _answer_each_line(conversation: _Conversation) -> None:
    """Reads questions until the input ends. In a terminal, Ctrl-C or a refused request ends only that answer."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Importing it gives `input` line editing.
    while True:
        try:
            question = input("> " if is_terminal else "")
            if question.strip():
                conversation.ask(question)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print(" (stopped; Ctrl-D leaves)", file=sys.stderr)
        except InvalidRequestError as error:
            if not is_terminal:
                raise
            print(f"error: {error}", file=sys.stderr)
