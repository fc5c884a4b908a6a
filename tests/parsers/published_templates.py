"""Runs the published chat templates of the families that we serve. `scripts/check-release templates` runs this.

For each: the formats are detected, random calls that it writes parse back, and the grammar allows what it writes.
"""

import json
import sys
from pathlib import Path

from hypothesis import given, settings

from tests.support import round_trips
from tests.support.grammars import Walk, opened, with_markers
from tests.support.round_trips import Template

IM_END = "<|im_end|>"
# For each template: its format of calls, the start of its reasoning, and the token at which its model stops.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None, IM_END),
    "Qwen-Qwen3-0.6B": ("hermes", "<think>", IM_END),
    "HuggingFaceTB-SmolLM3-3B": ("hermes", "<think>", IM_END),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None, IM_END),
    "ibm-granite-granite-4.0": ("hermes", None, "<|end_of_text|>"),
    "ibm-granite-granite-4.1": ("hermes", None, "<|end_of_text|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "<think>", "<|end_of_text|>"),
    "Qwen3-Coder": ("qwen3_coder", None, IM_END),
    "Qwen3.5-4B": ("qwen3_coder", "<think>", IM_END),
    "GLM-4.6": ("glm45", "<think>", ""),
    "GLM-4.7-Flash": ("glm45", "<think>", ""),
    "openai-gpt-oss-120b": ("openai", "<|channel|>analysis<|message|>", "<|call|>"),
    "google-gemma-4-31B-it": ("gemma4", "<|channel>thought", "<|tool_response>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "[THINK]", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None, "</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None, "</s>"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", None, "</s>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None, "<|eot_id|>"),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3_json", None, "<|eot_id|>"),
}
DROPS_REASONING = ("HuggingFaceTB-SmolLM3-3B", "ibm-granite-granite-3.3-2B-Instruct")
WRITES_ITS_OWN_ID = ("mistralai-Mistral-Nemo-Instruct-2407",)  # A forced call has none.
USUAL = {"count": 3, "flag": True, "list": [{"a": "b"}], "map": {"k": 1.5}}


def check(name, source):
    family, reasoning_start, reply_end = TEMPLATES[name]
    template = Template(source, reply_end=reply_end, enable_thinking=True)
    call_format = template.settings.tools.format
    reasoning = template.settings.reasoning
    assert (call_format.family, reasoning and reasoning.start) == (family, reasoning_start)
    thought = "Is it\n\n  <b>right</b>?" if reasoning and name not in DROPS_REASONING else ""

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(round_trips.calls, round_trips.sizes)
    def any_calls_parse_back(calls, sizes):
        template.check(calls if call_format.parallel_calls else calls[:1], sizes, thought=thought)

    any_calls_parse_back()

    if name not in WRITES_ITS_OWN_ID:
        prompt = reasoning.start if template.settings.reasoning_state == "open" else "a"
        walk = Walk(
            opened(with_markers(), chat_template=source), prompt, tools=round_trips.TOOLS, tool_choice="required"
        )
        for arguments in (USUAL, {"text": "  a\n"}):
            reply = template.reply([("edit", arguments)], thought=thought).lstrip("\n")
            said = walk.say(reply)
            assert said and json.loads(said[1][0]) == arguments, reply


def main(folder):
    for name in TEMPLATES:
        print(name, flush=True)
        check(name, (Path(folder) / f"{name}.jinja").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main(sys.argv[1])
