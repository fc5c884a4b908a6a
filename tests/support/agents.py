"""A server whose model recites what an agent's would write. A prompt picks its reply with a marker, such as @@ask@@."""

import anthropic
import openai

from jaxserve import Client
from tests.support import reciter
from tests.support.servers import Server

KEY, OTHER_KEY = "first-key", "second-key"
AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
CONTEXT = 2048

# It is like Qwen3.5's: it refuses a late system message, and shows reasoning only since the last user message.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content and loop.index > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {{ style }}{{ reasoning_effort }}\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "I need the sky, STOP, and more."
ARGUMENTS = '{"city": "Å\\nrhus 🥝"}'
COUNTING = [f" {number}" for number in range(100, 190)]

SCRIPTS = {
    "ask": [
        *("<think>", "I need", " the sky", ", STOP,", " and more.", "</think>", "\n\n"),
        *("<tool_call>", '\n{"name": "', "weather", '", "arguments": ', '{"city', '": "Å\\n', "rhus ", '🥝"}', "}\n"),
        "</tool_call>",
    ],
    "two": [
        *("Looking.", '\n<tool_call>{"name": "files__read", "arguments": {"path": ', '"a"}}</tool_call>'),
        *(
            '<tool_call>{"name": "patch", "arguments": {"input": "*** a',
            "\\n\\ud83e",
            '\\udd5d \\"b\\""',
            "}}</tool_call>",
        ),
    ],
    "count": ["<think>Count.</think>", *COUNTING],
    "answer": ["<think>\nIt is", " dry.\n</think>\n\n", "No", " rain", " STOP", " today."],
}
ANSWER = "No rain STOP today."


class AgentServer(Server):
    def ready(self):
        super().ready()
        self.client.close()
        self.client = Client(self.address, api_key=KEY)
        self.openai = self.openai_with(KEY)
        self.anthropic = anthropic.Anthropic(
            base_url=f"http://{self.http_address}", api_key=KEY, max_retries=0, _strict_response_validation=True
        )
        return self

    def openai_with(self, key):
        url = f"http://{self.http_address}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def start(folder, **options):
    special = ["<|im_start|>", "<think>", "</think>"]
    model = reciter.write(folder / "model", SCRIPTS, TEMPLATE, special=special)
    flags = [f"--max-model-len={CONTEXT}", "--served-model-name=agent", "--api-key", KEY, OTHER_KEY]
    flags += ["--default-chat-template-kwargs", '{"style": "plain"}', "--speculative-config"]
    flags += ['{"method": "ngram", "num_speculative_tokens": 3}']
    return AgentServer(folder / "server", model, *flags, **options)
