"""The list of stages, most valuable first, in groups whose time limits add up to less than ten minutes."""

from typing import NamedTuple


class CheckStage(NamedTuple):
    name: str
    function: str  # As "module.function", within `check_gpu.stages`.
    seconds: int  # Its time limit.
    about: str
    devices: int = 1  # The most that it uses.


GROUPS = [
    [
        CheckStage("doctor", "machine.doctor", 90, "versions, and jaxserve doctor"),
        CheckStage("attention", "attention.llama_shapes", 150, "attention against NumPy, at Llama-3.1-8B's shapes"),
        CheckStage("tokens", "tokens.plain", 300, "transformers' tokens and logprobs, through CUDA graphs", devices=2),
    ],
    [
        CheckStage("step", "step.measure", 300, "Llama-3.1-8B's step, with its time by kernel"),
        CheckStage("step-other-matmuls", "step.measure_other_matmuls", 250, "the same, with Triton for cuBLASLt"),
    ],
    [CheckStage("serve", "serve.measure", 560, "a real server: its start, jaxserve bench, and a killed engine")],
    [
        CheckStage("host-cache", "host_cache.measure", 220, "copies to and from the host cache, and steps beside them"),
        CheckStage("recovery", "serve.measure_recovery", 340, "a killed engine under long streams, with a host cache"),
    ],
    [
        CheckStage("attention-speed", "attention_speed.compare", 150, "attention's speed, beside cuDNN and XLA"),
        CheckStage("attention-shapes", "attention.other_shapes", 180, "attention against NumPy, at other shapes"),
        CheckStage("quantised", "quantised.check_and_measure", 210, "quantised matmuls against NumPy, and their speed"),
    ],
    [
        CheckStage("experts", "experts.check_and_measure", 210, "the grouped matmul against NumPy, and its speed"),
        CheckStage("attention-heads", "attention.newer_shapes", 150, "attention with sinks and heads of 96 to 512"),
        CheckStage("family-tokens", "tokens.families", 190, "experts, FP8 blocks and MXFP4 against their references"),
    ],
    [
        CheckStage("delta-net", "delta_net.check_and_measure", 300, "delta-net against NumPy, and its speed"),
        CheckStage("hybrid-tokens", "tokens.hybrids", 240, "Qwen3.5 against its references, also from snapshots"),
    ],
    [
        CheckStage("draft-tokens", "tokens.drafted", 240, "a draft model and an EAGLE-3 head against their references"),
        CheckStage("draft-step", "step.measure_with_drafts", 310, "Llama-3.1-8B's step with 3 drafts from EAGLE-3"),
    ],
    [
        CheckStage("embeddings", "embedded.check_embeddings", 100, "embeddings against their reference"),
        CheckStage("training", "embedded.check_training", 460, "update_weights, sleep and wake_up, and their times"),
    ],
    [
        CheckStage("quantised-tokens", "tokens.quantised", 150, "quantised checkpoints against their references"),
        CheckStage("sanitizer", "sanitizer.memcheck", 150, "the Pallas kernels under compute-sanitizer"),
        CheckStage("sweep", "attention_speed.sweep", 240, "other tile sizes for the attention kernels"),
    ],
]
STAGES = {stage.name: stage for group in GROUPS for stage in group}
