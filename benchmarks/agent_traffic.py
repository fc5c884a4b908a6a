"""Replays multi-turn agent traffic on a hybrid and on a pure attention model, and compares their prefix cache hits.

It runs twice: through real servers with tiny models, and through the real scheduler with the pools that `jaxserve plan`
gives a 27B model on an H100, where memory is short. The models' replies are noise, which the cache does not mind.
"""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from launch import BenchmarkServer, launched, print_header, print_row

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import Step, StepOutput
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve.planning.limits import Limits
from jaxserve.planning.plan import make_plan
from jaxserve_sharding.gpus import GPUS

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"
VOCAB = range(10, 500)
ASSISTANT = [1, 2, 3]
THINK = [4, 5]  # Qwen3.5's generation prompt ends with "<think>\n".
SYSTEM_PROMPT_LENGTHS = (1000, 2000, 4000)
TASKS_PER_AGENT = 2
USER_MESSAGES_PER_TASK = 3
MAX_CALLS_PER_MESSAGE = 6


class Backend(Protocol):
    async def generate(self, prompt: list[int], max_tokens: int) -> tuple[list[int], int]:
        """Returns the reply, and the number of the prompt's tokens that came from the prefix cache."""

    async def pause(self, steps: int) -> None: ...


@dataclass
class TokenCounts:
    prompt: int = 0
    cached: int = 0


def random_length(rng: random.Random, median: int) -> int:
    return min(int(median * rng.lognormvariate(0, 0.8)) + 1, 8 * median)


async def run_task(backend: Backend, rng: random.Random, counts: TokenCounts) -> None:
    """As in Qwen's chat template, a reply keeps its reasoning until the user's next message, and then loses it."""
    system_length = rng.choice(SYSTEM_PROMPT_LENGTHS)
    history = random.Random(system_length).choices(VOCAB, k=system_length)
    for _ in range(USER_MESSAGES_PER_TASK):
        history += rng.choices(VOCAB, k=random_length(rng, 100))
        with_reasoning = list(history)
        for _ in range(rng.randint(1, MAX_CALLS_PER_MESSAGE)):
            prompt = with_reasoning + ASSISTANT + THINK
            reply, num_cached = await backend.generate(prompt, random_length(rng, 120))
            counts.prompt += len(prompt)
            counts.cached += num_cached

            tool_result = rng.choices(VOCAB, k=random_length(rng, 300))
            with_reasoning = prompt + reply + tool_result
            history += ASSISTANT + reply[len(reply) // 2 :] + tool_result
            await backend.pause(random_length(rng, 50))


async def replay(backend: Backend, num_agents: int, seed: int) -> float:
    """Returns the share of all prompts' tokens that came from the prefix cache."""
    counts = TokenCounts()

    async def run_agent(index: int) -> None:
        rng = random.Random(f"{seed} {index}")
        for _ in range(TASKS_PER_AGENT):
            await run_task(backend, rng, counts)

    await asyncio.gather(*map(run_agent, range(num_agents)))
    return counts.cached / counts.prompt


@dataclass
class ServerBackend:
    server: BenchmarkServer

    async def generate(self, prompt: list[int], max_tokens: int) -> tuple[list[int], int]:
        reply = await self.server.client.generate(prompt, max_tokens=max_tokens, temperature=1, seed=0, ignore_eos=True)
        return list(reply.token_ids), reply.usage.cached_tokens

    async def pause(self, steps: int) -> None:
        await asyncio.sleep(steps / 1000)


class RandomDevice:
    """Takes the place of the pipeline, and samples at random."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._rows_in_flight: deque[int] = deque()

    def launch(self, step: Step) -> None:
        self._rows_in_flight.append(len(step.sample_rows))

    def finish(self, masks: None) -> Callable[[], StepOutput]:
        num_rows = self._rows_in_flight.popleft()
        return lambda: StepOutput(self._rng.choices(VOCAB, k=num_rows), [None] * num_rows, [])


class SchedulerBackend:
    """Its clock is the number of steps."""

    def __init__(self, limits: Limits) -> None:
        self._engine = EngineCore(Scheduler(limits, prefix_caching=True), RandomDevice(), lambda command: None)
        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Queue[int]] = {}
        self._num_cached: dict[int, int] = {}
        self._now = 0
        self._alarms: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def generate(self, prompt: list[int], max_tokens: int) -> tuple[list[int], int]:
        request_id = next(self._request_ids)
        tokens = self._replies[request_id] = asyncio.Queue()
        self._engine.handle(EngineRequest(request_id, prompt, [], max_tokens, frozenset(), SamplingOptions()))
        reply = [await tokens.get() for _ in range(max_tokens)]
        return reply, self._num_cached[request_id]

    async def pause(self, steps: int) -> None:
        await self._alarms[self._now + steps].wait()

    async def replay(self, num_agents: int, seed: int) -> float:
        agents = asyncio.create_task(replay(self, num_agents, seed))
        while not agents.done():
            output = self._engine.step()
            self._num_cached |= output.started
            for request_id, token in zip(output.ids, output.tokens, strict=True):
                self._replies[request_id].put_nowait(token)
            self._now += 1
            self._alarms[self._now].set()
            await asyncio.sleep(0)
        return agents.result()


def edited_copy(name: str, folder: Path, changes: dict[str, Any]) -> Path:
    shutil.copytree(CHECKPOINTS / name, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def limits_on_an_h100(folder: Path) -> Limits:
    config = Config(model=str(folder), quantization="fp8")
    _, limits = make_plan(config, read_model_config(folder, config), GPUS["h100"])
    assert limits
    print(f"{folder.name}: {limits.kv_cache_tokens} KV tokens and {limits.num_states} recurrent states")
    return limits


async def compare_servers(scratch: Path, num_agents: int, seed: int) -> None:
    shares = []
    for name in ("qwen3.5-moe-tiny", "qwen3-tiny"):
        folder = edited_copy(name, scratch / name, {"max_position_embeddings": 32768})
        async with launched([str(folder)]) as server:
            shares.append(await replay(ServerBackend(server), num_agents, seed))
    print_header("agents", "hybrid", "pure attention")
    print_row(num_agents, *(f"{share:.1%}" for share in shares))


async def compare_schedulers(scratch: Path, agent_counts: list[int], seed: int) -> None:
    """Both have the same memory. The last column is a bound: the hybrid's KV cache, as if states took no memory."""
    hybrid = limits_on_an_h100(CHECKPOINTS / "qwen3.5-27b-shape")
    changes = {"full_attention_interval": 1}
    attention = limits_on_an_h100(edited_copy("qwen3.5-27b-shape", scratch / "with-64-attention-layers", changes))
    bound = replace(hybrid, num_states=0)
    print_header("agents", "hybrid", "pure attention", "the hybrid's pages alone")
    for num_agents in agent_counts:
        shares = [await SchedulerBackend(limits).replay(num_agents, seed) for limits in (hybrid, attention, bound)]
        print_row(num_agents, *(f"{share:.1%}" for share in shares))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server-agents", type=int, default=8, help="0 leaves the servers out")
    parser.add_argument("--agents", type=int, nargs="*", default=[8, 16, 24, 32, 48, 64, 128], help="for the 27B model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.server_agents:
            await compare_servers(Path(scratch), args.server_agents, args.seed)
        await compare_schedulers(Path(scratch), args.agents, args.seed)


if __name__ == "__main__":
    asyncio.run(main())
