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
    "CLOSING{% endif %}{% endfor %}<assistant>"
)


def template(call, opening="", closing=""):
    return _TEMPLATE.replace("CALL", call, 1).replace("OPENING", opening).replace("CLOSING", closing)


_IN_A_LIST = """{{ (f | tojson)[:-1] }}, "id": "{{ each.id }}"}{{ '' if loop.last else ', ' }}"""
TEMPLATES = {
    "hermes": template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "llama": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "mistral": template(_IN_A_LIST, "[TOOL_CALLS][", "]"),
    "mistral-spaced": template(_IN_A_LIST, "[TOOL_CALLS] [", "]"),
    "mistral-with-id": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ each.id }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral-by-name": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}
