"""Writes llama3-tiny/expected-fp8-kv.json: transformers' log-probabilities with a KV cache that PyTorch rounds to fp8.

It needs PyTorch and transformers. The scales differ by layer and are no powers of two, and some values saturate.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

FOLDER = Path(__file__).with_name("llama3-tiny")


def scales_of(layer):
    return 0.037 + 0.02 * layer, 0.011 + 0.003 * layer


def through_fp8(vectors, scale):
    return (vectors / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


class Fp8Cache(DynamicCache):
    def update(self, keys, values, layer, *rest, **options):
        key_scale, value_scale = scales_of(layer)
        return super().update(through_fp8(keys, key_scale), through_fp8(values, value_scale), layer, *rest, **options)


def main():
    model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32, attn_implementation="eager")
    prompt = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))["cases"][0]["prompt_token_ids"]
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(16):
            logprobs = model(torch.tensor([ids]), past_key_values=Fp8Cache()).logits[0].log_softmax(-1)
            ids.append(int(logprobs[-1].argmax()))
    chosen = [round(float(row[token]), 6) for row, token in zip(logprobs, ids[1:], strict=True)]
    case = {
        "prompt_token_ids": prompt,
        "token_ids": ids[len(prompt) :],
        "prompt_logprobs": [None, *chosen[: len(prompt) - 1]],
        "logprobs": chosen[len(prompt) - 1 :],
    }
    scales = [scales_of(layer) for layer in range(model.config.num_hidden_layers)]
    (FOLDER / "expected-fp8-kv.json").write_text(json.dumps({"scales": scales, "cases": [case]}) + "\n")


if __name__ == "__main__":
    main()
