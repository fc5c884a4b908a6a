"""Measures the throughput and latency of a running server: jaxserve, or any with OpenAI's API."""

import argparse
import asyncio
import contextlib
import json
import random
import ssl
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jaxserve.bench import load, prompts, report, senders
from jaxserve.bench.failures import FailureKind, RequestFailed
from jaxserve.bench.prompts import BenchPrompt
from jaxserve.cli.connection import CONNECTION_FIXES, add_connection_arguments, resolve_api_key
from jaxserve.config import parsers
from jaxserve.errors import StartupError
from jaxserve.open_files import allow_many_open_files
from jaxserve_client import AsyncClient

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_LENGTH = 128
DEFAULT_CONCURRENCY = 16

_CHAT_ENDPOINT = "/v1/chat/completions"
_CONNECT_SECONDS = 20
_WARMUP_INPUT_LEN = 8  # This applies with --prompt-file. Otherwise warm-up prompts are as long as the others.
_WARMUP_OUTPUT_LEN = 4

# --extra-body may not set these fields, because the figures depend on them. Each comes with its fix.
_RESERVED_FIELDS = {
    "max_tokens": "--output-len",
    "max_completion_tokens": "--output-len",
    "prompt": "--prompt-file",
    "messages": "--prompt-file",
    "n": "--max-concurrency",
    "best_of": "--max-concurrency",
    "stream": "leave it out",
}

_SHORTER = "a smaller --input-len or --output-len"
_FIXES = {
    **CONNECTION_FIXES,
    FailureKind.HTTP_UNREACHABLE: "start one with `jaxserve serve MODEL`, or give its address with --base-url",
    FailureKind.HTTP_DISCONNECTED: "an https:// --base-url if the server has TLS; or else read the server's log",
    FailureKind.NOT_HTTP: "--server for jaxserve's gRPC port, or --base-url with its HTTP one",
    FailureKind.NOT_GRPC: "--base-url for an HTTP port, or --server with the gRPC one",
    FailureKind.UNKNOWN_MODEL: "another --model",
    FailureKind.NOT_FOUND: "another --base-url, --endpoint or --model",
    FailureKind.BAD_PROMPT: f"{_SHORTER} if the prompt is too long, or else --text or another --endpoint",
    FailureKind.BAD_HTTP_REQUEST: (
        f"--text, --no-ignore-eos or --extra-body, if the server takes less than vLLM does; or {_SHORTER}"
    ),
    FailureKind.OTHER: "jaxserve bench --help",
}

# These are the fixes for flags of `vllm bench serve`, and under "" for an extra argument.
_HINTS = {
    "": "flags alone: jaxserve bench is all of vllm bench serve",
    "--host": "--base-url http://HOST:PORT",
    "--port": "--base-url http://HOST:PORT",
    "--dataset-name": "leave it out for random prompts, or give --prompt-file",
    "--dataset-path": "leave it out for random prompts, or give --prompt-file",
    "--backend": f"leave it out, or give --endpoint {_CHAT_ENDPOINT}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    parser.set_defaults(hints=_HINTS)
    positive: dict[str, Any] = {"metavar": "N", "type": _argument_type(parsers.count)}
    non_negative: dict[str, Any] = {"metavar": "N", "type": _argument_type(parsers.index)}

    server = parser.add_argument_group("server")
    address = server.add_mutually_exclusive_group()
    address.add_argument("--base-url", "--url", metavar="URL", help=f"of an OpenAI API (default: {DEFAULT_URL})")
    address.add_argument("--server", metavar="HOST:PORT", help="jaxserve's gRPC port, in place of HTTP")
    server.add_argument("--endpoint", choices=["/v1/completions", _CHAT_ENDPOINT], help="default: chat for messages")
    server.add_argument("--model", metavar="NAME", help="default: the first that the server lists")
    add_connection_arguments(server)

    add = parser.add_argument_group("requests").add_argument
    add(
        "--input-len",
        "--random-input-len",
        help=f"random tokens in each prompt (default: {DEFAULT_LENGTH})",
        **positive,
    )
    add("--prefix-len", "--random-prefix-len", help="tokens before those, which all prompts share", **non_negative)
    add("--text", action="store_true", help="send random words of about a token each, not token ids")
    add("--prompt-file", metavar="FILE", type=Path, help="a prompt on each line, as text or in a .jsonl file")
    add(
        "--output-len",
        "--random-output-len",
        default=DEFAULT_LENGTH,
        help=f"tokens in each reply (default: {DEFAULT_LENGTH})",
        **positive,
    )
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True, help="generate past EOS (default: on)")
    add("--temperature", metavar="T", type=_argument_type(parsers.amount), default=0.0, help="default: 0, greedy")
    add(
        "--extra-body",
        metavar="JSON",
        type=_argument_type(parsers.json_object),
        default={},
        help="more request fields; null drops one",
    )

    add = parser.add_argument_group("load").add_argument
    add("--num-prompts", help="default: all of the file, or else 4 times the concurrency and at least 32", **positive)
    add(
        "--max-concurrency",
        "--concurrency",
        help=f"requests open at once (default: {DEFAULT_CONCURRENCY}, or no limit with a rate)",
        **positive,
    )
    add("--request-rate", metavar="R", type=_argument_type(parsers.rate), help="requests a second, at Poisson times")
    add(
        "--num-warmups",
        default=1,
        help="requests before the run, which also cache the prefix (default: 1)",
        **non_negative,
    )
    add("--seed", help="default: a new one, so that no prompt is in the server's prefix cache", **non_negative)
    add(
        "--timeout",
        metavar="SECONDS",
        type=_argument_type(parsers.duration),
        default=600,
        help="for each request (default: 600)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _argument_type(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    """Adapts one of the config's value parsers to argparse."""

    def convert(word: str) -> Any:
        try:
            return parse(word)
        except parsers.BadValue as expected:
            raise argparse.ArgumentTypeError(f"{word!r} is not {expected}") from None

    return convert


def run(arguments: argparse.Namespace) -> int:
    allow_many_open_files()
    for name, fix in _RESERVED_FIELDS.items():
        if name in arguments.extra_body:
            raise StartupError(f"--extra-body sets {name}, which would make the figures wrong", fix)
    if arguments.seed is None:
        arguments.seed = random.randrange(2**31)
    if not arguments.max_concurrency and not arguments.request_rate:
        arguments.max_concurrency = DEFAULT_CONCURRENCY

    if arguments.prompt_file:
        warmup_prompts, measured_prompts = _prompts_from_file(arguments)
    else:
        warmup_prompts, measured_prompts = _random_prompts(arguments)
    if arguments.server and arguments.endpoint == _CHAT_ENDPOINT:  # gRPC has no endpoints: the prompt's type decides.
        measured_prompts = [prompts.as_chat(prompt) for prompt in measured_prompts]

    try:
        summary = asyncio.run(_benchmark(arguments, warmup_prompts, measured_prompts))
    except RequestFailed as error:
        raise StartupError(f"the first request failed: {error}", _FIXES[error.kind]) from None
    print(json.dumps(summary, indent=1) if arguments.json else report.table(summary))
    return 1 if summary["failed"] else 0


def _random_prompts(arguments: argparse.Namespace) -> tuple[list[BenchPrompt], list[BenchPrompt]]:
    """Returns the warm-up prompts and the measured ones. They share only the prefix."""
    concurrency = arguments.max_concurrency or 0
    num_measured = arguments.num_prompts or max(32, 4 * concurrency)
    num_warmups = arguments.num_warmups
    all_prompts = prompts.random_prompts(
        count=num_warmups + num_measured,
        length=arguments.input_len or DEFAULT_LENGTH,
        prefix_len=arguments.prefix_len or 0,
        rng=random.Random(arguments.seed),
        text=arguments.text or arguments.endpoint == _CHAT_ENDPOINT,
    )
    return all_prompts[:num_warmups], all_prompts[num_warmups:]


def _prompts_from_file(arguments: argparse.Namespace) -> tuple[list[BenchPrompt], list[BenchPrompt]]:
    """Returns the warm-up prompts and the measured ones. The former are random, so they cache none of the file."""
    if arguments.input_len or arguments.prefix_len or arguments.text:
        problem = "--input-len, --prefix-len and --text make up prompts, but --prompt-file has them"
        raise StartupError(problem, "give one")
    file_prompts = prompts.read(arguments.prompt_file, _warn)
    if not arguments.endpoint and any(map(prompts.is_chat, file_prompts)):
        arguments.endpoint = _CHAT_ENDPOINT
    num_in_file = len(file_prompts)
    num_measured = arguments.num_prompts or num_in_file
    if num_measured > num_in_file:
        _warn(f"the file's {num_in_file} prompts are sent again, so the server may have them in its prefix cache")
    measured_prompts = [file_prompts[index % num_in_file] for index in range(num_measured)]
    rng = random.Random(arguments.seed)
    warmup_prompts = prompts.random_prompts(arguments.num_warmups, _WARMUP_INPUT_LEN, 0, rng, text=True)
    return warmup_prompts, measured_prompts


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


async def _benchmark(
    arguments: argparse.Namespace, warmup_prompts: list[BenchPrompt], measured_prompts: list[BenchPrompt]
) -> dict[str, Any]:
    """Connects, warms up and measures, and returns the settings and the results."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(min(arguments.timeout, _CONNECT_SECONDS)):
                model, send = await stack.enter_async_context(_connect(arguments))
        except TimeoutError:
            raise RequestFailed("the server does not say which models it has") from None
        await _warm_up(arguments, send, warmup_prompts)
        _announce(arguments, model, len(measured_prompts))
        timings = await _measure(arguments, send, measured_prompts)
    return {
        "model": model,
        "max_concurrency": arguments.max_concurrency,
        "request_rate": arguments.request_rate,
        "seed": arguments.seed,
        **report.summarise(timings, arguments.output_len),
    }


def _connect(arguments: argparse.Namespace) -> contextlib.AbstractAsyncContextManager[tuple[str, load.Send]]:
    api_key = resolve_api_key(arguments)
    fields = {
        "model": arguments.model,
        "temperature": arguments.temperature,
        "ignore_eos": arguments.ignore_eos or None,
        **arguments.extra_body,
    }
    try:
        if arguments.server:
            client = AsyncClient(arguments.server, api_key=api_key, tls=arguments.tls, ca_file=arguments.ca_file)
            return senders.over_grpc(client, fields)
        base_url = _checked_base_url(arguments.base_url or DEFAULT_URL)
        tls = _tls_context(arguments, base_url)
    except ValueError as error:
        raise StartupError(str(error), "jaxserve bench --help") from None
    return senders.over_http(base_url, fields, chat=arguments.endpoint == _CHAT_ENDPOINT, key=api_key, tls=tls)


def _checked_base_url(text: str) -> str:
    """Returns the URL with a scheme, and ending in /v1."""
    text = text.strip()
    if "://" not in text:
        text = f"http://{text}"
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or "@" in url.netloc:
        raise StartupError("--base-url is not the plain address of an HTTP server", f"one like {DEFAULT_URL}")
    path = url.path.rstrip("/")
    if path.endswith("/completions"):
        raise StartupError("--base-url ends in a route", "its part before /v1, and --endpoint for the route")
    return f"{url.scheme}://{url.netloc}{path.removesuffix('/v1')}/v1"


def _tls_context(arguments: argparse.Namespace, base_url: str) -> ssl.SSLContext | None:
    """Returns a context that trusts --ca-file, or None for the usual authorities."""
    if (arguments.tls or arguments.ca_file) and not base_url.startswith("https"):
        raise StartupError(f"--tls or --ca-file is given, but {base_url} has no TLS", "an https:// URL, or --server")
    if not arguments.ca_file:
        return None
    try:
        return ssl.create_default_context(cafile=arguments.ca_file)
    except OSError as error:
        raise StartupError(f"--ca-file {arguments.ca_file} cannot be read: {error}", "a PEM certificate") from None


async def _warm_up(arguments: argparse.Namespace, send: load.Send, warmup_prompts: list[BenchPrompt]) -> None:
    """Sends the warm-up requests one at a time, and raises RequestFailed for the first that fails."""
    output_len = min(arguments.output_len, _WARMUP_OUTPUT_LEN)
    if arguments.extra_body.get("min_tokens"):  # A max_tokens below min_tokens would be refused.
        output_len = arguments.output_len
    for prompt in warmup_prompts:
        [timing] = await load.run(send, [prompt], output_len, timeout=arguments.timeout)
        if timing.error:
            raise RequestFailed(timing.error, timing.error_kind)


def _announce(arguments: argparse.Namespace, model: str, num_requests: int) -> None:
    parts = [f"{num_requests} requests to {model!r}"]
    if arguments.request_rate:
        parts.append(f"{arguments.request_rate:g} a second")
    if arguments.max_concurrency:
        parts.append(f"at most {arguments.max_concurrency} at once")
    parts.append(f"seed {arguments.seed}")
    print(", ".join(parts), file=sys.stderr)


async def _measure(
    arguments: argparse.Namespace, send: load.Send, measured_prompts: list[BenchPrompt]
) -> list[load.Timing]:
    """Sends the measured requests, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    with progress:
        task = progress.add_task("requests", total=len(measured_prompts))
        return await load.run(
            send,
            measured_prompts,
            arguments.output_len,
            timeout=arguments.timeout,
            concurrency=arguments.max_concurrency,
            rate=arguments.request_rate,
            seed=arguments.seed,
            on_end=lambda: progress.advance(task),
        )
