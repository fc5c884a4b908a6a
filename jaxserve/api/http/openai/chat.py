"""Serves POST /v1/chat/completions."""

from collections.abc import Sequence

from jaxserve.api.http.body import JsonObject, read_flag
from jaxserve.api.http.openai.base import OpenAiHandler, encode_prompt_logprobs, finite_logprob
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob, ToolCall
from jaxserve_client.requests import CheckedPrompt, checked_chat


class ChatHandler(OpenAiHandler):
    """Handles one chat completion."""

    FIELDS = ("messages", "top_logprobs")
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _read_prompts(self, body: JsonObject, keywords: JsonObject) -> Sequence[CheckedPrompt]:
        # On this route `logprobs` is a boolean, and `top_logprobs` is the count.
        check_count = checks.integer(0, self._frontend.config.max_logprobs)
        top_logprobs = check_count("top_logprobs", body.get("top_logprobs", 0))
        wants_logprobs = read_flag(body, "logprobs")
        if top_logprobs and not wants_logprobs:
            raise checks.invalid("top_logprobs", "needs logprobs: true")
        keywords["logprobs"] = top_logprobs if wants_logprobs else None

        chat = checked_chat(body.get("messages"))
        last_message = chat.messages[-1]
        self._role = "assistant"
        if keywords.get("continue_final_message") or keywords.get("add_generation_prompt") is False:
            self._role = last_message.role
        self._echoed_text = ""
        if self._echo and last_message.role == self._role:
            self._echoed_text = last_message.content
        self._sent_prompt_logprobs = False
        return [chat]

    def _opening_contents(self) -> list[JsonObject]:
        """Each choice opens with an event that gives its role."""
        delta = {"role": self._role, "content": self._echoed_text}
        contents: list[JsonObject] = []
        for index in range(self._request.sampling.n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": None}
            contents.append({"choices": [choice], "prompt_token_ids": self._prompt_token_ids()})
        return contents

    def _content(self, chunk: Chunk) -> JsonObject:
        choice = self._common_choice_fields(chunk)
        choice["logprobs"] = None
        if self._request.sampling.num_logprobs is not None:
            choice["logprobs"] = self._logprobs_json(chunk.logprobs or ())

        content: JsonObject = {"choices": [choice]}
        if self._is_streaming:
            choice["delta"] = _delta(chunk)
        else:
            choice["message"] = self._message(chunk)
            content["prompt_logprobs"] = None
            content["prompt_token_ids"] = self._prompt_token_ids()
        if chunk.prompt_logprobs and not self._sent_prompt_logprobs:  # They belong to the reply, not to a choice.
            self._sent_prompt_logprobs = True
            content["prompt_logprobs"] = encode_prompt_logprobs(chunk.prompt_logprobs)
        return content

    def _message(self, choice: Chunk) -> JsonObject:
        text = self._echoed_text + choice.text
        message: JsonObject = {"role": self._role, "content": text, **_reasoning_fields(choice.reasoning or None)}
        if choice.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = [call.as_dict() for call in choice.tool_calls]
        return message

    def _logprobs_json(self, logprobs: Sequence[Logprob]) -> JsonObject:
        entries = []
        for logprob in logprobs:
            entry = self._logprob_entry(logprob)
            entry["top_logprobs"] = [self._logprob_entry(candidate) for candidate in logprob.top]
            entries.append(entry)
        return {"content": entries}

    def _logprob_entry(self, logprob: Logprob) -> JsonObject:
        return {"token": self._token_text(logprob), "logprob": finite_logprob(logprob), "bytes": list(logprob.piece)}

    def _prompt_token_ids(self) -> list[int] | None:
        return self._stream.prompts[0] if self._return_token_ids else None


def _delta(chunk: Chunk) -> JsonObject:
    if not (chunk.tool_calls or chunk.reasoning):
        return {"content": chunk.text}
    delta: JsonObject = {"content": chunk.text or None}
    if chunk.reasoning:
        delta |= _reasoning_fields(chunk.reasoning)
    if chunk.tool_calls:
        delta["tool_calls"] = [_tool_call_delta(call) for call in chunk.tool_calls]
    return delta


def _reasoning_fields(reasoning: str | None) -> JsonObject:
    """Some clients read vLLM's name for it, and some SGLang's."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def _tool_call_delta(call: ToolCall) -> JsonObject:
    """A call's first part has its id and name. Later parts have only more of its arguments."""
    if call.id:
        return {"index": call.index, **call.as_dict()}
    return {"index": call.index, "function": {"arguments": call.arguments}}
