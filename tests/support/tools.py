"""Defines tools, and a small chat template for each format of tool calls."""

from tests.support.schemas import WORD, record

WEATHER = record(city=WORD, unit={"enum": ["C", "F"]})
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's <sky>.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather.alerts", "description": "Any storms."}},
]

_TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}<{{ m.role }}{% if 'tool_call_id' in m %} {{ m.tool_call_id }}{% endif %}>{{ m.content }}"
    "{% if 'tool_calls' in m %}OPENING{% for each in m.tool_calls %}{% set f = each.function %}CALL{% endfor %}"
    "CLOSING{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def template(call, opening="", closing=""):
    """Returns a template in which `call` writes each call, whose function is `f`."""
    return _TEMPLATE.replace("CALL", call, 1).replace("OPENING", opening).replace("CLOSING", closing)


_IN_A_LIST = """{{ (f | tojson)[:-1] }}, "id": "{{ each.id }}"}{{ '' if loop.last else ', ' }}"""
_RAW_VALUE = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.content %}<|start|>assistant<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>"
    "{{ m.content }}<|end|>{% endif %}{% for each in m.tool_calls %}<|start|>assistant to=functions."
    "{{ each.function.name }}<|channel|>commentary json<|message|>{{ each.function.arguments | tojson }}<|call|>"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text.replace("VALUE", _RAW_VALUE) + "{% endfor %}"


def _glm(gap):
    pair = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}"
    return template(f"<tool_call>{{{{ f.name }}}}{gap}{_each_argument(pair)}</tool_call>")


def thinking(source, start="<think>\n", end="\n</think>\n\n", prompt=""):
    """Makes a template of `template` show reasoning. `prompt` is Jinja for what follows the assistant's last tag."""
    shown = f"{{% if m.reasoning_content %}}{start}{{{{ m.reasoning_content }}}}{end}{{% endif %}}{{{{ m.content }}}}"
    return source.replace("{{ m.content }}", shown).replace(
        "<assistant>{% endif %}", f"<assistant>{prompt}{{% endif %}}"
    )


TEMPLATES = {
    "hermes": template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "llama": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "mistral": template(_IN_A_LIST, "[TOOL_CALLS][", "]"),
    "mistral-spaced": template(_IN_A_LIST, "[TOOL_CALLS] [", "]"),
    "mistral-with-id": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ each.id }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral-by-name": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "granite": template("{{ f | tojson }}{{ '' if loop.last else ', ' }}", "<|tool_call|>[", "]"),
    "qwen-xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ k }}>\nVALUE\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "gemma4": _GEMMA_VALUE + template("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
    "harmony": _HARMONY,
}
THINKING_TEMPLATES = {
    "hermes": thinking(TEMPLATES["hermes"]),
    "qwen-xml": thinking(TEMPLATES["qwen-xml"], prompt="<think>\n"),
    "glm47": thinking(TEMPLATES["glm47"], "<think>", "</think>", prompt="<think>"),
    "mistral-by-name": thinking(TEMPLATES["mistral-by-name"], "[THINK]", "[/THINK]"),
    "gemma4": thinking(TEMPLATES["gemma4"], "<|channel>thought\n", "\n<channel|>"),
    "harmony": _HARMONY,
}
# A tokenizer may have any of these as a special token.
MARKERS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<think>", "</think>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
