"""Opens the tiny checkpoints as the front end does, and encodes prompts with them."""

from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve_client.requests import checked_options, checked_prompt
from tests.support.checkpoints import CHECKPOINTS

HELLO = [{"role": "user", "content": "Hello"}]


def opened(folder, **settings):
    return open_model(Config(model=str(CHECKPOINTS / folder), **settings))


def encode(model, prompt, **options):
    return model.encode(checked_prompt(prompt), checked_options(options))


def rendered(template, messages=HELLO, **options):
    model = opened("llama3-tiny", chat_template=template)
    return model.chat_prompts.render(checked_prompt(messages), checked_options(options), model.tokenizer.escaper)
