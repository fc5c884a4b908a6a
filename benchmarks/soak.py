"""Sends requests through both APIs while it drops connections and injects the faults of soak_faults.py.

One round has many short requests, and a second has a few long structured replies. A third has two replicas and a host
cache, with the faults of soak_copy_faults.py.

Every reply is compared with what the same request got in an undisturbed run, in float32. It fails if a request is lost
or wrong, if a page stays in use, or if the front end's memory grows. Arguments that it does not know go to the server.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import soak_copy_faults
from launch import BenchmarkServer, launched
from soak_copy_faults import CopyFaults
from soak_faults import OPEN_FILES, Faults

from jaxserve import JaxserveError
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import ServedModel, open_model

TINY = Path(__file__).parents[1] / "tests" / "checkpoints" / "llama3-tiny"
FLAGS = ["--dtype=float32", "--max-num-seqs=8", "--max-num-batched-tokens=16", "--step-timeout=10"]
HOST_CACHE_TOKENS = 8000  # These are so few that entries are replaced all the time.
LONG_CONTEXT = 4608
LONG_CHARACTERS = 50_000
MAX_MEMORY_GROWTH = 1.1  # The front end may grow by this factor, from the second quarter of a round to the last.
REFERENCE_BATCH = 50  # This many requests are sent at once to get their reference replies.
APIS = ("http", "grpc", "sse")  # "http" is not streamed.

Request = dict[str, Any]  # The fields that both APIs take.
Reply = dict[int, tuple[list[int], str]]  # Each choice's tokens and text.


class Round(NamedTuple):
    name: str
    requests: list[Request]  # Clients pick from these at random.
    num_requests: int
    num_kills: int
    num_clients: int
    disconnect_share: float  # The share of requests whose client may disconnect early.
    num_pages: int  # These are so few that requests are preempted.
    context: int | None = None
    host_cache_bytes: int = 0  # With these come two replicas.


def make_long_requests(model: ServedModel) -> list[Request]:
    """Returns a request whose bias fills a JSON string with the longest plain token. It ends within the context."""
    texts = {token: piece.decode(errors="replace") for token, piece in model.tokenizer.pieces.items()}
    plain_tokens = [token for token, text in texts.items() if re.fullmatch(r'[^"\\<\x00-\x1f\ufffd]+', text)]
    longest = max(plain_tokens, key=lambda token: len(texts[token]))
    max_length = min(LONG_CHARACTERS, len(texts[longest]) * (LONG_CONTEXT - 200))
    request = {
        "prompt": [5, 6, 7],
        "max_tokens": LONG_CONTEXT - 100,
        "guided_json": {"type": "string", "maxLength": max_length},
        "logit_bias": {longest: 100},
        "temperature": 0,
    }
    return [request]


def make_short_requests(rng: random.Random, count: int, vocab_size: int) -> list[Request]:
    """Returns requests with mixed sampling options, of which about half share a prefix with others."""
    prefixes = [rng.choices(range(vocab_size), k=length) for length in (0, 0, 20, 70)]
    samplings = [
        {"temperature": 0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.7, "top_k": 20, "n": 2},
        {"temperature": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 4},
        {"temperature": 0, "presence_penalty": 1.0, "logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 1.0, "stop": ["e ", "in"]},
        {"temperature": 1.0, "guided_json": {"type": "array", "items": {"type": "integer"}, "minItems": 30}},
    ]
    requests = []
    for seed in range(count):
        prefix = rng.choice(prefixes)
        suffix = rng.choices(range(vocab_size), k=rng.randint(1, 60))
        max_tokens = rng.randint(4, 64)
        sampling = rng.choice(samplings)
        requests.append({"prompt": prefix + suffix, "seed": seed, "max_tokens": max_tokens, **sampling})
    return requests


def append_chunk(reply: Reply, index: int, tokens: list[int], text: str) -> None:
    old_tokens, old_text = reply.get(index, ([], ""))
    reply[index] = (old_tokens + tokens, old_text + text)


def count_tokens(reply: Reply) -> int:
    return sum(len(tokens) for tokens, _ in reply.values())


def is_prefix(reply: Reply, reference: Reply) -> bool:
    """Returns whether each choice's tokens so far are the first of the reference's."""
    for index, (tokens, _) in reply.items():
        reference_tokens, _ = reference[index]
        if tokens != reference_tokens[: len(tokens)]:
            return False
    return True


class ApiClient:
    """Sends requests to one server through any of its APIs."""

    def __init__(self, server: BenchmarkServer, http: aiohttp.ClientSession) -> None:
        self._grpc = server.client
        self._url = server.url
        self._http = http

    async def generate(self, request: Request, api: str, reply: Reply) -> None:
        """Fills `reply` as its chunks arrive, so that a caller who disconnects can check what it had."""
        schema = request.get("guided_json")
        if schema:  # A schema that is new to the server needs the grammar compiler.
            request = request | {"guided_json": schema | {"title": uuid.uuid4().hex}}
        if api == "grpc":
            await self._over_grpc(request, reply)
        else:
            await self._over_http(request, reply, stream=api == "sse")

    async def _over_grpc(self, request: Request, reply: Reply) -> None:
        async with aclosing(self._grpc.stream(**request)) as chunks:
            async for chunk in chunks:
                append_chunk(reply, chunk.index, chunk.token_ids, chunk.text)

    async def _over_http(self, request: Request, reply: Reply, *, stream: bool) -> None:
        body = request | {"stream": stream, "return_token_ids": True}
        async with self._http.post(f"{self._url}/v1/completions", json=body, read_bufsize=2**20) as response:
            async for line in response.content:
                data = line.removeprefix(b"data: ")
                if not data.startswith(b"{"):
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise JaxserveError(event["error"]["message"])
                for choice in event["choices"]:
                    append_chunk(reply, choice["index"], choice["token_ids"], choice["text"])


class Soak:
    """Runs one round against one server."""

    def __init__(
        self, server: BenchmarkServer, client: ApiClient, faults: Faults | CopyFaults, plan: Round, rng: random.Random
    ) -> None:
        self._server = server
        self._client = client
        self._faults = faults
        self._plan = plan
        self._rng = rng
        self._references: list[Reply] = [{} for _ in plan.requests]
        self._num_unsent = plan.num_requests
        self._open_replies: dict[int, tuple[Reply, Reply]] = {}  # By client, each with its reference.
        self._results = Counter[str]()
        self._memory_samples: list[float] = []

    async def run(self) -> bool:
        """Prints the round's results, and returns whether it passed."""
        await self._get_references()
        began = time.perf_counter()
        clients = [self._run_client(client_id) for client_id in range(self._plan.num_clients)]
        await asyncio.gather(self._inject_faults(), *clients)
        seconds = time.perf_counter() - began
        await self._disconnect_from_last_engine()
        return await self._check(seconds)

    async def _get_references(self) -> None:
        requests = self._plan.requests
        for start in range(0, len(requests), REFERENCE_BATCH):
            batch = slice(start, start + REFERENCE_BATCH)
            pairs = zip(requests[batch], self._references[batch], strict=True)
            await asyncio.gather(*(self._client.generate(request, "grpc", reference) for request, reference in pairs))

    async def _run_client(self, client_id: int) -> None:
        """Sends more requests than planned if the faults need longer, so that every fault meets open streams."""
        while self._num_unsent > 0 or self._faults.num_injected < self._plan.num_kills:
            self._num_unsent -= 1
            api = APIS[self._num_unsent % len(APIS)]
            index = self._rng.randrange(len(self._plan.requests))
            await self._faults.port_is_free.wait()
            reply: Reply = {}
            reference = self._references[index]
            self._open_replies[client_id] = (reply, reference)
            result = await self._send(self._plan.requests[index], api, reply, reference)
            del self._open_replies[client_id]
            self._results[result] += 1
            if self._results.total() % 10 == 0 and self._faults.port_is_free.is_set():
                self._memory_samples.append(await self._server.total("process_resident_memory_bytes"))

    async def _send(self, request: Request, api: str, reply: Reply, reference: Reply) -> str:
        """Sends a request, and returns its result: "right", "wrong", "lost" or "disconnected"."""
        may_disconnect = self._rng.random() < self._plan.disconnect_share
        timeout = self._rng.expovariate(3) if may_disconnect else 600
        try:
            await asyncio.wait_for(self._client.generate(request, api, reply), timeout)
        except TimeoutError:
            if not may_disconnect:
                return "lost"
            return "disconnected" if is_prefix(reply, reference) else "wrong"
        except (JaxserveError, aiohttp.ClientError) as error:
            print(f"lost: {error}", file=sys.stderr)
            return "lost"
        return "right" if reply == reference else "wrong"

    async def _inject_faults(self) -> None:
        """Spreads the faults over the first nine tenths of the requests."""
        plan = self._plan
        while (num_done := self._faults.num_injected) < plan.num_kills:
            due_at = 0.9 * plan.num_requests * (num_done + self._rng.random()) / plan.num_kills
            await asyncio.sleep(self._rng.uniform(0, 0.2))
            while self._progress() < due_at:
                await asyncio.sleep(0.01)
            await self._faults.inject(most=plan.num_kills - num_done)

    def _progress(self) -> float:
        """Counts the requests that have ended, and the open ones by their share of tokens."""
        shares = [count_tokens(reply) / count_tokens(reference) for reply, reference in self._open_replies.values()]
        return self._results.total() + sum(shares)

    async def _disconnect_from_last_engine(self) -> None:
        """Gives the last engine its share of clients that disconnect, since a new engine has no pages to leak."""
        requests = self._plan.requests[: self._plan.num_clients]
        streams = [self._client.generate(request, "sse", {}) for request in requests]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*streams), 0.2)
        await asyncio.sleep(2)

    async def _check(self, seconds: float) -> bool:
        plan = self._plan
        results = self._results
        kv_usage = await self._server.total("vllm:kv_cache_usage_perc")
        num_running = await self._server.total("vllm:num_requests_running")
        num_crashes = await self._server.total("jaxserve:engine_deaths_total")
        num_preemptions = await self._server.total("vllm:num_preemptions_total")
        print(f"{results.total()} {plan.name} requests in {seconds:.0f} s, with {num_crashes:.0f} engines killed")
        print(
            f"right {results['right']}, left by their clients {results['disconnected']}, "
            f"lost {results['lost']}, wrong {results['wrong']}"
        )
        print(f"preempted {num_preemptions:.0f}, KV in use at the end {kv_usage:.0%}")
        crashed_as_planned = num_crashes == plan.num_kills
        if not crashed_as_planned:
            print(self._server.log[-20_000:], file=sys.stderr)
        is_steady = memory_is_steady(self._memory_samples)
        all_right = not results["lost"] and not results["wrong"]
        is_idle = not kv_usage and not num_running
        return is_steady and all_right and is_idle and crashed_as_planned


def memory_is_steady(samples: list[float]) -> bool:
    quarter = len(samples) // 4
    if not quarter:  # The round had too few requests to tell.
        return True
    early = statistics.median(samples[quarter : 2 * quarter])
    late = statistics.median(samples[-quarter:])
    print(f"the front end's memory: {early / 2**20:.1f} MiB in the second quarter, {late / 2**20:.1f} in the last")
    return late < MAX_MEMORY_GROWTH * early


async def run_round(plan: Round, model: Path, flags: list[str], rng: random.Random) -> bool:
    """Runs a round on a new server. That gets a copy of the checkpoint, which the faults replace and remove."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = shutil.copytree(model, Path(scratch, "model"))
        if plan.context:
            config = json.loads((checkpoint / "config.json").read_text())
            (checkpoint / "config.json").write_text(json.dumps(config | {"max_position_embeddings": plan.context}))
        arguments = [str(checkpoint), *FLAGS, f"--num-gpu-blocks-override={plan.num_pages}", *flags]
        async with (
            launched(arguments, open_files=OPEN_FILES) as server,
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        ):
            soak = Soak(server, ApiClient(server, http), Faults(server, checkpoint), plan, rng)
            return await soak.run()


async def run_replica_round(plan: Round, model: Path, flags: list[str], rng: random.Random) -> bool:
    """Runs a round on a new server with two replicas and a host cache, and then kills the server."""
    arguments = [str(model), *FLAGS, f"--num-gpu-blocks-override={plan.num_pages}", "--max-model-len=256"]
    arguments += [f"-dp={soak_copy_faults.NUM_REPLICAS}", f"--kv-offloading-size={plan.host_cache_bytes / 2**30}"]
    shared_bytes = soak_copy_faults.shared_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        async with (
            launched(
                [*arguments, "--step-timeout=4", *flags], env=soak_copy_faults.environment(Path(scratch))
            ) as server,
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        ):
            faults = CopyFaults(server, Path(scratch))
            passed = await Soak(server, ApiClient(server, http), faults, plan, rng).run()
            return await faults.check_end(shared_bytes, plan.host_cache_bytes) and passed


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=str(TINY))
    defaults = {"requests": 2000, "kills": 20, "clients": 16, "long-requests": 8, "long-kills": 7, "seed": 0}
    defaults |= {"replica-requests": 2000, "replica-kills": 200}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, flags = parser.parse_known_args()
    rng = random.Random(args.seed)
    model = open_model(Config(model=args.model))
    num_distinct = min(max(args.requests, args.replica_requests) // 4, 300)
    short_round = Round(
        name="short",
        requests=make_short_requests(rng, num_distinct, model.model_config.spec.vocab_size),
        num_requests=args.requests,
        num_kills=args.kills,
        num_clients=args.clients,
        disconnect_share=0.1,
        num_pages=40,
    )
    long_round = Round(
        name="long",
        requests=make_long_requests(model),
        num_requests=args.long_requests,
        num_kills=args.long_kills,
        num_clients=2,
        disconnect_share=0,
        num_pages=480,
        context=LONG_CONTEXT,
    )
    token_bytes = sum(2 * 4 * each.num_kv_heads * each.head_dim for each in model.model_config.spec.attention_layers())
    replica_round = short_round._replace(
        name="replicated",
        num_requests=args.replica_requests,
        num_kills=args.replica_kills,
        host_cache_bytes=HOST_CACHE_TOKENS * token_bytes,
    )
    plans = [plan for plan in (short_round, long_round) if plan.num_requests]
    passed = [await run_round(plan, model.folder, flags, rng) for plan in plans]
    if replica_round.num_requests:
        passed.append(await run_replica_round(replica_round, model.folder, flags, rng))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
