"""Measures the tokens a second and the delays of a running server, ours or any with OpenAI's API."""

import argparse
import asyncio
import contextlib
import itertools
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
from jaxserve.config import parsers
from jaxserve.config.settings import key_from_environment
from jaxserve.errors import StartupError
from jaxserve.open_files import allow_many_open_files
from jaxserve_client import AsyncClient

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_LENGTH = 128
_CHAT = "/v1/chat/completions"
_OWN_FIELDS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "--output-len"),
    **dict.fromkeys(("prompt", "messages"), "--prompt-file"),
    **dict.fromkeys(("n", "best_of"), "--max-concurrency"),
    "stream": "leave it out",
}
_FIXES = {
    "ertificate": "--ca-file, with the server's certificate",
    "API key": "the server's key, in --api-key",
    "HTTP 401": "the server's key, in --api-key",
    "is starting": "wait until it is ready",
    "does not speak HTTP": "--server for jaxserve's gRPC port, or --base-url with its HTTP one",
    "does not speak gRPC": "--base-url for an HTTP port, or --server with the gRPC one",
    "Cannot connect": "start one with `jaxserve serve MODEL`, or give its address with --base-url",
    "is unavailable": "start one with `jaxserve serve MODEL`, or give its gRPC port with --server",
    "does not exist": "another --model",
    "context": "a smaller --input-len or --output-len",
    "HTTP 404": "another --base-url, --endpoint or --model",
    "HTTP 4": "--text, --no-ignore-eos or --extra-body, if the server takes less than vLLM does",
}
_VLLM_HABITS = {
    "": "flags alone: jaxserve bench is all of vllm bench serve",
    **dict.fromkeys(("--host", "--port"), "--base-url http://HOST:PORT"),
    **dict.fromkeys(("--dataset-name", "--dataset-path"), "leave it out for random prompts, or give --prompt-file"),
    "--backend": f"leave it out, or give --endpoint {_CHAT}",
}


def _typed(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    def checked(word: str) -> Any:
        try:
            return parse(word)
        except parsers.BadValue as expected:
            raise argparse.ArgumentTypeError(f"{word!r} is not {expected}") from None

    return checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    parser.set_defaults(hints=_VLLM_HABITS)
    count: dict[str, Any] = {"metavar": "N", "type": _typed(parsers.count)}
    index: dict[str, Any] = {"metavar": "N", "type": _typed(parsers.index)}
    server = parser.add_argument_group("server")
    door = server.add_mutually_exclusive_group()
    door.add_argument("--base-url", "--url", metavar="URL", help=f"of an OpenAI API (default: {DEFAULT_URL})")
    door.add_argument("--server", metavar="HOST:PORT", help="jaxserve's gRPC port, in place of HTTP")
    server.add_argument("--endpoint", choices=["/v1/completions", _CHAT], help="default: chat for messages")
    server.add_argument("--model", metavar="NAME", help="default: the first that the server lists")
    server.add_argument("--api-key", metavar="KEY", help="default: JAXSERVE_API_KEY or VLLM_API_KEY")
    server.add_argument("--tls", action="store_true", help="for gRPC: trust the usual authorities")
    server.add_argument("--ca-file", metavar="FILE", help="trust this PEM certificate")

    add = parser.add_argument_group("requests").add_argument
    add("--input-len", "--random-input-len", help=f"random tokens in each prompt (default: {DEFAULT_LENGTH})", **count)
    add("--prefix-len", "--random-prefix-len", help="more before them, which all prompts share", **index)
    add("--text", action="store_true", help="send random words of about a token each, not token ids")
    add("--prompt-file", metavar="FILE", type=Path, help="a prompt on each line, as text or in a .jsonl file")
    add(
        "--output-len",
        "--random-output-len",
        default=DEFAULT_LENGTH,
        help="tokens in each reply (default: 128)",
        **count,
    )
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="go on past an end token (default: on)",
    )
    add("--temperature", metavar="T", type=_typed(parsers.amount), default=0.0, help="default: 0, which is greedy")
    add(
        "--extra-body", metavar="JSON", type=_typed(parsers.json_object), default={}, help="more fields; null drops one"
    )

    add = parser.add_argument_group("load").add_argument
    add("--num-prompts", help="default: all of the file, or else 32, or 4 for each of the concurrency", **count)
    add("--max-concurrency", "--concurrency", help="requests open at once (default: 16, or with a rate any)", **count)
    add("--request-rate", metavar="R", type=_typed(parsers.rate), help="requests a second, at Poisson times")
    add("--num-warmups", default=1, help="requests before the run, which also cache the prefix (default: 1)", **index)
    add("--seed", help="default: a new one, so that no prompt is in the server's cache", **index)
    add("--timeout", metavar="SECONDS", type=_typed(parsers.duration), default=600, help="for a request (default: 600)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    allow_many_open_files()
    for name in _OWN_FIELDS.keys() & arguments.extra_body.keys():
        raise StartupError(f"--extra-body sets {name}, which would make the figures wrong", _OWN_FIELDS[name])
    arguments.seed = random.randrange(2**31) if arguments.seed is None else arguments.seed
    arguments.max_concurrency = arguments.max_concurrency or (None if arguments.request_rate else 16)
    try:
        summary = asyncio.run(_measure(arguments, *_prompts(arguments)))
    except load.RequestFailed as error:
        fix = next((fix for sign, fix in _FIXES.items() if sign in str(error)), "jaxserve bench --help")
        raise StartupError(f"the first request failed: {error}", fix) from None
    print(json.dumps(summary, indent=1) if arguments.json else report.table(summary))
    return 1 if summary["failed"] else 0


def _prompts(arguments: argparse.Namespace) -> tuple[list[prompts.Prompt], list[prompts.Prompt]]:
    """Those to warm up with, which are none of the others, and those to measure."""
    rng, warmups, count = random.Random(arguments.seed), arguments.num_warmups, arguments.num_prompts
    if not arguments.prompt_file:
        count = count or max(32, 4 * (arguments.max_concurrency or 0))
        text = arguments.text or arguments.endpoint == _CHAT
        length, prefix = arguments.input_len or DEFAULT_LENGTH, arguments.prefix_len or 0
        made = prompts.made_up(warmups + count, length, prefix, rng, text=text)
        return made[:warmups], made[warmups:]
    if arguments.input_len or arguments.prefix_len or arguments.text:
        raise StartupError(
            "--input-len, --prefix-len and --text make up prompts, but --prompt-file has them", "give one"
        )
    given = prompts.read(arguments.prompt_file, _warn)
    if count and count > len(given):
        _warn(f"the file's {len(given)} prompts are sent again, so the server may have them in its prefix cache")
    arguments.endpoint = arguments.endpoint or (_CHAT if any(map(prompts.is_chat, given)) else None)
    measured = itertools.islice(itertools.cycle(given), count or len(given))
    return prompts.made_up(warmups, 8, 0, rng, text=True), [*measured]


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _connect(arguments: argparse.Namespace) -> contextlib.AbstractAsyncContextManager[tuple[str, load.Send]]:
    key = next(iter(key_from_environment()), None) if arguments.api_key is None else arguments.api_key.strip()
    fields = {
        "model": arguments.model,
        "temperature": arguments.temperature,
        "ignore_eos": arguments.ignore_eos or None,
    }
    fields |= arguments.extra_body
    try:
        if arguments.server:
            client = AsyncClient(arguments.server, api_key=key, tls=arguments.tls, ca_file=arguments.ca_file)
            return senders.over_grpc(client, fields)
        root = _root(arguments.base_url or DEFAULT_URL)
        if (arguments.tls or arguments.ca_file) and not root.startswith("https"):
            raise StartupError(f"--tls or --ca-file is given, but {root} has no TLS", "an https:// URL, or --server")
        tls = ssl.create_default_context(cafile=arguments.ca_file) if arguments.ca_file else None
    except OSError as error:
        raise StartupError(f"--ca-file {arguments.ca_file} cannot be read: {error}", "a PEM certificate") from None
    except ValueError as error:
        raise StartupError(str(error), "jaxserve bench --help") from None
    return senders.over_http(root, fields, chat=arguments.endpoint == _CHAT, key=key, tls=tls)


def _root(given: str) -> str:
    url = urlsplit(given.strip() if "://" in given else f"http://{given.strip()}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or "@" in url.netloc:
        raise StartupError("--base-url is not the plain address of an HTTP server", f"one like {DEFAULT_URL}")
    path = url.path.rstrip("/")
    if path.endswith("/completions"):
        raise StartupError("--base-url ends in a route", "its part before /v1, and --endpoint for the route")
    return f"{url.scheme}://{url.netloc}{path.removesuffix('/v1')}/v1"


async def _measure(
    arguments: argparse.Namespace, warmups: list[prompts.Prompt], measured: list[prompts.Prompt]
) -> dict[str, Any]:
    output, concurrency, rate = arguments.output_len, arguments.max_concurrency, arguments.request_rate
    if arguments.server and arguments.endpoint == _CHAT:
        measured = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in measured]
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(min(arguments.timeout, 20)):
                model, send = await stack.enter_async_context(_connect(arguments))
        except TimeoutError:
            raise load.RequestFailed("the server does not say which models it has") from None
        for prompt in warmups:
            length = output if arguments.extra_body.get("min_tokens") else min(output, 4)
            [timing] = await load.run(send, [prompt], length, timeout=arguments.timeout)
            if timing.error:
                raise load.RequestFailed(timing.error)
        pace = filter(None, [rate and f"{rate:g} a second", concurrency and f"at most {concurrency} at once"])
        print(f"{len(measured)} requests to {model!r}, {', '.join(pace)}, seed {arguments.seed}", file=sys.stderr)
        columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
        with Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        ) as bar:
            task = bar.add_task("requests", total=len(measured))
            pacing = {"concurrency": concurrency, "rate": rate, "seed": arguments.seed, "timeout": arguments.timeout}
            timings = await load.run(send, measured, output, on_end=lambda: bar.advance(task), **pacing)
    settings = {"model": model, "max_concurrency": concurrency, "request_rate": rate, "seed": arguments.seed}
    return settings | report.summarise(timings, output)
