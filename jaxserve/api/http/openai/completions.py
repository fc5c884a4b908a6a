"""Serves POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.openai.base import OpenAiHandler, encode_prompt_logprobs, finite_logprob
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.tokenizer.text_offsets import TextOffsets, prompt_offsets
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob
from jaxserve_client.requests import CheckedPrompt

DEFAULT_MAX_TOKENS = 16


@dataclass
class _PromptOutput:
    """The output that all the choices of one prompt repeat. Each part is computed once."""

    echoed_text: str
    echoed_logprobs: JsonObject | None = None  # With `echo`, the prompt's part of each choice's `logprobs`.
    prompt_logprobs: msgspec.Raw | None = None


@dataclass
class _ChoiceProgress:
    """Tracks how much of a choice's text has been sent, for `text_offset`."""

    stream: ChoiceStream  # Any choice of the same prompt will do, since they all detokenize alike.
    num_characters: int = 0
    offsets: TextOffsets | None = None


class CompletionHandler(OpenAiHandler):
    """Handles one completion request, which may have several prompts."""

    FIELDS = ("prompt",)
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def _read_prompts(self, body: JsonObject, keywords: JsonObject) -> Sequence[CheckedPrompt]:
        keywords.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        self._wants_prompt_logprobs = "prompt_logprobs" in keywords
        if self._echo:  # An echoed prompt has logprobs if the reply has.
            count = 0 if keywords.get("logprob_token_ids") else keywords.get("logprobs")
            keywords.setdefault("prompt_logprobs", count)

        if "prompt" not in body:
            raise checks.invalid("prompt", "is missing; for messages, call /v1/chat/completions")
        prompt = body["prompt"]
        if not isinstance(prompt, str | list) or prompt == []:
            raise checks.wrong_value("prompt", "a string, a list of token ids, or a list of either", prompt)
        is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        if not is_batch:
            return [_checked_prompt("prompt", prompt)]
        return [_checked_prompt(f"prompt[{index}]", item) for index, item in enumerate(prompt)]

    async def _on_accepted(self) -> None:
        self._progress: dict[int, _ChoiceProgress] = {}  # A choice is added, by index, at its first chunk.
        self._prompt_outputs = []
        for prompt, token_ids in zip(self._request.prompts, self._stream.prompts, strict=True):
            if not self._echo:
                echoed_text = ""
            elif isinstance(prompt, str) and not self._request.sampling.truncate_prompt_tokens:
                echoed_text = prompt
            else:
                echoed_text = await self._frontend.detokenize(token_ids, skip_special_tokens=False)
            self._prompt_outputs.append(_PromptOutput(echoed_text))

    def _content(self, chunk: Chunk) -> JsonObject:
        sampling = self._request.sampling
        prompt_index = chunk.index // sampling.n
        prompt = self._prompt_outputs[prompt_index]
        choice: JsonObject = {"text": chunk.text, "logprobs": None, "prompt_logprobs": None, "prompt_token_ids": None}
        choice.update(self._common_choice_fields(chunk))

        if chunk.index not in self._progress:  # This is the choice's first chunk.
            choices_per_prompt = sampling.best_of or sampling.n
            choice_stream = self._stream.choices[prompt_index * choices_per_prompt]
            self._progress[chunk.index] = _ChoiceProgress(choice_stream)
            choice["text"] = prompt.echoed_text + chunk.text
            if self._return_token_ids:
                choice["prompt_token_ids"] = choice_stream.prompt
        self._progress[chunk.index].num_characters += len(choice["text"])

        if sampling.num_logprobs is not None:
            choice["logprobs"] = self._choice_logprobs(chunk, prompt)
        if self._wants_prompt_logprobs and chunk.prompt_logprobs:
            if prompt.prompt_logprobs is None:
                prompt.prompt_logprobs = encode_prompt_logprobs(chunk.prompt_logprobs)
            choice["prompt_logprobs"] = prompt.prompt_logprobs
        return {"choices": [choice]}

    def _choice_logprobs(self, chunk: Chunk, prompt: _PromptOutput) -> JsonObject:
        """Returns a chunk's `logprobs` field. With `echo`, a first chunk has the prompt's entries before its own."""
        progress = self._progress[chunk.index]
        if progress.offsets is None:
            progress.offsets = TextOffsets(progress.stream.new_detokenizer(), len(prompt.echoed_text))
        offsets = progress.offsets.advance(chunk.token_ids)
        if chunk.finish_reason:  # A stop string is cut from the text, so its tokens' offsets would lie past the end.
            offsets = [min(offset, progress.num_characters) for offset in offsets]
        output_logprobs = self._logprobs_json(chunk.logprobs or (), offsets)
        if not self._echo or not chunk.prompt_logprobs:
            return output_logprobs

        if prompt.echoed_logprobs is None:
            token_ids = [logprob.token_id for logprob in chunk.prompt_logprobs]
            offsets = prompt_offsets(self._stream.tokenizer, token_ids, prompt.echoed_text)
            prompt.echoed_logprobs = self._logprobs_json(chunk.prompt_logprobs, offsets)
        return {key: prompt.echoed_logprobs[key] + output_logprobs[key] for key in output_logprobs}

    def _logprobs_json(self, logprobs: Sequence[Logprob], offsets: list[int]) -> JsonObject:
        return {
            "text_offset": offsets,
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "tokens": [self._token_text(logprob) for logprob in logprobs],
            "top_logprobs": [self._top_logprobs(logprob) for logprob in logprobs],
        }

    def _top_logprobs(self, logprob: Logprob) -> JsonObject | None:
        """Maps the texts of one position's top tokens to their logprobs.

        As in vLLM, the token itself comes first. If several tokens have the same text (U+FFFD), the likeliest is kept.
        """
        if logprob.logprob is None:
            return None
        top_tokens = logprob.top[: self._request.sampling.num_logprobs]
        by_text: JsonObject = {}
        for candidate in (logprob, *top_tokens):
            text = self._token_text(candidate)
            if text not in by_text or candidate.logprob > by_text[text]:
                by_text[text] = finite_logprob(candidate)
        return by_text


def _checked_prompt(name: str, prompt: Any) -> CheckedPrompt:
    if isinstance(prompt, str):
        return checks.text(name, prompt)
    return checks.token_ids(name, prompt)
