"""A device that computes nothing, so that what is left to measure is the host.

Its programs are real XLA programs, which take as many arrays as Llama-3.1-8B's and update them in place. So everything
up to and including their dispatch is the engine's own code.
"""

import json
import os
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from launch import MODEL

STEP_VARIABLE = "STAND_IN_STEP_SECONDS"


def write_model(folder: Path) -> Path:
    """The layers of an 8B model with hardly any width, and SmolLM2's tokenizer."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    config |= sizes | {"num_hidden_layers": 32, "max_position_embeddings": 2**17, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_bytes(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    # A server's engine finds this by PYTHONPATH.
    hook = "import sys\nif 'jaxserve.engine' in sys.orig_argv:\n    import stand_in\n    stand_in.install()\n"
    (folder / "sitecustomize.py").write_text(hook)
    return folder


def install() -> None:
    import jax
    import jax.numpy as jnp

    from jaxserve.engine.runner import packing
    from jaxserve.engine.runner.model_runner import ModelRunner
    from jaxserve.engine.runner.programs import Programs

    def forward(self, size, weights, memory, slots, packed, carried):
        # JAX would not pass on an array that nothing reads.
        read = jnp.stack([weight.ravel()[0] for weight in weights]).sum() + packed[0]
        return memory, slots, jnp.isfinite(read)

    def sample(self, weights, hidden, slots, recall, packed, banned):
        slot, _, positions, _ = packing.unpack_columns(packed)
        tokens = 300 + (slot * 977 + positions * 131 + banned[0, 0]) % 20000
        scores = jnp.zeros((len(slot), 2 + 2 * self.limits.max_logprobs), jnp.int32)
        return slots, recall, jnp.column_stack([tokens, scores])

    Programs._forward, Programs._sample = forward, sample
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Or a part of each call would go untimed.
    if seconds := float(os.environ.get(STEP_VARIABLE, 0)):
        launch, free_at = ModelRunner.sample, 0.0

        def paced(self, step, masks):
            nonlocal free_at
            collect, now = launch(self, step, masks), time.perf_counter()
            # A step that was launched in time starts when the one before it ends.
            free_at = due = max(free_at, now - seconds) + seconds
            return lambda: time.sleep(max(0, due - time.perf_counter())) or collect()

        ModelRunner.sample = paced
