"""Renders each template of a folder beside transformers. `scripts/check-release templates` runs this.

Our prompt must hold every message, and equal transformers' own but for the differences that docs/models.md lists.
"""

import collections
import copy
import re
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from jaxserve.frontend.inputs.chat_prompts import ChatPrompts
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve.tokenizer.escaping import Escaper
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.requests import checked_chat, checked_options

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "kept_weather", "description": "kept_sky", "parameters": CITY}}]


def turn(role, name, **more):
    """Whatever must be in the prompt is a word that starts with kept_."""
    return {"role": role, "content": name and f"kept_{name}", **more}


def call(number, arguments=None):
    function = {"name": "kept_weather", "arguments": arguments or {"city": f"kept_city{number}"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(number):
    return turn("tool", f"result{number}", tool_call_id=f"abcdefgh{number}")


SYSTEM = turn("system", "rules")
ASKED = turn("user", "question")
ANSWERED = turn("assistant", "answer")
AGAIN = turn("user", "more")
CALLED = turn("assistant", "", tool_calls=[call(1)])
OFFER = {"tools": TOOLS}
CHATS = {
    "plain": ([ASKED], {}),
    "turns": ([SYSTEM, ASKED, ANSWERED, AGAIN], {}),
    "empty reply": ([ASKED, turn("assistant", ""), AGAIN], {}),
    "developer": ([turn("developer", "rules"), ASKED], {}),
    "system and developer": ([SYSTEM, turn("developer", "notes"), ASKED], {}),
    "two systems": ([SYSTEM, turn("system", "notes"), ASKED], {}),
    "late system": ([SYSTEM, ASKED, ANSWERED, AGAIN, turn("system", "notes")], {}),
    "tools": ([SYSTEM, ASKED], OFFER),
    "call": ([ASKED, CALLED, result(1)], OFFER),
    "call after a system": ([SYSTEM, ASKED, CALLED, result(1)], OFFER),
    "call with no tools": ([ASKED, CALLED, result(1), ANSWERED, AGAIN], {}),
    "call with text": ([ASKED, turn("assistant", "aside", tool_calls=[call(1)]), result(1)], OFFER),
    "two calls": ([ASKED, turn("assistant", "", tool_calls=[call(1), call(2)]), result(1), result(2)], OFFER),
    "cut-off call": ([ASKED, turn("assistant", "", tool_calls=[call(1, '{"city": "kept_cut')]), AGAIN], OFFER),
    "reasoning": ([ASKED, CALLED | {"reasoning_content": "Let me look."}, result(1)], OFFER),
    "continued": ([ASKED, turn("assistant", "start ")], {"continue_final_message": True}),
}


def reference(source, messages, options):
    variables = {"add_generation_prompt": "continue_final_message" not in options, **options, **TOKENS}
    try:
        [text], _ = render_jinja_template([copy.deepcopy(messages)], chat_template=source, **variables)
    except Exception:
        return None
    return text


def missing(text, messages, options):
    return [word for word in re.findall(r"kept_\w+", str((messages, options))) if word not in text]


def without_clock(text):
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", text)


def judge(source, prompts, messages, options):
    """Returns how the two prompts are related, in capitals if that is a fault."""
    try:
        ours = prompts.render(checked_chat(messages), checked_options(options), Escaper(()))
    except InvalidRequestError:
        ours = None
    if not re.search(r"""["']developer["']""", source):
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    theirs = reference(source, messages, options)
    theirs_is_whole = theirs is not None and not missing(theirs, messages, options)
    if ours is None:
        return "REFUSED BY US ALONE" if theirs_is_whole else "refused, where transformers refuses or drops a message"
    if missing(ours, messages, options):
        return "A MESSAGE IS MISSING"
    if not theirs_is_whole:
        return "whole, where transformers refuses or drops a message"
    if without_clock(ours) == without_clock(theirs):
        return "equal"
    if "Let me look." in ours and "Let me look." not in theirs:
        return "has the reasoning, which the template reads under another name"
    if "tool_calls" in str(messages) and reference(source, *CHATS["call"]) is None:
        return "has its calls as text, since the template refuses ordinary ones"
    if "kept_aside" in theirs.partition("kept_result1")[2] and "kept_aside" in ours.partition("kept_result1")[0]:
        return "has the text beside a call before its result, and not after"
    return "DIFFERENT"


def main(folder):
    verdicts = collections.defaultdict(list)
    for path in sorted(Path(folder).glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        prompts = ChatPrompts(ChatTemplate(source, TOKENS), None)
        for name, (messages, options) in CHATS.items():
            verdicts[judge(source, prompts, messages, options)].append(f"{path.stem}: {name}")
    assert verdicts["equal"]
    for verdict, cases in sorted(verdicts.items(), key=lambda each: -len(each[1])):
        print(len(cases), verdict)
        if verdict.isupper():
            print(*cases, sep="\n")
        elif verdict.startswith("refused"):
            print("   ", *dict.fromkeys(case.partition(":")[0] for case in cases))
    return any(verdict.isupper() for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
