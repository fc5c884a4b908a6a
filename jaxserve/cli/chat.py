"""Streams one answer from a running server, or with no prompt, holds a conversation."""

import argparse
import contextlib
import importlib
import sys

from jaxserve.config.settings import key_from_environment
from jaxserve.errors import StartupError
from jaxserve_client import AuthenticationError, Client, InvalidRequestError, UnavailableError
from jaxserve_client.grpc_clients import DEFAULT_ADDRESS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help='in quotes, or "$(cat FILE)"; without it, each line of input is a turn',
    )
    parser.add_argument(
        "--server",
        metavar="HOST:PORT",
        default=DEFAULT_ADDRESS,
        help="its gRPC port; several may be given, with commas (default: %(default)s)",
    )
    parser.set_defaults(hints={"--url": "--server, with the gRPC port", "": "quotes around the prompt"})
    parser.add_argument("--api-key", metavar="KEY", help="default: JAXSERVE_API_KEY or VLLM_API_KEY")
    parser.add_argument("--tls", action="store_true", help="connect with TLS, trusting the usual authorities")
    parser.add_argument("--ca-file", metavar="FILE", help="connect with TLS, trusting this PEM certificate")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's system message")
    parser.add_argument("--max-tokens", metavar="N", type=int, help="default: until the context is full")
    parser.add_argument("--model", metavar="NAME", help="an adapter (default: the model itself)")
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: the model's own)")


def _connect(arguments: argparse.Namespace) -> Client:
    key = next(iter(key_from_environment()), None) if arguments.api_key is None else arguments.api_key
    addresses = [address.strip() for address in arguments.server.split(",")]
    try:
        client = Client(addresses, api_key=key, tls=arguments.tls, ca_file=arguments.ca_file)
        client.model_info()
    except ValueError as error:
        raise StartupError(str(error), "jaxserve chat --help") from None
    except AuthenticationError as error:
        raise StartupError(str(error), "the server's key, in --api-key or JAXSERVE_API_KEY") from None
    except UnavailableError as error:
        fix = "start one with `jaxserve serve MODEL`, or give its gRPC port with --server, and --tls if it has TLS"
        fixes = {"is starting": "wait until it is ready", "its certificate": "--ca-file, with the server's certificate"}
        fixes["does not speak gRPC"] = "--server with the gRPC port that jaxserve serve logs, by default 50051"
        raise StartupError(str(error), next((fixes[sign] for sign in fixes if sign in str(error)), fix)) from None
    return client


def run(arguments: argparse.Namespace) -> int:
    client = _connect(arguments)
    history = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []

    def ask(question: str) -> None:
        turn, answer = {"role": "user", "content": question}, ""
        chunks = client.stream(
            [*history, turn], model=arguments.model, max_tokens=arguments.max_tokens, temperature=arguments.temperature
        )
        try:
            for chunk in chunks:
                print(chunk.text, end="", flush=True)
                answer += chunk.text
        finally:
            chunks.close()
            print(end="\n" if answer else "", flush=True)
        if chunk.finish_reason == "length":
            print("(the answer was cut off at the length limit)", file=sys.stderr)
        history.extend([turn, {"role": "assistant", "content": answer}])

    with client:
        if arguments.prompt is not None:
            ask(arguments.prompt)
            return 0
        if terminal := sys.stdin.isatty():
            print("Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")  # Gives `input` its arrow keys.
        while True:
            try:
                if (question := input("> " if terminal else "")).strip():
                    ask(question)
            except EOFError:
                return 0
            except (KeyboardInterrupt, InvalidRequestError) as error:
                if not terminal:
                    raise
                print(f"error: {error}" if str(error) else " (stopped; Ctrl-D leaves)", file=sys.stderr)
