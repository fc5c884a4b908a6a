"""Reports canitoolcall's cases for the families that we serve, judged by its own checks.

`scripts/check-release templates` runs this. It fails on a miss that has no explanation here, and on an explanation that
no longer applies. The cases are text: each is parsed whole, and in chunks of several sizes.
"""

import collections
import sys

from canitoolcall import checks, fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult

from jaxserve.parsers import reasoning
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.tools.call_format import ToolCallSettings
from jaxserve.parsers.tools.registry import FAMILIES
from jaxserve_client.tools import checked_tools
from tests.support.parsing import parse

# For each of its families: our formats of calls and of reasoning.
FORMATS = {
    "qwen3-hermes": ("hermes", reasoning.THINK),
    "qwen3-xml": ("qwen3_coder", reasoning.THINK),
    "glm": ("glm45", reasoning.THINK),
    "gpt-oss": ("openai", reasoning.HARMONY),
    "gemma4": ("gemma4", reasoning.GEMMA4),
    "mistral": ("mistral", reasoning.MISTRAL),
    "llama": ("llama3_json", None),
}
CHUNK_SIZES = {"one": [10**9], "token": [1], "rand:1:8": [3, 1, 7, 2], "rand:2:8": [5, 8, 13]}

STREAMED = "a call that is cut off has been streamed by then, and comes with the finish reason `length`"
EXPLAINED = {
    "gpt-oss/llamacpp-builtin-python-recipient": "a call of a tool that was not offered is a call, built-in ones too",
}


def settings_for(case, family):
    parser_name, reasoning_format = FORMATS[case.family]
    if "Magistral-Small-2506" in case.models[0]:  # Its template writes these tags.
        reasoning_format = reasoning.THINK
    tools = ToolCallSettings(FAMILIES[parser_name].default, dict(enumerate(checked_tools("tools", case.tools))))
    if reasoning_format is None:
        return ReplySettings(tools=tools)
    defaults = {model.repo: model.default_generation_prompt for model in family.reference_models}
    prompt = case.generation_prompt or defaults.get(case.models[0]) or ""
    state = reasoning.state_after([0], None, reasoning_format, {0: prompt.encode()})
    return ReplySettings(None, tools, reasoning_format, state)


def result_of(case, settings, sizes):
    parsed = parse(settings, case.raw_output, sizes, cut_off="truncated" in case.tags)
    calls = tuple(ParsedToolCall(name, arguments) for name, arguments in parsed.calls)
    return ParseResult(content=parsed.text, reasoning_content=parsed.reasoning, tool_calls=calls)


def explanation(case, result):
    """A streamed call is excused only if it is the last one, and all before it is as expected."""
    num_expected = len(case.expected.tool_calls) if case.expected else 0
    if "truncated" in case.tags and len(result.tool_calls) == num_expected + 1:
        before = ParseResult(result.content, result.reasoning_content, result.tool_calls[:-1])
        if not case.expected or checks.compare(checks.expected_as_result(case.expected), before).value != "fail":
            return STREAMED
    return EXPLAINED.get(case.id)


def main():
    counts = collections.defaultdict(collections.Counter)
    misses = collections.defaultdict(list)
    families = fixtures.load_families()
    for case in fixtures.load_fixtures():
        if case.family not in FORMATS or "Llama-4" in case.models[0]:
            continue
        settings = settings_for(case, families[case.family])
        streams = {name: result_of(case, settings, sizes) for name, sizes in CHUNK_SIZES.items()}
        rows = checks.run_checks(case, families[case.family], Observation(streams["one"], streams))
        status = checks.case_status(rows).value
        counts[case.family][status] += 1
        if status not in ("pass", "soft_pass"):
            why = explanation(case, streams["one"]) if len(set(streams.values())) == 1 else None
            detail = next(row.detail for row in rows if row.status.value == status)
            misses[why].append(case.id if why else f"{case.id}: {detail}")

    counts["all"] = sum(counts.values(), collections.Counter())
    for family, count in counts.items():
        print(f"{family}: {count['pass']} pass, {count['soft_pass']} differ in outer whitespace, of {count.total()}")
    for why, names in misses.items():
        print(f"{len(names)}: {why or 'NOT EXPLAINED'}", *names, sep="\n    ")
    stale = set(EXPLAINED.values()) - misses.keys()
    print(*(f"NO LONGER A MISS: {why}" for why in stale), sep="\n")
    return None in misses or bool(stale)


if __name__ == "__main__":
    sys.exit(main())
