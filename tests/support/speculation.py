"""The kinds of request whose replies speculation must not change, and a way to run them."""

from collections import defaultdict

from jaxserve.ipc.messages import SamplingOptions
from tests.support.checkpoints import expected

_CASES = expected("llama3-tiny")["cases"]
_PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "logprobs": 2}
PATTERN = "[a-z]{3} [0-9]{2};"
SAMPLINGS = [
    SamplingOptions(temperature=1.0, top_p=0.9, seed=5),
    SamplingOptions(**_PENALISED),
    SamplingOptions(
        temperature=0.7, seed=9, min_tokens=9, min_tokens_banned_ids=frozenset(_CASES[0]["token_ids"]), **_PENALISED
    ),
]


def replies(engine, requests):
    """Returns the requests' tokens, all of their logprobs, and each draft's (drafted, accepted)."""
    tokens = defaultdict(list, {request.id: [] for request in requests})
    logprobs = defaultdict(list, {request.id: [] for request in requests})
    drafts = []
    for request in requests:
        engine.handle(request)
    while not engine.idle:
        output = engine.step()
        drafts += output.drafts
        for index, (request_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            tokens[request_id].append(token)
            if index in output.logprobs:
                logprobs[request_id].append(output.logprobs[index].logprob)
    assert engine.scheduler.stats.used_pages == 0
    return [*tokens.values()], [each for own in logprobs.values() for each in own], drafts
