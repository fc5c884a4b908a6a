"""The tiny EAGLE-3 heads, copies of them in other layouts, and the settings that name a draft."""

import json
import re

from jaxserve.config import speculative
from jaxserve.config.settings import Config
from tests.support.checkpoints import CHECKPOINTS, copy, edit_tensors

# Each head, and the checkpoint that it drafts for.
HEADS = {"eagle3-tiny": "llama3-tiny", "eagle3-qwen3-tiny": "qwen3-tiny", "eagle3-original-tiny": "llama3-tiny"}


def with_draft(target, draft, *, keys=(), **settings):
    """`target` and `draft` are folders, or names in tests/checkpoints. `keys` go into the speculative config."""
    fields = {"model": str(CHECKPOINTS / draft), "num_speculative_tokens": 3} | dict(keys)
    return Config(model=str(CHECKPOINTS / target), speculative_config=speculative.parse(fields), **settings)


def original_layout(into):
    """`eagle3-tiny` as SpecForge would save it: a flat config, `midlayer.` names and no embedding."""
    folder = copy("eagle3-tiny", into)
    published = json.loads((folder / "config.json").read_text())
    config = published["transformer_layer_config"] | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": published["draft_vocab_size"],
        "norm_before_residual": True,
        "eagle_config": {
            "eagle_aux_hidden_state_layer_ids": [index - 1 for index in published["eagle_aux_hidden_state_layer_ids"]]
        },
    }
    (folder / "config.json").write_text(json.dumps(config))

    def rename(tensors):
        del tensors["embed_tokens.weight"]
        for name in list(tensors):
            tensors[re.sub(r"^layers\.0\.", "midlayer.", name)] = tensors.pop(name)

    edit_tensors(folder / "model.safetensors", rename)
    return folder
