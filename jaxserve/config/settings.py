"""The settings of a server. Flags, config files and the keywords of `LLM` all come from this one list."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.config import parsers, speculative, vllm_flags
from jaxserve.errors import StartupError

KEY_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY")  # The first that is set is the default of --api-key.
SECRET_VARIABLE = "JAXSERVE_CLUSTER_SECRET"

# Each names a module in jaxserve/parsers/tools. If a chat template has several of their formats, the first wins.
TOOL_CALL_PARSERS = ("openai", "gemma4", "mistral", "qwen3_coder", "glm45", "hermes", "granite", "llama3_json")
_TOOL_CALL_ALIASES = {"qwen3_xml": "qwen3_coder", "glm47": "glm45", "granite4": "hermes", "llama4_json": "llama3_json"}
# Each but "none" names a format in jaxserve/parsers/reasoning.py.
REASONING_PARSERS = ("openai_gptoss", "gemma4", "mistral", "granite", "qwen3", "none")
_REASONING_ALIASES = dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47"), "qwen3")

# A reference to a variable, as shells, Kubernetes, Helm and Windows write one.
_UNEXPANDED_VARIABLE = re.compile(r"\$\{.+\}|\$\([A-Za-z_]\w*\)|\{\{.+\}\}|^\$[A-Z_][A-Z0-9_]*$|^%[A-Z_][A-Z0-9_]*%$")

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
        parse=parsers.OneOf("auto", "dummy", safetensors="auto"),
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
        self._check_listening()
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            problem = "--kv-cache-memory-bytes and --num-gpu-blocks-override both size the KV cache"
            raise StartupError(problem, "give one")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            problem = "--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns off"
            raise StartupError(problem, "leave one out")
        for name in ("lora_modules", "lora_folder"):
            if getattr(self, name) and not self.enable_lora:
                raise StartupError(f"{flag(name)} is given without --enable-lora", "add --enable-lora")
        self._check_placement()
        self._check_speculation()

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

    def require_model(self) -> None:
        """Raises `StartupError` if no model was given."""
        if self.model:
            return
        fix = "HuggingFaceTB/SmolLM2-135M-Instruct as the first argument"
        if len(self.api_key) > 1:  # The model's name was probably taken for one more key.
            fix = "MODEL before --api-key, which takes several keys"
        raise StartupError("no model was given", fix)

    def _check_listening(self) -> None:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile is given without --ssl-certfile", "give both")
        if "*" in self.allowed_origins and self.allow_credentials:
            problem = "--allow-credentials with --allowed-origins * would let any page act as its visitor"
            raise StartupError(problem, """--allowed-origins '["https://example.com"]', with your own origins""")
        if self.port and self.port == self.grpc_port:
            raise StartupError(f"--port and --grpc-port are both {self.port}", "a port for each")

    def _check_placement(self) -> None:
        tp = self.tensor_parallel_size
        pp = self.pipeline_parallel_size
        nnodes = self.nnodes
        if self.node_rank >= nnodes:
            fix = f"a rank from 0 to {nnodes - 1}" if nnodes > 1 else "--nnodes with the number of hosts"
            raise StartupError(f"--node-rank is {self.node_rank}, but --nnodes is {nnodes}", fix)
        if self.data_parallel_size > 1 and nnodes > 1:
            dp = self.data_parallel_size
            problem = f"--data-parallel-size {dp} keeps all replicas on one host, but --nnodes is {nnodes}"
            raise StartupError(problem, "a server on each host, or on each group of hosts, behind a load balancer")
        if self.devices % nnodes:
            problem = f"--nnodes is {nnodes}, which does not divide the {self.devices} of -tp {tp} times -pp {pp}"
            raise StartupError(problem, "a --tensor-parallel-size that counts the devices of all hosts in a stage")
        stage_has_whole_hosts = tp % self.devices_per_host == 0
        host_has_whole_stages = self.devices_per_host % tp == 0
        if not stage_has_whole_hosts and not host_has_whole_stages:
            problem = f"stages of {tp} devices would straddle hosts of {self.devices_per_host}"
            fix = f"--tensor-parallel-size {self.devices_per_host} --pipeline-parallel-size {nnodes}"
            raise StartupError(problem, fix)
        if nnodes > 1 and self.node_rank == 0 and self.master_port in (self.port, self.grpc_port):
            raise StartupError(f"--master-port {self.master_port} is also a serving port", "a port for each")

    def _check_speculation(self) -> None:
        """A request's token and its drafts must fit in one step, and may need at most one new page."""
        for name in ("block_size", "max_num_batched_tokens"):
            limit = getattr(self, name)
            if limit and self.max_drafts >= limit:
                raise StartupError(
                    f"num_speculative_tokens is {self.max_drafts}, and must be less than {flag(name)}, "
                    f"which is {limit}",
                    f"fewer, or {flag(name)} {2 ** self.max_drafts.bit_length()}",
                )


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}


def flag(name: str) -> str:
    """Returns the flag of a setting: `max_model_len` gives `--max-model-len`."""
    return "--" + name.replace("_", "-")


def setting_name(key: str) -> str:
    """Returns the setting that a flag, a keyword or a key in a file spells."""
    return key.lstrip("-").replace("-", "_")


def key_from_environment() -> tuple[str, ...]:
    """Returns the API key that the environment sets, as a value for `api_key`."""
    for variable in KEY_VARIABLES:
        if os.environ.get(variable):
            return _parse_value(parsers.keys, os.environ[variable], variable)
    return ()


def parse_settings(raw_values: Mapping[str, Any], display_name: Callable[[str], str]) -> dict[str, Any]:
    """Checks and converts what a user gave, and returns keywords for `Config`.

    `display_name` writes a setting's name in errors as that user knows it: as a flag, a key or a keyword.
    """
    settings = {}
    for key, value in raw_values.items():
        name = setting_name(key)
        negated_switch = _negated_switch(name)
        if negated_switch and value is not None:
            value = not _parse_value(parsers.switch, value, display_name(name))
            name = negated_switch
        if name in vllm_flags.ALL:
            vllm_flags.ignore_or_refuse(name, value, display_name(name))
            continue
        if name not in SETTINGS:
            raise _unknown_setting_error(name, display_name)
        if name in settings:
            raise StartupError(f"{display_name(name)} is given twice", "keep one")
        # None means the default. But a key that was left blank must be an error, and not an open server.
        if value is not None or name == "api_key":
            settings[name] = _parse_value(SETTINGS[name].metadata["parse"], value, display_name(name))

    if any(_UNEXPANDED_VARIABLE.search(api_key) for api_key in settings.get("api_key", ())):
        raise StartupError(
            f"{display_name('api_key')} names a variable, which is not expanded here, so its name would be the key",
            f"leave it out, and put the key in the environment as {KEY_VARIABLES[0]}",
        )
    return settings


def _negated_switch(name: str) -> str | None:
    """Returns the switch that `name` turns off, as `no_enforce_eager` does `enforce_eager`, or None."""
    if name == "enable_log_requests":
        return "disable_log_requests"
    if not name.startswith("no_"):
        return None
    switch = name.removeprefix("no_")
    if switch in SETTINGS and SETTINGS[switch].metadata["parse"] is parsers.switch:
        return switch
    return None


def _unknown_setting_error(name: str, display_name: Callable[[str], str]) -> StartupError:
    similar = difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.75)
    fix = display_name(similar[0]) if similar else "jaxserve serve --help, which lists the settings"
    return StartupError(f"{display_name(name)} is not a setting", fix)


def _parse_value(parse: Callable[[Any], Any], value: Any, display_name: str) -> Any:
    try:
        return parse(value)
    except parsers.BadValue as error:
        is_secret = parse is parsers.keys
        complaint = "is empty or malformed" if is_secret else f"cannot be {value!r}"
        raise StartupError(f"{display_name} {complaint}", str(error)) from None
