"""The settings of a server. Flags, config files and the keywords of `LLM` all come from this one list."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxserve.config import generation, parsers, speculative
from jaxserve.config.conflicts import find_conflicts
from jaxserve.config.mistakes import SettingsError

KEY_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY")  # The first that is set is the default of --api-key.
SECRET_VARIABLE = "JAXSERVE_CLUSTER_SECRET"

# Each names a module in jaxserve/parsers/tools. If a chat template has several of their formats, the first wins.
TOOL_CALL_PARSERS = ("openai", "gemma4", "mistral", "qwen3_coder", "glm45", "hermes", "granite", "llama3_json")
_TOOL_CALL_ALIASES = {"qwen3_xml": "qwen3_coder", "glm47": "glm45", "granite4": "hermes", "llama4_json": "llama3_json"}
# Each but "none" names a format in jaxserve/parsers/reasoning.py.
REASONING_PARSERS = ("openai_gptoss", "gemma4", "mistral", "granite", "qwen3", "none")
_REASONING_ALIASES = dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47"), "qwen3")

_JSON_PARSERS = (parsers.template_variables, parsers.json_text, generation.parse_overrides, speculative.parse)
_BACKEND = parsers.OneOf("auto", "xla", "pallas", "native", "pallas-interpret")
_QUANTIZATION = parsers.OneOf(
    "gptq",
    "awq",
    "compressed-tensors",
    "fp8",
    "mxfp4",
    "int8",
    "none",
    gptq_marlin="gptq",
    marlin="gptq",
    awq_marlin="awq",
    compressed_tensors="compressed-tensors",
)


def _setting(group: str, *, default: Any, parse: Callable[[Any], Any], help: str, short: str | None = None) -> Any:
    """Declares a field of `Config`. `group` is its section of `--help`, and `short` its short flag."""
    metadata = {"group": group, "parse": parse, "help": help, "short": short}
    is_secret = parse is parsers.keys
    return dataclasses.field(default=default, repr=not is_secret, metadata=metadata)


@dataclass(frozen=True)
class Config:
    """All settings, each under the name of its flag. Making one raises `StartupError` if two of them conflict."""

    host: str = _setting(
        "listening",
        default="127.0.0.1",
        parse=parsers.text,
        help="address to listen on",
    )
    port: int = _setting(
        "listening",
        default=8000,
        parse=parsers.port,
        help="HTTP port; 0 picks a free one",
    )
    grpc_port: int = _setting(
        "listening",
        default=50051,
        parse=parsers.port,
        help="gRPC port; 0 picks a free one",
    )
    api_key: tuple[str, ...] = _setting(
        "listening",
        default=(),
        parse=parsers.keys,
        help="API keys, of which a client must send one (default: JAXSERVE_API_KEY or VLLM_API_KEY)",
    )
    ssl_certfile: str | None = _setting(
        "listening",
        default=None,
        parse=parsers.path,
        help="PEM certificate chain; both ports then use TLS",
    )
    ssl_keyfile: str | None = _setting(
        "listening",
        default=None,
        parse=parsers.path,
        help="the certificate's private key, unless it is in the same file",
    )
    enable_ssl_refresh: bool = _setting(
        "listening",
        default=False,
        parse=parsers.switch,
        help="take up a changed certificate and key with no restart",
    )
    root_path: str = _setting(
        "listening",
        default="",
        parse=parsers.url_prefix,
        help="prefix under which a proxy offers the HTTP routes; they answer with and without it",
    )
    allowed_origins: tuple[str, ...] = _setting(
        "listening",
        default=(),
        parse=parsers.header_list,
        help="origins that CORS allows, besides those on loopback",
    )
    allowed_methods: tuple[str, ...] = _setting(
        "listening",
        default=("*",),
        parse=parsers.header_list,
        help="methods that CORS allows",
    )
    allowed_headers: tuple[str, ...] = _setting(
        "listening",
        default=("*",),
        parse=parsers.header_list,
        help="headers that CORS allows",
    )
    allow_credentials: bool = _setting(
        "listening",
        default=False,
        parse=parsers.switch,
        help="let browsers send credentials across origins",
    )

    model: str = _setting(
        "model",
        default="",
        parse=parsers.text,
        help="Hugging Face model id, a local folder in that layout, or the output of jaxserve convert",
    )
    revision: str | None = _setting(
        "model",
        default=None,
        parse=parsers.text,
        help="branch, tag or commit of a Hugging Face model",
    )
    download_dir: str | None = _setting(
        "model",
        default=None,
        parse=parsers.path,
        help="folder for downloads, in place of Hugging Face's cache",
    )
    hf_overrides: str | None = _setting(
        "model",
        default=None,
        parse=parsers.json_text,
        help="JSON object of values that replace those of config.json",
    )
    tokenizer: str | None = _setting(
        "model",
        default=None,
        parse=parsers.text,
        help="id or folder of a tokenizer other than the model's",
    )
    tokenizer_mode: str = _setting(
        "model",
        default="auto",
        parse=parsers.OneOf("auto", "slow", hf="auto"),
        help="auto prefers tokenizer.json, slow prefers tokenizer.model",
    )
    chat_template: str | None = _setting(
        "model",
        default=None,
        parse=parsers.text,
        help="Jinja file, or the template itself",
    )
    tool_call_parser: str | None = _setting(
        "model",
        default=None,
        parse=parsers.OneOf(*TOOL_CALL_PARSERS, **_TOOL_CALL_ALIASES),
        help="format of tool calls (default: detected from the chat template)",
    )
    reasoning_parser: str | None = _setting(
        "model",
        default=None,
        parse=parsers.OneOf(*REASONING_PARSERS, **_REASONING_ALIASES),
        help="format of reasoning (default: detected from the chat template)",
    )
    default_chat_template_kwargs: str | None = _setting(
        "model",
        default=None,
        parse=parsers.template_variables,
        help="JSON object of variables for the chat template, which a request's own override",
    )
    served_model_name: tuple[str, ...] = _setting(
        "model",
        default=(),
        parse=parsers.names,
        help="model names that the API accepts, in place of MODEL",
    )
    dtype: str = _setting(
        "model",
        default="auto",
        parse=parsers.OneOf("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        help="type of the weights and the activations",
    )
    quantization: str | None = _setting(
        "model",
        default=None,
        parse=_QUANTIZATION,
        help="detected from the checkpoint, and must agree with it; int8 and fp8 quantise a plain one as it loads",
        short="-q",
    )
    max_model_len: int | None = _setting(
        "model",
        default=None,
        parse=parsers.length,
        help="maximum tokens in a prompt plus its output (default: the longest that fits)",
    )
    load_format: str = _setting(
        "model",
        default="auto",
        parse=parsers.OneOf("auto", "dummy", safetensors="auto", fastsafetensors="auto"),
        help="dummy makes up the weights, for benchmarks",
    )
    seed: int | None = _setting(
        "model",
        default=None,
        parse=parsers.integer,
        help="makes sampling repeatable for requests that give no seed",
    )
    generation_config: str = _setting(
        "model",
        default="auto",
        parse=parsers.OneOf("auto", "vllm"),
        help="vllm ignores the sampling defaults of generation_config.json",
    )
    override_generation_config: str | None = _setting(
        "model",
        default=None,
        parse=generation.parse_overrides,
        help="JSON object of sampling defaults that replace those of generation_config.json",
    )
    max_logprobs: int = _setting(
        "model",
        default=20,
        parse=parsers.count,
        help="maximum number of top logprobs that a request may ask for",
    )
    logprobs_mode: str = _setting(
        "model",
        default="raw_logprobs",
        parse=parsers.OneOf("raw_logprobs", "processed_logprobs"),
        help="processed_logprobs are those that were sampled from, after penalties, temperature, top-k and top-p",
    )
    runner: str = _setting(
        "model",
        default="auto",
        parse=parsers.OneOf("auto", "generate", "pooling"),
        help="pooling serves embeddings; auto is pooling for a checkpoint with sentence-transformers' files",
    )

    device: str = _setting(
        "placement",
        default="auto",
        parse=parsers.OneOf("auto", "cuda", "cpu"),
        help="auto is cuda if the machine has an NVIDIA GPU",
    )
    tensor_parallel_size: int = _setting(
        "placement",
        default=1,
        parse=parsers.count,
        help="number of devices that each layer is sharded over",
        short="-tp",
    )
    pipeline_parallel_size: int = _setting(
        "placement",
        default=1,
        parse=parsers.count,
        help="number of pipeline stages",
        short="-pp",
    )
    data_parallel_size: int = _setting(
        "placement",
        default=1,
        parse=parsers.count,
        help="number of replicas, each with devices of its own, behind one port",
        short="-dp",
    )
    enable_expert_parallel: bool = _setting(
        "placement",
        default=False,
        parse=parsers.switch,
        help="give each device of a stage whole experts, and not a part of every expert",
        short="-ep",
    )
    nnodes: int = _setting(
        "placement",
        default=1,
        parse=parsers.count,
        help="number of hosts, which each run this command",
        short="-n",
    )
    node_rank: int = _setting(
        "placement",
        default=0,
        parse=parsers.index,
        help="this host's rank; rank 0 takes the requests",
        short="-r",
    )
    master_addr: str = _setting(
        "placement",
        default="127.0.0.1",
        parse=parsers.host,
        help="address of rank 0, as the other hosts reach it",
    )
    master_port: int = _setting(
        "placement",
        default=29501,
        parse=parsers.fixed_port,
        help="port on which rank 0 listens for the other hosts",
    )

    gpu_memory_utilization: float = _setting(
        "memory",
        default=0.9,
        parse=parsers.fraction,
        help="fraction of each GPU's memory to use",
    )
    kv_cache_memory_bytes: int | None = _setting(
        "memory",
        default=None,
        parse=parsers.size,
        help="size of the KV cache on each device, such as 4GiB",
    )
    kv_cache_dtype: str = _setting(
        "memory",
        default="auto",
        parse=parsers.OneOf("auto", "fp8", "bfloat16", "float16", "float32", fp8_e4m3="fp8"),
        help="fp8 holds twice the tokens; auto is the model's own type, or fp8 if the checkpoint was calibrated for it",
    )
    kv_offloading_size: float = _setting(
        "memory",
        default=0.0,
        parse=parsers.gibibytes,
        help="GiB of host memory, over all hosts, for a KV cache that outlives the engine; 0 is none",
    )
    block_size: int = _setting(
        "memory",
        default=16,
        parse=parsers.count,
        help="tokens in one page (block) of the KV cache",
    )
    num_gpu_blocks_override: int | None = _setting(
        "memory",
        default=None,
        parse=parsers.count,
        help="size of the KV cache in pages",
    )

    max_num_seqs: int | None = _setting(
        "scheduling",
        default=None,
        parse=parsers.count,
        help="maximum requests running at once (default: 256 on a GPU, 32 on a CPU), memory permitting",
    )
    max_num_batched_tokens: int | None = _setting(
        "scheduling",
        default=None,
        parse=parsers.count,
        help="token budget of one step (default: 8192 on a GPU, 512 on a CPU)",
    )
    scheduling_policy: str = _setting(
        "scheduling",
        default="fcfs",
        parse=parsers.OneOf("fcfs", "priority"),
        help="fcfs shares the engine fairly; priority runs the requests with the lowest priority number first",
    )
    enable_prefix_caching: bool = _setting(
        "scheduling",
        default=True,
        parse=parsers.switch,
        help="reuse the KV cache of prompts that share a prefix",
    )
    max_num_queued_reqs: int = _setting(
        "scheduling",
        default=4096,
        parse=parsers.count,
        help="maximum requests waiting and running",
    )
    speculative_config: speculative.SpeculativeConfig | None = _setting(  # noqa: RUF009  It makes a field.
        "scheduling",
        default=None,
        parse=speculative.parse,
        help=f"speculative decoding with a draft model or an EAGLE-3 head, {speculative.DRAFT_EXAMPLE}, "
        f"or by n-gram prompt lookup, {speculative.EXAMPLE}",
        short="-sc",
    )

    attention_backend: str = _setting(
        "kernels",
        default="auto",
        parse=_BACKEND,
        help="auto is pallas on a GPU and native on a CPU if that kernel can run and passes its check, else xla",
    )
    linear_backend: str = _setting(
        "kernels",
        default="auto",
        parse=_BACKEND,
        help="like --attention-backend, for matmuls; on a GPU, only for experts and packed weights",
    )
    enforce_eager: bool = _setting(
        "kernels",
        default=False,
        parse=parsers.switch,
        help="use no CUDA graphs",
    )
    disable_custom_all_reduce: bool = _setting(
        "kernels",
        default=False,
        parse=parsers.switch,
        help="use NCCL in place of XLA's own all-reduce",
    )

    enable_lora: bool = _setting(
        "adapters",
        default=False,
        parse=parsers.switch,
        help="reserve memory for LoRA adapters",
    )
    lora_modules: tuple[str, ...] = _setting(
        "adapters",
        default=(),
        parse=parsers.lora_modules,
        help="LoRA adapters, each as NAME=PATH with a folder or a Hugging Face id",
    )
    max_loras: int = _setting(
        "adapters",
        default=4,
        parse=parsers.count,
        help="maximum LoRA adapters in one step; others wait to be swapped in",
    )
    max_lora_rank: int = _setting(
        "adapters",
        default=16,
        parse=parsers.count,
        help="maximum rank of a LoRA adapter",
    )
    lora_folder: str | None = _setting(
        "adapters",
        default=None,
        parse=parsers.path,
        help="let clients load LoRA adapters from within this folder, and unload any",
    )

    log_level: str = _setting(
        "logging",
        default="info",
        parse=parsers.OneOf("debug", "info", "warning", "error"),
        help="the least severe lines that are logged",
    )
    log_format: str = _setting(
        "logging",
        default="text",
        parse=parsers.OneOf("text", "json"),
        help="json logs one object on each line",
    )
    otlp_traces_endpoint: str | None = _setting(
        "logging",
        default=None,
        parse=parsers.text,
        help="URL of an OpenTelemetry collector, which gets a span for each request",
    )
    disable_log_requests: bool = _setting(
        "logging",
        default=False,
        parse=parsers.switch,
        help="do not log a line for each request",
    )
    disable_log_stats: bool = _setting(
        "logging",
        default=False,
        parse=parsers.switch,
        help="do not log throughput every few seconds under load",
    )

    step_timeout: float = _setting(
        "faults",
        default=60.0,
        parse=parsers.duration,
        help="seconds after which a silent engine counts as hung",
    )
    shutdown_timeout: float = _setting(
        "faults",
        default=30.0,
        parse=parsers.seconds,
        help="seconds that open streams get to finish after SIGTERM",
    )
    distributed_timeout_seconds: float = _setting(
        "faults",
        default=600.0,
        parse=parsers.duration,
        help="seconds to wait for a host that is absent",
    )

    def __post_init__(self) -> None:
        conflicts = list(find_conflicts(self))
        if conflicts:
            raise SettingsError(conflicts)

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names under which the API serves the model."""
        return self.served_model_name or (self.model,)

    @property
    def devices(self) -> int:
        """The number of devices of one replica, on all hosts together."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def devices_per_host(self) -> int:
        """The number of devices of one replica on each host."""
        return self.devices // self.nnodes

    @property
    def devices_of_all_replicas(self) -> int:
        """The number of devices that the server uses on each host."""
        return self.devices_per_host * self.data_parallel_size

    @property
    def host_cache_bytes(self) -> int:
        """The size of the host cache on each host. Its replicas share it."""
        return math.ceil(self.kv_offloading_size * 2**30 / self.nnodes)

    @property
    def lora_slots(self) -> int:
        """The number of LoRA slots. Each costs memory and time, so there are no more than could ever be filled."""
        if not self.enable_lora:
            return 0
        if self.lora_modules and not self.lora_folder:
            return min(self.max_loras, len(self.lora_modules))
        return self.max_loras

    @property
    def max_drafts(self) -> int:
        """The most draft tokens that a request has in one step. It is 0 without speculative decoding."""
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    @property
    def draft_name(self) -> str | None:
        """The folder or Hugging Face id of the draft model or EAGLE-3 head, if there is one."""
        return self.speculative_config.model if self.speculative_config else None

    @property
    def uses_interpreter(self) -> bool:
        """Whether any Pallas kernel runs in Mosaic's interpreter, on the CPU."""
        return "pallas-interpret" in (self.attention_backend, self.linear_backend)


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}
JSON_SETTINGS = {name for name in SETTINGS if SETTINGS[name].metadata["parse"] in _JSON_PARSERS}


def flag(name: str) -> str:
    """Returns the flag of a setting: `max_model_len` gives `--max-model-len`."""
    return "--" + name.replace("_", "-")
