"""Has a chat template write a random reply, which must parse back to the message that it was given."""

import json
import os

from hypothesis import strategies as st

from jaxserve.frontend.inputs.chat_prompts import ChatPrompts
from jaxserve.parsers import reasoning
from jaxserve.parsers.settings import ReplySettings
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve.tokenizer.escaping import Escaper
from jaxserve_client.requests import checked_chat, checked_options, checked_request
from tests.support.parsing import parse

QUESTION = {"role": "user", "content": "Go on."}
_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "more": {"$ref": "#/$defs/text"},
        "count": {"type": "integer"},
        "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": {}},
        "map": {"type": "object"},
    },
    "$defs": {"text": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It edits.", "parameters": _SCHEMA}}
    for name in ("edit", "edit.all")
]

# A tag in a value has a letter after it. Two tags in a row can be the end of a value, and no parser could tell.
_TAGS = ["<tool_call>", "</tool_call>", "\n</parameter>\n", "</function>", "</arg_value>", '<|"|>', "<tool_call|>"]
_TAGS += ["[TOOL_CALLS]", "<|end|>", "<|call|>", "<|python_tag|>", "<think>", "<tool_", "<"]
_BITS = [*(f"{tag}a" for tag in _TAGS), *"{}[]\"',;: \n\t\\龙🥝", "    ", "42", "1e3", "true", "null", "None", "\\n"]
texts = st.lists(st.sampled_from(_BITS), max_size=6).map("".join)
_numbers = st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
_keys = st.sampled_from(["a", "b c", "龙", "7"])
_values = st.recursive(
    st.none() | st.booleans() | _numbers | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_keys, inner, max_size=2),
    max_leaves=4,
)
_arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "more": texts,
        "count": st.integers(-(2**63), 2**63),
        "ratio": st.none() | _numbers,
        "flag": st.booleans(),
        "list": st.lists(_values, max_size=2),
        "map": st.dictionaries(_keys, _values, max_size=2),
    },
)
calls = st.lists(st.tuples(st.sampled_from(["edit", "edit.all"]), _arguments), min_size=1, max_size=3)
sizes = st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any)


class Template:
    """A chat template, and the settings that the server detects from it."""

    def __init__(self, source, *, reply_end="", **variables):
        """`reply_end` is the token at which the model would stop."""
        self.prompts = ChatPrompts(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), None)
        self._reply_end = reply_end
        self._keywords = {"tools": TOOLS, "chat_template_kwargs": variables}
        self._prompt = self._render([QUESTION])
        tools = self.prompts.tools.call_settings(checked_request([checked_chat([QUESTION])], self._keywords))
        self.settings = ReplySettings(tools=tools)
        if self.prompts.reasoning:
            state = reasoning.state_after([0], None, self.prompts.reasoning, {0: self._prompt.encode()})
            self.settings = ReplySettings(None, tools, self.prompts.reasoning, state)

    def reply(self, made, text="", thought=""):
        """Returns what a model would generate for this message."""
        tool_calls = [{"id": "a1b2c3d4e", "function": {"name": name, "arguments": given}} for name, given in made]
        message = {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": tool_calls}
        whole = self._render([QUESTION, message], add_generation_prompt=False)
        # A template may start an earlier reply in another way than a new one, so they are lined up at the question.
        prompt_end, reply = (each.rpartition(QUESTION["content"])[2] for each in (self._prompt, whole))
        reply = reply[len(os.path.commonprefix([prompt_end, reply])) :]  # noqa: RUF071
        return reply.rpartition(self._reply_end)[0] if self._reply_end else reply

    def check(self, made, chunk_sizes, text="", thought=""):
        reply = self.reply(made, text, thought)
        parsed = parse(self.settings, reply, chunk_sizes)
        found = [(name, json.loads(arguments)) for name, arguments in parsed.calls]
        # As JSON, 1 is not true.
        assert json.dumps(found, sort_keys=True) == json.dumps(made, sort_keys=True), reply
        assert (parsed.reasoning, parsed.text) == (thought, text), reply

    def _render(self, messages, **keywords):
        return self.prompts.render(checked_chat(messages), checked_options(self._keywords | keywords), Escaper(()))
