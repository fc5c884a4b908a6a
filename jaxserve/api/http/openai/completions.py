"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from jaxserve.api.http.body import Body
from jaxserve.api.http.openai.base import Json, OpenAiReply, prompt_logprobs
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.tokenizer.text_offsets import TextOffsets, prompt_offsets
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob
from jaxserve_client.requests import CheckedPrompt

DEFAULT_MAX_TOKENS = 16


@dataclass
class _Prompt:
    """What all the choices of one prompt repeat. It is made once."""

    echo: str
    echoed_logprobs: Json | None = None
    prompt_logprobs: msgspec.Raw | None = None


@dataclass
class _Choice:
    stream: ChoiceStream  # One of its prompt's, which all make their text alike.
    characters: int = 0  # Sent so far.
    offsets: TextOffsets | None = None


class Completion(OpenAiReply):
    FIELDS = ("prompt",)
    PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _read(self, body: Body, keywords: Json) -> Sequence[CheckedPrompt]:
        keywords.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        self._reports_prompt = "prompt_logprobs" in keywords
        if self._echo:
            keywords.setdefault("prompt_logprobs", keywords.get("logprobs"))
        given = body.get("prompt")
        if not isinstance(given, str | list) or given == []:
            raise checks.refuse("prompt", "a string, a list of token ids, or a list of either", given)
        several = isinstance(given, list) and isinstance(given[0], str | list)
        named = [(f"prompt[{index}]", each) for index, each in enumerate(given)] if several else [("prompt", given)]
        return [
            checks.text(name, each) if isinstance(each, str) else checks.token_ids(name, each) for name, each in named
        ]

    async def _begin(self) -> None:
        self._choices: dict[int, _Choice] = {}  # Those that have begun.
        self._prompts = []
        for given, ids in zip(self._request.prompts, self._generation.prompts, strict=True):
            if not self._echo:
                echo = ""
            elif isinstance(given, str) and not self._request.sampling.truncate_prompt_tokens:
                echo = given
            else:
                echo = await self._frontend.detokenize(ids, skip_special_tokens=False)
            self._prompts.append(_Prompt(echo))

    def _content(self, chunk: Chunk) -> Json:
        sampling = self._request.sampling
        prompt_index = chunk.index // sampling.n
        prompt = self._prompts[prompt_index]
        fields: Json = {"text": chunk.text, "logprobs": None, "prompt_logprobs": None, "prompt_token_ids": None}
        fields |= self._choice(chunk)
        if chunk.index not in self._choices:
            stream = self._generation.choices[prompt_index * (sampling.best_of or sampling.n)]
            self._choices[chunk.index] = _Choice(stream)
            fields["text"] = prompt.echo + chunk.text
            if self._with_ids:
                fields["prompt_token_ids"] = stream.prompt
        self._choices[chunk.index].characters += len(fields["text"])
        if sampling.logprobs is not None:
            fields["logprobs"] = self._choice_logprobs(chunk, prompt)
        if self._reports_prompt and chunk.prompt_logprobs:
            prompt.prompt_logprobs = prompt.prompt_logprobs or prompt_logprobs(chunk.prompt_logprobs)
            fields["prompt_logprobs"] = prompt.prompt_logprobs
        return {"choices": [fields]}

    def _choice_logprobs(self, chunk: Chunk, prompt: _Prompt) -> Json:
        choice = self._choices[chunk.index]
        choice.offsets = choice.offsets or TextOffsets(choice.stream.new_detokenizer(), len(prompt.echo))
        offsets = choice.offsets.advance(chunk.token_ids)
        if chunk.finish_reason:  # The tokens of a stop string have no text.
            offsets = [min(offset, choice.characters) for offset in offsets]
        own = self._logprobs(chunk.logprobs or (), offsets)
        if not (self._echo and chunk.prompt_logprobs):
            return own
        if prompt.echoed_logprobs is None:
            ids = [each.token_id for each in chunk.prompt_logprobs]
            offsets = prompt_offsets(self._generation.tokenizer, ids, prompt.echo)
            prompt.echoed_logprobs = self._logprobs(chunk.prompt_logprobs, offsets)
        return {name: prompt.echoed_logprobs[name] + own[name] for name in own}

    def _logprobs(self, logprobs: Sequence[Logprob], offsets: list[int]) -> Json:
        return {
            "text_offset": offsets,
            "token_logprobs": [each.logprob for each in logprobs],
            "tokens": [self._token(each) for each in logprobs],
            "top_logprobs": [self._likeliest(each) for each in logprobs],
        }

    def _likeliest(self, own: Logprob) -> Json | None:
        """As in vLLM, the token itself is first, and of tokens that read alike (U+FFFD) the likeliest counts."""
        if own.logprob is None:
            return None
        best: Json = {}
        for each in (own, *own.top[: self._request.sampling.logprobs]):
            text = self._token(each)
            if text not in best or each.logprob > best[text]:
                best[text] = each.logprob
        return best
