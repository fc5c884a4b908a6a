"""A stand-in device that computes nothing, so that what is left to measure is the host.

Its programs are real XLA programs, which take as many arrays as Llama-3.1-8B's and update them in place. So everything
up to and including their dispatch is the engine's own code.
"""

import json
import os
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from launch import MODEL

STEP_VARIABLE = "STAND_IN_STEP_SECONDS"  # If this is set, each step takes that long.
SCRIPT_VARIABLE = "STAND_IN_SCRIPT"  # If this is set, it is a JSON list of the token to sample at each position.

# A server's engine process finds this through PYTHONPATH.
_SITECUSTOMIZE = """\
import sys
if 'jaxserve.engine' in sys.orig_argv:
    import stand_in
    stand_in.install()
"""


def write_model(folder: Path) -> Path:
    """Writes a model with the layers of an 8B model but hardly any width, and with SmolLM2's tokenizer."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    config |= {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 32,
        "max_position_embeddings": 2**17,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_bytes(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return folder


def install() -> None:
    """Replaces the forward pass and the sampler of every engine that this process starts."""
    import jax
    import jax.numpy as jnp

    from jaxserve.engine.runner import packing, program_cache
    from jaxserve.engine.runner.programs.forward import ForwardProgram
    from jaxserve.engine.runner.programs.head import HeadPrograms

    def forward(self, num_tokens, weights, buffers, slots, packed, received):
        # JAX would not pass on an array that nothing reads.
        total = jnp.stack([weight.ravel()[0] for weight in weights]).sum() + packed[0]
        return buffers, slots, jnp.isfinite(total)

    def sample(self, weights, hidden, slots, penalties, packed, banned):
        slot, _, positions, _ = packing.unpack_columns(packed)
        tokens = 300 + (slot * 977 + positions * 131 + banned[0, 0]) % 20000
        if SCRIPT_VARIABLE in os.environ:
            script = jnp.array(json.loads(os.environ[SCRIPT_VARIABLE]))
            tokens = script[positions + banned[0, 0]]
        logprobs = jnp.zeros((len(slot), 2 + 2 * self._limits.max_logprobs), jnp.int32)
        return slots, penalties, jnp.column_stack([tokens, logprobs])

    program_cache._find_folder = lambda: None  # Its key covers only jaxserve's own source.
    ForwardProgram.forward = forward
    HeadPrograms.sample = sample
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Otherwise a part of each call would go untimed.
    step_seconds = float(os.environ.get(STEP_VARIABLE, 0))
    if step_seconds:
        _pace_steps(step_seconds)


def _pace_steps(step_seconds: float) -> None:
    """Holds back each step's output until a device that takes `step_seconds` a step would have it."""
    from jaxserve.engine.runner.model_runner import ModelRunner

    real_sample = ModelRunner.sample
    device_free_at = 0.0

    def paced_sample(self, step, masks):
        nonlocal device_free_at
        wait_for_output = real_sample(self, step, masks)
        # A step that was launched in time starts when the one before it ends.
        done_at = max(device_free_at, time.perf_counter() - step_seconds) + step_seconds
        device_free_at = done_at

        def wait():
            time.sleep(max(0, done_at - time.perf_counter()))
            return wait_for_output()

        return wait

    ModelRunner.sample = paced_sample
