"""Runs OpenVINO GenAI's continuous batching for `openvino_peer.py`, in the environment that has OpenVINO.

Its arguments are an exported model and a number of threads. It reads a batch of prompts from each line of its input,
and answers with a line that has their output tokens and the seconds that they took.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def open_pipeline(folder: str, num_threads: int) -> openvino_genai.ContinuousBatchingPipeline:
    """It gets the limits that jaxserve has on a CPU, and a KV cache in 16 bits, which it would otherwise quantise."""
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.max_num_batched_tokens = 512
    scheduler.max_num_seqs = 32
    scheduler.enable_prefix_caching = True
    settings = {"INFERENCE_NUM_THREADS": num_threads, "KV_CACHE_PRECISION": "f16"}
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        settings |= {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"}
    return openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)


def main() -> None:
    folder, num_threads = sys.argv[1:]
    pipeline = open_pipeline(folder, int(num_threads))
    for line in sys.stdin:
        batch = json.loads(line)
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in batch["prompts"]]
        greedy = openvino_genai.GenerationConfig(max_new_tokens=batch["max_tokens"], ignore_eos=True)
        began = time.perf_counter()
        results = pipeline.generate(prompts, [greedy] * len(prompts))
        seconds = time.perf_counter() - began
        outputs = [list(result.m_generation_ids[0]) for result in results]
        print(json.dumps({"outputs": outputs, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
