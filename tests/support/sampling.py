"""vLLM's changes to the logits, in plain NumPy."""

import numpy as np


def adjusted(logits, prompt, output, *, min_tokens=0, min_tokens_banned_ids=(), logit_bias=None, **penalties):
    logits = np.array(logits, np.float64)
    if len(output) < min_tokens:
        logits[list(min_tokens_banned_ids)] = -np.inf
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    repetition = penalties.get("repetition_penalty", 1)
    for token in {*prompt, *output}:
        logits[token] = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
    for token in set(output):
        logits[token] -= penalties.get("frequency_penalty", 0) * output.count(token) + penalties.get(
            "presence_penalty", 0
        )
    return logits
