"""Flags and config files, as people type them."""

import json
import shlex
from pathlib import Path

import pytest

from jaxserve.cli import main, serve
from jaxserve.cli.flags import config_from
from jaxserve.config.settings import SETTINGS, Config, flag
from jaxserve.config.speculative import SpeculativeConfig

ROOT = Path(__file__).parents[2]


@pytest.fixture
def parse(monkeypatch, capsys, tmp_path):
    """Gives the settings that `jaxserve serve` would start with, or else the error that it prints."""

    def run(line, file=None):
        configs = []
        monkeypatch.setattr(serve, "run", lambda arguments: configs.append(config_from(arguments)) or 0)
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            line += f" --config {tmp_path / 'c.yaml'}"
        status = main.run(["serve", *(shlex.split(line) if "'" in line else line.split())])
        assert status == (0 if configs else 2)
        return configs[0] if configs else capsys.readouterr().err

    return run


def test_flags_take_dashes_underscores_units_and_vllms_spellings(parse):
    line = "--model a_b -tp 2 --max_model_len=32k --max-num-seqs 1K --dtype half --kv-cache-memory-bytes 1.5GiB"
    assert parse(f"{line} --no-enable_prefix_caching --served-model-name x y_z") == Config(
        model="a_b",
        tensor_parallel_size=2,
        max_model_len=32000,
        max_num_seqs=1024,
        dtype="float16",
        kv_cache_memory_bytes=3 * 2**29,
        enable_prefix_caching=False,
        served_model_name=("x", "y_z"),
    )


def test_adapters_and_quantisation_take_vllms_spellings(parse):
    config = parse('m -q GPTQ_Marlin --enable-lora --lora-modules a=/x=y {"name":"b","path":"o/n"}')
    assert (config.quantization, config.lora_modules) == ("gptq", ("a=/x=y", "b=o/n"))
    assert parse("m", "enable-lora: yes\nlora-modules: [a=/x]\nquantization: awq_marlin").lora_modules == ("a=/x",)


def ngram(shortest, longest):
    return SpeculativeConfig(
        method="ngram", num_speculative_tokens=3, prompt_lookup_min=shortest, prompt_lookup_max=longest
    )


def test_speculation_takes_vllms_json_and_its_defaults(parse):
    given = '{"method":"ngram","num_speculative_tokens":3%s}'
    assert parse(f"m --speculative-config {given % ''}").speculative_config == ngram(5, 5)
    assert parse("m -sc " + given % ',"prompt_lookup_max":4').speculative_config == ngram(4, 4)
    nested = "speculative_config:\n  model: ngram\n  num_speculative_tokens: 3\n  prompt_lookup_min: 2"
    assert parse("m", nested).speculative_config == ngram(2, 2)
    assert parse("m", f"speculative-config: {given % ''}") == parse("m", f"speculative-config: '{given % ''}'")


def test_a_draft_is_named_as_in_vllm_and_keys_that_change_nothing_are_accepted(parse):
    given = '{"method":"eagle3","model":"a/B","revision":"v2","num_speculative_tokens":2%s}'
    wanted = SpeculativeConfig(method="eagle3", model="a/B", revision="v2", num_speculative_tokens=2)
    harmless = ',"draft_tensor_parallel_size":1,"max_model_len":2048,"parallel_drafting":false,"quantization":null'
    assert parse("m -sc " + given % "").speculative_config == wanted
    assert parse("m -sc " + given % harmless).speculative_config == wanted
    assert parse('m -sc {"model":"a/B","num_speculative_tokens":2}').speculative_config.method == "auto"


def test_drafts_by_batch_size_carry_over_gaps_and_never_exceed_the_maximum(parse):
    given = 'm -sc {"model":"a/b","num_speculative_tokens":3%s}'
    schedule = ',"num_speculative_tokens_per_batch_size":[[32,64,0],[1,2,5],[8,16,1]]'
    speculation = parse(given % schedule).speculative_config
    assert [speculation.fixed_drafts(size) for size in (1, 2, 7, 8, 31, 32, 500)] == [3, 3, 3, 1, 1, 0, 0]
    assert parse(given % "").speculative_config.fixed_drafts(1) is None
    in_yaml = "speculative-config:\n  model: a/b\n  parallel_drafting: false\n  num_speculative_tokens: 3\n"
    in_yaml += "  num_speculative_tokens_per_batch_size: [[1, 2, 5], [8, 16, 1], [32, 64, 0]]"
    assert parse("m", in_yaml).speculative_config == speculation


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("ngram", "a JSON object, such as"),
        ('{"method":"eagle","num_speculative_tokens":3}', "the method 'eagle' is not supported"),
        ('{"method":"deepseek_mtp","num_speculative_tokens":3}', '"eagle3" with an EAGLE-3 head'),
        ('{"method":"suffix","num_speculative_tokens":3}', '"ngram", which'),
        ('{"method":"eagle3","num_speculative_tokens":3}', '"model" in it'),
        ('{"num_speculative_tokens":3}', "a draft model or an EAGLE-3 head"),
        ('{"model":"a/b"}', '"num_speculative_tokens": 3'),
        ('{"model":"a/b","num_speculative_tokens":3,"quantization":"fp8"}', "quantisation is detected"),
        ('{"model":"a/b","num_speculative_tokens":3,"parallel_drafting":true}', "leave out 'parallel_drafting'"),
        ('{"model":"a/b","num_speculative_tokens":3,"num_speculative_tokens_per_batch_size":[1,4,3]}', "a list of ["),
        ('{"model":"a/b","num_speculative_tokens":3,"num_speculative_tokens_per_batch_size":[[2,4,3]]}', "starts at 1"),
        (
            '{"model":"b","num_speculative_tokens":3,"num_speculative_tokens_per_batch_size":[[1,4,3],[4,5,1]]}',
            "4 to 5",
        ),
        ('{"method":"ngram","model":"a/b","num_speculative_tokens":3}', "no draft model"),
        ('{"method":"ngram"}', '"num_speculative_tokens": 5'),
        ('{"method":"ngram","num_speculative_tokens":0}', "from 1 to 63 as num_speculative_tokens"),
        ('{"method":"ngram","num_speculative_tokens":16}', "--block-size 32"),
        ('{"method":"ngram","num_speculative_tokens":3,"lookup":2}', "no 'lookup'"),
        ('{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_min":3,"prompt_lookup_max":2}', "no more than"),
    ],
)
def test_speculation_that_cannot_be_done_is_refused_with_a_fix(parse, given, words):
    assert words in parse(f"m --speculative-config {given}")


def test_a_flag_overrides_the_file(parse):
    config = parse("m --port 8000 --enable-prefix-caching", "model: f\nport: 1\nseed: 0\nenable-prefix-caching: no")
    assert config == Config(model="m", seed=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it_means_what_it_says(parse, encoding):
    text = (
        "# Ours\r\nmodel: m\r\nrevision: 0123\r\nmax_model_len: '8_192'\r\nenable-prefix-caching: Off\r\ntokenizer:\r\n"
    )
    assert parse("", (text + "served-model-name: [1.10, no]\r\n").encode(encoding)) == Config(
        model="m", revision="0123", max_model_len=8192, enable_prefix_caching=False, served_model_name=("1.10", "no")
    )


def test_a_typed_file_gives_the_clean_files_result(parse):
    clean = "max-model-len: 32000\nkv-cache-memory-bytes: 4294967296\nenforce-eager: true\nallow-credentials: true\n"
    typed = "\ufeffmax_model_len: 32k\r\nkv_cache_memory_bytes : 4GiB \r\nenforce_eager: yes\r\nallow-credentials: True"
    wanted = Config(
        model="m", max_model_len=32000, kv_cache_memory_bytes=2**32, enforce_eager=True, allow_credentials=True
    )
    assert parse("m", typed) == parse("m", clean) == wanted


def test_a_key_comes_from_the_flag_the_file_or_either_variable_and_is_never_shown(parse, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "v")
    assert parse("m").api_key == ("v",)
    monkeypatch.setenv("JAXSERVE_API_KEY", "j\n")
    assert [parse("m").api_key, parse("m", "api-key: 0123").api_key] == [("j",), ("0123",)]
    assert parse("m --api-key a b", "api-key: f").api_key == ("a", "b")
    shown = [repr(parse("m --api-key hunter2")), parse("m --api-key hunter2é"), parse("m --apikey=hunter2")]
    shown += [
        parse("m", text) for text in ("api-key: 'hunter2", "api-key: [hunter2", "api-key:hunter2", "api-key: *hunter2")
    ]
    assert not [text for text in shown if "hunter2" in text]


@pytest.mark.parametrize(
    ("line", "file", "words"),
    [
        ("", None, "no model was given"),
        ("a --model b", None, "two models"),
        ("m --max-model-length 5", None, "try: --max-model-len"),
        ("m --port 70000", None, "--port cannot be '70000'"),
        ("m -tp 0", None, "--tensor-parallel-size cannot be '0'"),
        ("m --max-model-len 4GiB", None, "a whole number"),
        ("m --max-model-len 32.768", None, "a whole number"),
        ("m --gpu-memory-utilization 90", None, "such as 0.9"),
        ("m --step-timeout nan", None, "--step-timeout"),
        ("m --dtype int8", None, "one of auto, bfloat16"),
        ("m --port", None, "expected one argument"),
        ("m --kv-cache-memory-bytes 1G --num-gpu-blocks-override 9", None, "give one"),
        ("m --config absent.yaml", None, "absent.yaml cannot be read"),
        ("m -q bitsandbytes", None, "one of gptq, awq"),
        ("m --lora-modules a=b", None, "add --enable-lora"),
        ("m --enable-lora --lora-modules path-alone", None, "NAME=PATH"),
        ("m --node-rank 1", None, "try: --nnodes"),
        ("m -tp 2 --nnodes 2 --node-rank 2", None, "a rank from 0 to 1"),
        ("m --nnodes 2", None, "does not divide"),
        ("m -tp 2 -pp 3 --nnodes 2", None, "try: --tensor-parallel-size 3 --pipeline-parallel-size 2"),
        ("m --master-addr 10.0.0.1:29501", None, "with no port"),
        ("m --master-addr 0.0.0.0", None, "one host"),
        ("m -pp 2 --nnodes 2 --master-port 8000", None, "also a serving port"),
        ("m", "api-key:", "api-key is empty"),
        ("m", "api-key: ${API_KEY}", "JAXSERVE_API_KEY"),
        ("m", "api-key: [real, $API_KEY]", "JAXSERVE_API_KEY"),
        ("m --api-key $(API_KEY)", None, "JAXSERVE_API_KEY"),
        ("m --allow-credentials --allowed-origins *", None, "your own origins"),
        ("m --ssl-keyfile k", None, "without --ssl-certfile"),
        ("m", "max-num-seq: 4", "try: max-num-seqs"),
        ("m", "port: 1\nport: 2", "given twice"),
        ("m", "max-num-seqs: 1\nmax_num_seqs: 2", "given twice"),
        ("m", "port: [1, 2]", "port cannot be"),
        ("m", "listening:\n  port: 1", "line 2"),
        ("m", "port=1", "name: value"),
        ("m", "port: 1\n\tseed: 2", "line 2"),
    ],
)
def test_a_mistake_is_one_line_and_a_fix(parse, line, file, words):
    problem, fix = parse(line, file).splitlines()
    assert problem.startswith("error: ") and fix.startswith("  try: ") and words in problem + fix


@pytest.mark.parametrize("preset", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_preset_is_a_whole_config(parse, preset):
    assert isinstance(parse(f"--config {preset}"), Config)


def test_the_manual_lists_every_flag():
    manual = (ROOT / "docs" / "serving.md").read_text()
    assert [name for name in SETTINGS if f"`{flag(name)}" not in manual] == []


def test_each_vllm_flag_with_nothing_to_do_gets_one_line_that_says_why(parse, caplog):
    caplog.set_level("INFO", "jaxserve")
    idle = [
        "--swap-space 16",
        "--worker-use-ray",
        "--headless",
        "--enable-chunked-prefill",
        "--trust-remote-code",
        "-dpp 13345",
    ]
    assert parse(f"{' '.join(idle)} m --max-model-len auto", "kv_cache_dtype: auto") == Config(model="m")
    assert len(caplog.messages) == len(idle) and all("has nothing to do here: " in line for line in caplog.messages)
    assert all(given.split()[0] in caplog.text for given in idle[:-1])


@pytest.mark.parametrize("line", ["--rope-scaling {}", "--hf-token hunter2", "--lora-dtype float32"])
def test_a_vllm_flag_that_would_change_results_is_refused_by_name(parse, line):
    error = parse(f"m {line}")
    assert f"{line.split()[0]} is not supported" in error and "hunter2" not in error


def test_switches_have_their_opposites_in_a_file_too(parse):
    config = parse(
        'm --allowed-origins ["https://a.example"]', "no-enable-prefix-caching: true\nenable-log-requests: false"
    )
    assert config == Config(
        model="m", enable_prefix_caching=False, disable_log_requests=True, allowed_origins=("https://a.example",)
    )


@pytest.mark.parametrize(
    "value",
    [
        "\n  enable_thinking: no\n  n: [1]",
        '{"enable_thinking": false, "n": [1]}',
        """'{"enable_thinking": false, "n": [1]}'""",
    ],
)
def test_a_config_files_template_variables_keep_their_types(parse, value):
    config = parse(
        "m --reasoning-parser deepseek_r1 --tool-call-parser qwen3_xml", f"default-chat-template-kwargs: {value}"
    )
    assert config.default_chat_template_kwargs == '{"enable_thinking": false, "n": [1]}'
    assert (config.reasoning_parser, config.tool_call_parser) == ("qwen3", "qwen3_coder")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


# These have the flags of vLLM's manual, its two Helm charts and models' cards.
@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            f"--hf-overrides '{json.dumps({'rope_parameters': YARN})}' --max-model-len 131072",
            {"hf_overrides": json.dumps({"rope_parameters": YARN}), "max_model_len": 131072},
        ),
        (
            "--no-enable-chunked-prefill --no-enable-prefix-caching --gpu_memory_utilization 0.8 --max_loras 2",
            {"enable_prefix_caching": False, "gpu_memory_utilization": 0.8, "max_loras": 2},
        ),
        ("--enable-reasoning --reasoning-parser deepseek_r1", {"reasoning_parser": "qwen3"}),
        ("--tensor-parallel 2 --kv-cache-memory=1024", {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 1024}),
        (
            "--disable-prefix-caching --no-enable-log-requests --device-memory-utilization 0.5",
            {"enable_prefix_caching": False, "disable_log_requests": True, "gpu_memory_utilization": 0.5},
        ),
        ("--enforce-eager True --enable-prefix-caching=false", {"enforce_eager": True, "enable_prefix_caching": False}),
        ("-O3 -O 3 -O=2 -O.level=3 -cc.mode=3 -cc {} -cc.cudagraph_capture_sizes+ 1,2 -n1 -tp=1", {}),
        ("--limit-mm-per-prompt.image 0 --limit_mm_per_prompt.video=0 --enable-sleep-mode --async-scheduling", {}),
        ("--task embed", {"runner": "pooling"}),
        ("--task embedding --runner auto", {"runner": "pooling"}),
        ("--runner pooling --convert embed", {"runner": "pooling"}),
        ("--task auto --convert none --max-model-len -1", {}),
        ("--root-path llm/v2/ --api-key -abc", {"root_path": "/llm/v2", "api_key": ("-abc",)}),
    ],
)
def test_a_pasted_command_line_means_what_it_does_to_vllm(parse, line, settings):
    assert parse(f"m {line}") == parse(f"{line} --model m") == Config(model="m", **settings)


def test_each_flag_of_vllm_is_read_with_its_values_and_none_is_unknown(parse):
    lines = (ROOT / "tests" / "config" / "vllm_serve_flags.txt").read_text().splitlines()[1:]
    assert len(lines) > 350
    for line in lines:
        words = f"{line} m" if " " not in line else f"1 {line}"  # A switch must not take the model.
        result = str(parse(words))
        assert not [text for text in ("takes no", "no model", "expected one", "two models") if text in result], line


def test_dotted_flags_build_json_with_its_types_and_add_to_a_whole_object(parse):
    line = "m --speculative_config.method=ngram -sc.prompt_lookup_max 4 -sc " + '{"num_speculative_tokens":3}'
    line += " --default-chat-template-kwargs.enable_thinking false --default-chat-template-kwargs.b False"
    line += " --hf-overrides.a.b_c 3 --hf-overrides.a.d=x=y --hf-overrides.e+ p --hf-overrides.e+=q,r"
    line += " --hf-overrides.f 2K --override-generation-config.temperature 0.5"
    config = parse(line)
    assert config.speculative_config == ngram(4, 4)
    assert json.loads(config.default_chat_template_kwargs) == {"enable_thinking": False, "b": False}
    assert json.loads(config.hf_overrides) == {"a": {"b_c": 3, "d": "x=y"}, "e": ["p", "q", "r"], "f": 2048}
    assert json.loads(config.override_generation_config) == {"temperature": 0.5}


def test_a_file_takes_mappings_and_dotted_keys_wherever_vllm_does(parse):
    file = "hf-overrides.b.c: no\nhf_overrides:\n  a: 1.5\ncompilation-config:\n  pass_config: {fuse: true}\n"
    file += "limit-mm-per-prompt: {image: 0}\nno-async-scheduling: true\ntask: embed"
    assert parse("m", file) == Config(model="m", hf_overrides='{"a": 1.5, "b": {"c": false}}', runner="pooling")


def test_all_mistakes_of_a_command_line_and_its_file_are_reported_at_once(parse):
    line = "m extra --max-model-length 5 --port --dtype int8 --rope-theta 1 --pooler-config.pooling_type MEAN"
    line += " --lora-modules a=b --seed.a 1 --override-generation-config.top_p 7 --task embed --runner generate"
    lines = parse(line, "max-num-seq: 4\nblock-size: x\nlistening:\n  port: 1\nssl-keyfile: k").splitlines()
    wanted = [
        ("line 4", "name: value"),
        ("max-num-seq is not", "max-num-seqs"),
        ("block-size cannot be 'x'", "a whole number"),
        ("extra argument 'extra'", "one MODEL"),
        ("no flag --max-model-length", "--max-model-len"),
        ("--port expected", "--port VALUE"),
        ("--seed takes no JSON", "without a dot"),
        ("--dtype cannot be", "one of auto"),
        ("--rope-theta is not supported", "--hf-overrides"),
        ("--pooler-config is not supported", "sentence-transformers"),
        ("--override-generation-config cannot be", "top_p"),
        ("--task means the runner pooling", "--runner"),
        ("--ssl-keyfile is given without", "give both"),
        ("--lora-modules is given without", "add --enable-lora"),
    ]
    for problem, fix, (in_problem, in_fix) in zip(lines[::2], lines[1::2], wanted, strict=True):
        assert problem.startswith("error: ") and in_problem in problem
        assert fix.startswith("  try: ") and in_fix in fix


@pytest.mark.parametrize(
    "line",
    ["m -tp two --nnodes 2", "m --enable-lorra --lora-modules a=b", "--eager m", "m '--api-key hunter2'", "m --tp 2"],
)
def test_one_mistake_brings_no_others_after_it(parse, line):
    error = parse(line)
    assert error.count("error: ") == 1 and "hunter2" not in error
