"""POST /v1/completions."""

import itertools
from collections.abc import Sequence

from jaxserve.api.http_body import Body
from jaxserve.api.openai_reply import Json, OpenAiReply, prompt_logprobs
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob
from jaxserve_client.requests import CheckedPrompt

DEFAULT_MAX_TOKENS = 16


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
        self._offsets: dict[int, int] = {}  # For each choice that has begun, the characters of its tokens so far.
        self._echoes = [""] * len(self._request.prompts)
        for index, (given, ids) in enumerate(zip(self._request.prompts, self._generation.prompts, strict=True)):
            if self._echo:
                as_given = isinstance(given, str) and not self._request.sampling.truncate_prompt_tokens
                self._echoes[index] = (
                    str(given) if as_given else await self._frontend.detokenize(ids, skip_special_tokens=False)
                )

    def _content(self, chunk: Chunk) -> Json:
        first, prompt = chunk.index not in self._offsets, chunk.index // self._request.sampling.n
        self._offsets.setdefault(chunk.index, 0)
        choice = self._choice(chunk) | {
            "text": self._echoes[prompt] + chunk.text if first else chunk.text,
            "logprobs": None,
        }
        if self._request.sampling.logprobs is not None:
            echoed = chunk.prompt_logprobs if self._echo else None
            choice["logprobs"] = self._logprobs(chunk.index, [*(echoed or ()), *(chunk.logprobs or ())])
        if self._reports_prompt and chunk.prompt_logprobs:
            choice["prompt_logprobs"] = prompt_logprobs(chunk.prompt_logprobs)
        if self._with_ids and first:
            choice["prompt_token_ids"] = self._generation.prompts[prompt]
        return {"choices": [choice]}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def likeliest(own: Logprob) -> Json | None:
            best: Json = {}
            for each in (*own.top[: self._request.sampling.logprobs], own):
                best.setdefault(self._token(each), each.logprob)  # Parts of characters all read as U+FFFD.
            return None if own.logprob is None else best

        tokens = [self._token(each) for each in logprobs]
        *offsets, self._offsets[index] = itertools.accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "text_offset": offsets,
            "token_logprobs": [each.logprob for each in logprobs],
            "tokens": tokens,
            "top_logprobs": [likeliest(each) for each in logprobs],
        }
