"""Times a one-stream step with few experts and with many, of which a token takes two. The two should cost the same.

Both models have made-up weights. They alternate in one process, because a shared machine's speed drifts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from decode_step import prepare_engine, quartiles
from launch import alternating, ratios

from jaxserve.config.settings import Config
from jaxserve.supervisor.environment import engine_environment, resolve_device

# An expert takes 12 MiB, so that even four of them in each layer are far more than a CPU's cache holds.
MODEL = {
    "architectures": ["MixtralForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs=2, default=[4, 64])
    parser.add_argument("--linear-backend", default="auto")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    def config_for(folder: str) -> Config:
        settings = Config(model=folder, load_format="dummy", linear_backend=args.linear_backend, max_num_seqs=1)
        return resolve_device(settings)

    if not args.inside:  # The script starts again, in the environment that an engine gets.
        os._exit(subprocess.call([sys.executable, *sys.argv, "--inside"], env=engine_environment(config_for(""))))

    runs = {}
    for num_experts in args.experts:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(MODEL | {"num_local_experts": num_experts}))
            runs[f"{num_experts} experts"] = prepare_engine(config_for(folder), streams=1, context=64).run_round
    times_ms: dict[str, list[float]] = {name: [] for name in runs}
    for round_index in range(args.rounds):
        for name in alternating(runs, round_index):
            times_ms[name].append(runs[name]())

    for name, values in times_ms.items():
        print(f"milliseconds of a step with {name}: {quartiles(values)}")
    few, many = times_ms.values()
    print(f"many over few: {quartiles(ratios(many, few))}")


if __name__ == "__main__":
    main()
