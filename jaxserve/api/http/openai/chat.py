"""POST /v1/chat/completions."""

from collections.abc import Sequence

from jaxserve.api.http.body import Body
from jaxserve.api.http.openai.base import Json, OpenAiReply, prompt_logprobs
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob, ToolCall
from jaxserve_client.requests import CheckedPrompt, checked_chat


class ChatCompletion(OpenAiReply):
    FIELDS = ("messages", "top_logprobs")
    PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, body: Body, keywords: Json) -> Sequence[CheckedPrompt]:
        top = checks.whole(0, self._frontend.config.max_logprobs)("top_logprobs", body.get("top_logprobs", 0))
        wanted = checks.switch("logprobs", body.get("logprobs", False))
        if top and not wanted:
            raise checks.invalid("top_logprobs", "needs logprobs: true")
        keywords["logprobs"] = top if wanted else None
        chat = checked_chat(body.get("messages"))
        last = chat.messages[-1]
        goes_on = keywords.get("continue_final_message") or keywords.get("add_generation_prompt") is False
        self._role = last.role if goes_on else "assistant"
        self._echoed = last.content if self._echo and last.role == self._role else ""
        self._sent_prompt_logprobs = False
        return [chat]

    def _opening(self) -> list[Json]:
        delta = {"role": self._role, "content": self._echoed}
        choices = [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": None}
            for index in range(self._request.sampling.n)
        ]
        return [{"choices": [choice], **self._prompt_ids()} for choice in choices]

    def _content(self, chunk: Chunk) -> Json:
        wanted = self._request.sampling.logprobs is not None
        entries = [self._entry(own) | {"top_logprobs": [*map(self._entry, own.top)]} for own in chunk.logprobs or ()]
        choice = self._choice(chunk) | {"logprobs": {"content": entries} if wanted else None}
        scored: Json = {} if self._streams else {"prompt_logprobs": None}
        if chunk.prompt_logprobs and not self._sent_prompt_logprobs:  # They belong to the reply, not to a choice.
            self._sent_prompt_logprobs = True
            scored["prompt_logprobs"] = prompt_logprobs(chunk.prompt_logprobs)
        text = chunk.text if self._streams else self._echoed + chunk.text
        said: Json = {"content": text}
        if chunk.tool_calls:
            said = {"content": text or None, "tool_calls": [*map(self._call, chunk.tool_calls)]}
        if self._streams:
            return {"choices": [choice | {"delta": said}], **scored}
        message = {"role": self._role, **said}
        return {"choices": [choice | {"message": message}], **scored, **self._prompt_ids()}

    def _call(self, call: ToolCall) -> Json:
        if not self._streams:
            return call.as_dict()
        return {"index": call.index} | (call.as_dict() if call.id else {"function": {"arguments": call.arguments}})

    def _entry(self, logprob: Logprob) -> Json:
        return {"token": self._token(logprob), "logprob": logprob.logprob, "bytes": list(logprob.piece)}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._generation.prompts[0] if self._with_ids else None}
