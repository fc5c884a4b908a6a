"""Walks through grammars at random, with no model: any token that a mask allows may come."""

import atexit
import functools
import random
import re
import tempfile
from pathlib import Path

import numpy as np

from jaxserve.config.settings import Config
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.grammars import lark
from jaxserve.grammars.matching import open_vocabulary
from jaxserve.parsers.grammar import build_grammar_spec
from jaxserve_client.requests import checked_prompt, checked_request
from tests.support import reciter
from tests.support.checkpoints import CHECKPOINTS
from tests.support.tools import MARKERS


@functools.cache
def opened(name, **settings):
    return open_model(Config(model=str(CHECKPOINTS / name), **settings))


@functools.cache
def with_markers():
    """Returns a folder with a tokenizer of single bytes, in which every format's markers are special tokens."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return reciter.write(Path(folder.name), {"none": ["nothing"]}, "", special=MARKERS)


class Walk:
    """Generates replies to one request, whose tokens are chosen at random among those that its grammar allows."""

    def __init__(self, model, prompt="a", max_length=400, **keywords):
        self._max_length = max_length
        self._model = model
        self._request = request = checked_request([checked_prompt([{"role": "user", "content": "a"}])], keywords)
        self._settings = model.reply_settings(request, model.tokenizer.encode(prompt, False))
        spec = build_grammar_spec(self._settings, model.tokenizer.special)
        self.verdict = lark.write(spec, open_vocabulary(model.vocabulary))
        self._pool = GrammarPool()
        self._pool.set_vocabulary(model.vocabulary)

    def begin(self):
        assert isinstance(self.verdict, str), self.verdict
        processor = InputProcessor(self._model, self._max_length, 20, 0)
        [[engine_request]] = processor.make_engine_requests(self._request, [[1]], grammar=self.verdict)
        self._state = self._pool.state_for(engine_request)
        self._pool.collect(wait=60)
        self.stream = ChoiceStream(engine_request, self._request.sampling, self._model.tokenizer, self._settings)
        return self

    def allowed(self):
        [mask] = self._state.masks([1, *self.stream.tokens], [])
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()

    def say(self, text):
        """Returns the text and the calls of a reply of just this text, or None if the grammar forbids it."""
        tokenizer, stream = self._model.tokenizer, self.begin().stream
        pieces = re.findall("|".join([*map(re.escape, tokenizer.special), "(?s:.)"]), text)
        tokens = [token for piece in pieces for token in tokenizer.encode(piece, False)]
        for token in [*tokens, min(self._model.eos_ids)]:
            if token not in self.allowed():
                return None
            stream.push(token, None)
        self.output = stream.take()
        return self.output.text, [call.arguments for call in self.output.tool_calls or ()]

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
        self.output = stream.take()
        return self.output.text, self.output.tool_calls, stream.finish_reason
