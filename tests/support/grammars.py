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
from jaxserve.parsers.tools.grammar import outline
from jaxserve_client.requests import checked_prompt, checked_request
from tests.support.checkpoints import CHECKPOINTS


@functools.cache
def opened(name, **settings):
    return open_model(Config(model=str(CHECKPOINTS / name), **settings))


class Walk:
    def __init__(self, model, prompt="a", **asked):
        self._model = model
        self._request = request = checked_request([checked_prompt([{"role": "user", "content": "a"}])], asked)
        self._calling = model.calling(request, model.tokenizer.encode(prompt, False))
        wanted = outline(request.structure, self._calling, model.tokenizer.special)
        self.verdict = lark.write(wanted, open_vocabulary(model.vocabulary))
        self._guides = GrammarPool()
        self._guides.learn(model.vocabulary)

    def begin(self):
        assert isinstance(self.verdict, str), self.verdict
        [[order]] = InputProcessor(self._model, 400, 20, 0).make(self._request, [[1]], grammar=self.verdict)
        self._guide = self._guides.guide(order)
        self._guides.collect(wait=60)
        self.stream = ChoiceStream(order, self._request.sampling, self._model.tokenizer, self._calling)
        return self

    def allowed(self):
        [mask] = self._guide.masks([1, *self.stream.tokens], [])
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()

    def say(self, text):
        """The text and the calls of a reply of just these characters, or None if the grammar forbids it."""
        tokenizer, stream = self._model.tokenizer, self.begin().stream
        for token in [*(token for each in text for token in tokenizer.encode(each, False)), min(self._model.eos_ids)]:
            if token not in self.allowed():
                return None
            stream.push(token, None)
        said, _, _, calls = stream.take()
        return said, [call.arguments for call in calls or ()]

    def run(self, seed, liked=b'"]},', start=()):
        """Likes the pieces that end things, or it would seldom finish. Returns the text, the calls and the reason."""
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
