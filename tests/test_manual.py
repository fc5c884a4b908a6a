"""SmolLM2-135M as a user meets it: the manual's examples, schemas at a high temperature, and a tool's round trip."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.checkpoints import SMOLLM2
from tests.support.schemas import SCHEMAS, validate
from tests.support.servers import Server
from tests.support.tools import TOOLS, WEATHER

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    return [
        (f"{page.stem}-{index}", code)
        for page, text in sorted(PAGES.items())
        for index, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    ]


def calls_in(script):
    """A command goes on over indented lines."""
    return "".join(re.findall(r"^(?:curl|grpcurl) .*\n(?:[ }].*\n)*", script, re.MULTILINE))


# The agents need packages and models of their own, so `scripts/check-release agents` runs their page.
PYTHON = {name: code for name, code in blocks("python") if not name.startswith("agents-")}
SHELL = {name: calls_in(code) for name, code in blocks("sh") if calls_in(code)}


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    (adapter := folder / "v2").mkdir()
    (adapter / "adapter_config.json").write_text('{"r": 1}')
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    factors = {name.format("A"): np.ones((1, 576), np.float32), name.format("B"): np.zeros((576, 1), np.float32)}
    save_file(factors, adapter / "adapter_model.safetensors")
    flags = ["--revision", SMOLLM2["revision"], "--max-num-seqs=16", "--max-num-batched-tokens=16"]
    flags += ["--max-model-len=1024", "--enable-lora", "--max-loras=1", "--max-lora-rank=1", f"--lora-folder={folder}"]
    with Server(folder / "server", SMOLLM2["model"], *flags, small=False) as started:
        yield started.ready()


def run(server, command, code):
    code = re.sub(r"127\.0\.0\.1:5005\d", server.address, code).replace("127.0.0.1:8000", server.http_address)
    done = subprocess.run([*command, "-c", code], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("example", PYTHON)
def test_a_python_example_runs(smollm2, example):
    assert run(smollm2, [sys.executable], PYTHON[example]).strip() or "print(" not in PYTHON[example]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("grpcurl")), reason="needs curl and grpcurl")
@pytest.mark.parametrize("example", SHELL)
def test_a_curl_example_gets_an_answer(smollm2, example):
    assert run(smollm2, ["bash", "-e"], 'curl() { command curl --fail-with-body "$@"; }\n' + SHELL[example]).strip()


def test_the_manual_has_examples_and_every_link_in_it_leads_somewhere():
    assert len(PYTHON) > 4 and len(SHELL) > 3
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", text)):
            path = (page.parent / target).resolve() if target else page
            headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert path.exists() and anchor in ["", *anchors], f"{page.name}: {target}#{anchor}"


@pytest.mark.slow
def test_two_hundred_hot_replies_keep_to_ten_schemas(smollm2):
    def ask(name):
        shape = {"type": "json_schema", "json_schema": {"name": name, "schema": SCHEMAS[name]}}
        asked = [{"role": "user", "content": f"Make up a {name} in JSON."}]
        options = {"temperature": 1.3, "seed": 0, "n": 20, "max_tokens": 64, "response_format": shape}
        return smollm2.openai.chat.completions.create(model="", messages=asked, **options).choices

    with ThreadPoolExecutor(2) as threads:
        replies = dict(zip(SCHEMAS, threads.map(ask, SCHEMAS), strict=True))
    finished = [(name, each) for name, choices in replies.items() for each in choices if each.finish_reason != "length"]
    for name, choice in finished:
        validate(choice.message.content, SCHEMAS[name])
    print(f"{len(finished)} of 200 replies are whole and valid, and the others reached max_tokens")
    assert sum(map(len, replies.values())) == 200 and len(finished) > 150
    assert {name for name, _ in finished} == {*SCHEMAS}


@pytest.mark.slow
def test_openais_package_completes_a_round_trip_with_a_model_that_was_never_taught_tools(smollm2):
    chat = [{"role": "user", "content": "How warm is it in Oslo?"}]
    asked = {"model": "", "temperature": 0, "max_tokens": 64}
    [first] = smollm2.openai.chat.completions.create(
        messages=chat, tools=TOOLS[:1], tool_choice="required", **asked
    ).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "weather")
    validate(call.function.arguments, WEATHER)
    assert json.loads(call.function.arguments)["city"] == "Oslo"
    chat += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}]
    [last] = smollm2.openai.chat.completions.create(messages=chat, **asked).choices
    assert "17" in last.message.content and not last.message.tool_calls


def test_every_source_file_that_the_architecture_page_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py|/))`", PAGES[ROOT / "docs" / "architecture.md"])
    assert len(paths) > 25
    assert [path for path in paths if not (ROOT / "jaxserve" / path).exists() and not (ROOT / path).exists()] == []
