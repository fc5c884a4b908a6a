"""Walks through grammars at random, with no model: any token that a mask allows may come."""

import functools
import random

import numpy as np

from jaxserve.config.settings import Config
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.grammars import lark
from jaxserve.grammars.matching import open_vocabulary
from jaxserve.parsers.tools.grammar import build_grammar_spec
from jaxserve_client.requests import checked_prompt, checked_request
from tests.support.checkpoints import CHECKPOINTS


@functools.cache
def opened(name, **settings):
    return open_model(Config(model=str(CHECKPOINTS / name), **settings))


class Walk:
    """Generates replies to one request, whose tokens are chosen at random among those that its grammar allows."""

    def __init__(self, model, prompt="a", **keywords):
        self._model = model
        self._request = request = checked_request([checked_prompt([{"role": "user", "content": "a"}])], keywords)
        self._tool_settings = model.tool_call_settings(request, model.tokenizer.encode(prompt, False))
        spec = build_grammar_spec(request.constraint, self._tool_settings, model.tokenizer.special)
        self.verdict = lark.write(spec, open_vocabulary(model.vocabulary))
        self._pool = GrammarPool()
        self._pool.set_vocabulary(model.vocabulary)

    def begin(self):
        assert isinstance(self.verdict, str), self.verdict
        processor = InputProcessor(self._model, 400, 20, 0)
        [[engine_request]] = processor.make_engine_requests(self._request, [[1]], grammar=self.verdict)
        self._state = self._pool.state_for(engine_request)
        self._pool.collect(wait=60)
        self.stream = ChoiceStream(engine_request, self._request.sampling, self._model.tokenizer, self._tool_settings)
        return self

    def allowed(self):
        [mask] = self._state.masks([1, *self.stream.tokens], [])
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()

    def say(self, text):
        """Returns the text and the calls of a reply of just these characters, or None if the grammar forbids it."""
        tokenizer, stream = self._model.tokenizer, self.begin().stream
        for token in [*(token for each in text for token in tokenizer.encode(each, False)), min(self._model.eos_ids)]:
            if token not in self.allowed():
                return None
            stream.push(token, None)
        said, _, _, calls = stream.take()
        return said, [call.arguments for call in calls or ()]

    def run(self, seed, liked=b'"]},', start=()):
        """Returns the text, the calls and the finish reason of a random reply.

        It prefers tokens that close strings, lists and objects, or it would seldom finish.
        """
        rng, pieces, stream = random.Random(seed), self._model.vocabulary.pieces, self.begin().stream
        for token in start:
            assert token in self.allowed()
            stream.push(token, None)
        while not stream.finish_reason:
            allowed = self.allowed()
            good = [token for token in allowed if not pieces[token].strip(liked) or token in self._model.eos_ids]
            stream.push(rng.choice(good if good and rng.random() < 0.5 else allowed), None)
        text, _, _, calls = stream.take()
        return text, calls, stream.finish_reason
