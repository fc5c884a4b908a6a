"""Measures the front end on replies with reasoning and a tool call: tokens a second in each API, and the parser's cost.

The set-up is that of front_end.py. The stand-in device recites one reply, in Qwen3.5's format.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
import front_end
import light_grpc
import stand_in
from launch import BenchmarkServer, launched, print_header, print_row, spread

from jaxserve.bench.load import Timing
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import ServedModel, open_model
from jaxserve.open_files import allow_many_open_files
from jaxserve.parsers.reasoning import HARMONY, THINK
from jaxserve.parsers.reply_parser import ReplyParser
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.tools.call_format import CallFormat, ToolCallSettings
from jaxserve.parsers.tools.registry import FAMILIES
from jaxserve_client import wire
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import checked_chat, checked_request
from jaxserve_client.tools import checked_tools

TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>assistant\n<think>\n"
CHAT = [{"role": "user", "content": "Write the file."}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
FUNCTION = {"name": "write", "parameters": SCHEMA}
REQUEST = checked_request([checked_chat(CHAT)], {"tools": [{"function": FUNCTION}]})
# For each API: its route, its request, and what only a stream with a whole call has.
HTTP_APIS = {
    "chat": (
        "chat/completions",
        {"messages": CHAT, "tools": [{"function": FUNCTION}]},
        b'"finish_reason":"tool_calls"',
    ),
    "Responses": ("responses", {"input": CHAT, "tools": [FUNCTION]}, b"response.function_call_arguments.done"),
    "Messages": (
        "messages",
        {"messages": CHAT, "tools": [{"name": "write", "input_schema": SCHEMA}]},
        b'"stop_reason":"tool_use"',
    ),
}

_SENTENCE = "The user wants a file, so I should check that the path is right, and then write it.\n"
_CODE = 'def greet(name: str) -> str:\n    if len(name) < 2:\n        return "?"\n    return f"Hello, {name}!"\n\n'


def write_reply(call_format: CallFormat, repeats: int) -> str:
    """Returns a reply that is about a third reasoning, and otherwise one call with code in it."""
    call = ToolCall("", "write", json.dumps({"path": "greet.py", "text": _CODE * repeats}))
    if call_format.family == "openai":
        return f"{HARMONY.start}{_SENTENCE * repeats}<|end|><|start|>assistant{call_format.write([call])}"
    return f"{_SENTENCE * repeats}</think>\n\n{call_format.write([call])}"


def measure_parsers(model: ServedModel) -> None:
    repeats = (17, 170, 1700)
    print_header("format", "µs a token, of about 1,000", "of 10,000", "of 100,000")
    tools = dict(enumerate(checked_tools("tools", [{"function": FUNCTION}])))
    for name, family in FAMILIES.items():
        reasoning = HARMONY if name == "openai" else THINK
        settings = ReplySettings(None, ToolCallSettings(family.default, tools), reasoning, "open")
        costs = []
        for count in repeats:
            tokens = model.tokenizer.encode(write_reply(family.default, count), False)
            pieces = [model.tokenizer.pieces[token].decode() for token in tokens]
            costs.append(min(_seconds_to_parse(settings, pieces) for _ in range(5)) / len(pieces))
        print_row(name, *(f"{1e6 * cost:.1f}" for cost in costs))


def _seconds_to_parse(settings: ReplySettings, pieces: list[str]) -> float:
    began = time.perf_counter()
    parser = ReplyParser(settings)
    for piece in pieces:
        parser.push(piece)
        parser.output.take_reasoning()
        parser.output.take_text()
        parser.output.take_calls()
    assert parser.output.num_calls == 1
    return time.perf_counter() - began


async def over_http(session: aiohttp.ClientSession, server: BenchmarkServer, api: str) -> int:
    """Reads one stream, and returns its number of events."""
    route, body, proof = HTTP_APIS[api]
    async with session.post(f"{server.url}/v1/{route}", json=body | {"stream": True}) as response:
        data = await response.read()
    assert proof in data, data[-400:]
    return data.count(b"\n\n")


async def over_grpc(connection: light_grpc.Connection) -> int:
    timing = Timing(sent=time.perf_counter())
    await connection.call(wire.encode_request(REQUEST), timing)
    return len(timing.arrivals)


async def measure_api(
    server: BenchmarkServer, name: str, read_stream: Callable[[], Awaitable[int]], rounds: int
) -> None:
    rates, sizes, loads = [], [], []
    for _ in range(rounds):
        cpu_before = await server.total("process_cpu_seconds_total")
        tokens_before = await server.total("vllm:generation_tokens_total")
        start_time = time.monotonic()
        num_events = await asyncio.gather(*(read_stream() for _ in range(front_end.STREAMS)))
        num_tokens = await server.total("vllm:generation_tokens_total") - tokens_before
        seconds = time.monotonic() - start_time
        cpu_seconds = await server.total("process_cpu_seconds_total") - cpu_before
        rates.append(num_tokens / seconds)
        sizes.append(num_tokens / sum(num_events))
        loads.append(100 * cpu_seconds / seconds)
    print_row(name, spread(rates), spread(sizes, 1), spread(loads))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    allow_many_open_files()
    front_end_core, shared_core, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        model = open_model(Config(model=str(folder), load_format="dummy"))
        measure_parsers(model)

        prompt = model.encode(REQUEST.prompts[0], REQUEST.options)
        reply = model.tokenizer.encode(write_reply(FAMILIES["qwen3_coder"].default, 17), False)
        print(f"\nA reply has {len(reply)} tokens.\n")
        env = {
            "PYTHONPATH": f"{folder}:{Path(__file__).parent}",
            stand_in.STEP_VARIABLE: str(front_end.STEP_SECONDS),
            stand_in.SCRIPT_VARIABLE: json.dumps([*prompt, *reply, min(model.eos_ids)]),
        }
        async with launched([str(folder), *front_end.FLAGS, "--tool-call-parser=qwen3_coder"], env=env) as server:
            await asyncio.sleep(5)  # The standby engine imports JAX.
            front_end.pin(server.pid, front_end_core)
            front_end.pin(await server.engine_pid(1), shared_core)
            front_end.pin(os.getpid(), shared_core)
            print_header("API", "tokens/s", "tokens an event", "core busy, %")
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                for api in HTTP_APIS:
                    await measure_api(server, api, partial(over_http, session, server, api), args.rounds)
            async with light_grpc.connect(server.address) as (connection, _):
                await measure_api(server, "gRPC", partial(over_grpc, connection), args.rounds)


if __name__ == "__main__":
    asyncio.run(main())
