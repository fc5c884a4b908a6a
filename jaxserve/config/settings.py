"""The settings of a server. Flags, config files and the keywords of `LLM` all come from this one list."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.config import parsers, speculative, vllm_flags
from jaxserve.errors import StartupError

KEY_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY")  # The first that is set stands in for --api-key.
SECRET_VARIABLE = "JAXSERVE_CLUSTER_SECRET"

TOOL_CALL_PARSERS = ("hermes", "llama3_json", "mistral")  # Each names a module in jaxserve/parsers/tools.

# As shells, Kubernetes, Helm and Windows write one.
_VARIABLE = re.compile(r"\$\{.+\}|\$\([A-Za-z_]\w*\)|\{\{.+\}\}|^\$[A-Z_][A-Z0-9_]*$|^%[A-Z_][A-Z0-9_]*%$")


def _setting(group: str, default: Any, parse: Callable[[Any], Any], about: str, *, short: str | None = None) -> Any:
    metadata = {"group": group, "parse": parse, "about": about, "short": short}
    return dataclasses.field(default=default, repr=parse is not parsers.keys, metadata=metadata)


@dataclass(frozen=True)
class Config:
    host: str = _setting("listening", "127.0.0.1", parsers.text, "address to listen on")
    port: int = _setting("listening", 8000, parsers.port, "HTTP port; 0 picks a free one")
    grpc_port: int = _setting("listening", 50051, parsers.port, "gRPC port; 0 picks a free one")
    api_key: tuple[str, ...] = _setting(
        "listening",
        (),
        parsers.keys,
        "keys, of which a client must send one (default: JAXSERVE_API_KEY or VLLM_API_KEY)",
    )
    ssl_certfile: str | None = _setting(
        "listening", None, parsers.path, "PEM certificate chain; both ports then use TLS"
    )
    ssl_keyfile: str | None = _setting(
        "listening", None, parsers.path, "its private key, unless it is in the same file"
    )
    allowed_origins: tuple[str, ...] = _setting(
        "listening", (), parsers.header_list, "origins whose pages may call the server, beside those on loopback"
    )
    allowed_methods: tuple[str, ...] = _setting("listening", ("*",), parsers.header_list, "methods that CORS allows")
    allowed_headers: tuple[str, ...] = _setting("listening", ("*",), parsers.header_list, "headers that CORS allows")
    allow_credentials: bool = _setting(
        "listening", False, parsers.switch, "let browsers send credentials across origins"
    )

    model: str = _setting(
        "model", "", parsers.text, "Hugging Face id, a folder in that layout, or one that convert wrote"
    )
    revision: str | None = _setting("model", None, parsers.text, "branch, tag or commit of a Hugging Face id")
    download_dir: str | None = _setting("model", None, parsers.path, "folder in place of Hugging Face's own cache")
    tokenizer: str | None = _setting("model", None, parsers.text, "id or folder of a tokenizer other than the model's")
    tokenizer_mode: str = _setting(
        "model",
        "auto",
        parsers.Choice("auto", "slow", hf="auto"),
        "auto prefers tokenizer.json, slow prefers tokenizer.model",
    )
    chat_template: str | None = _setting("model", None, parsers.text, "Jinja file, or the template itself")
    tool_call_parser: str | None = _setting(
        "model",
        None,
        parsers.Choice(*TOOL_CALL_PARSERS),
        "the format of tool calls (default: the chat template's)",
    )
    served_model_name: tuple[str, ...] = _setting("model", (), parsers.names, "names to answer to, in place of MODEL")
    dtype: str = _setting(
        "model",
        "auto",
        parsers.Choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "type of weights, activations and KV",
    )
    quantization: str | None = _setting(
        "model",
        None,
        parsers.Choice(
            *("gptq", "awq", "compressed-tensors", "fp8", "int8", "none"),
            **dict.fromkeys(("gptq_marlin", "marlin"), "gptq"),
            awq_marlin="awq",
            compressed_tensors="compressed-tensors",
        ),
        "must agree with the checkpoint, from which it is detected; int8 quantises a plain one as it loads",
        short="-q",
    )
    max_model_len: int | None = _setting(
        "model", None, parsers.length, "most tokens in a prompt and its reply (default: the longest that fits)"
    )
    load_format: str = _setting(
        "model", "auto", parsers.Choice("auto", "dummy", safetensors="auto"), "dummy makes up weights, for benchmarks"
    )
    seed: int | None = _setting("model", None, parsers.integer, "fixes the seeds picked for requests that give none")
    generation_config: str = _setting(
        "model", "auto", parsers.Choice("auto", "vllm"), "vllm ignores the sampling defaults of generation_config.json"
    )
    max_logprobs: int = _setting("model", 20, parsers.count, "most of the likeliest tokens that a request may ask for")

    device: str = _setting(
        "placement", "auto", parsers.Choice("auto", "cuda", "cpu"), "auto is cuda if the machine has an NVIDIA GPU"
    )
    tensor_parallel_size: int = _setting("placement", 1, parsers.count, "devices to split each layer over", short="-tp")
    pipeline_parallel_size: int = _setting(
        "placement", 1, parsers.count, "stages to share the layers among", short="-pp"
    )
    nnodes: int = _setting("placement", 1, parsers.count, "hosts, which each run this command", short="-n")
    node_rank: int = _setting("placement", 0, parsers.index, "this host's number; rank 0 serves", short="-r")
    master_addr: str = _setting("placement", "127.0.0.1", parsers.host, "address of rank 0, as the others reach it")
    master_port: int = _setting("placement", 29501, parsers.fixed_port, "port on which rank 0 meets the others")

    gpu_memory_utilization: float = _setting("memory", 0.9, parsers.fraction, "share of each GPU's memory to take")
    kv_cache_memory_bytes: int | None = _setting(
        "memory", None, parsers.size, "the KV pool's size on each device: 4GiB"
    )
    block_size: int = _setting("memory", 16, parsers.count, "tokens in a page of the KV pool")
    num_gpu_blocks_override: int | None = _setting("memory", None, parsers.count, "the KV pool's size in pages")

    max_num_seqs: int | None = _setting(
        "scheduling", None, parsers.count, "most requests running at once (default: 256 on a GPU, 32 on a CPU)"
    )
    max_num_batched_tokens: int | None = _setting(
        "scheduling", None, parsers.count, "most tokens in one step (default: 8192 on a GPU, 512 on a CPU)"
    )
    enable_prefix_caching: bool = _setting("scheduling", True, parsers.switch, "reuse the KV of prompts' common starts")
    max_num_queued_reqs: int = _setting("scheduling", 4096, parsers.count, "most requests waiting and running")
    speculative_config: speculative.SpeculativeConfig | None = _setting(  # noqa: RUF009  It makes a field.
        "scheduling", None, speculative.parse, f"guess tokens by prompt lookup: {speculative.EXAMPLE}", short="-sc"
    )

    attention_backend: str = _setting(
        "kernels",
        "auto",
        parsers.Choice("auto", "xla", "pallas", "native", "pallas-interpret"),
        "auto is pallas on a GPU and native on a CPU, where it can run and passes its check, else xla",
    )
    linear_backend: str = _setting(
        "kernels",
        "auto",
        parsers.Choice("auto", "xla", "pallas", "native", "pallas-interpret"),
        "the same, for products; on a GPU only those with weights that are quantised in groups",
    )
    enforce_eager: bool = _setting("kernels", False, parsers.switch, "use no CUDA graphs")
    disable_custom_all_reduce: bool = _setting("kernels", False, parsers.switch, "use NCCL, not XLA's own all-reduce")

    enable_lora: bool = _setting("adapters", False, parsers.switch, "make room for LoRA adapters")
    lora_modules: tuple[str, ...] = _setting(
        "adapters", (), parsers.adapters, "adapters, each as NAME=PATH with a folder or a Hugging Face id"
    )
    max_loras: int = _setting("adapters", 4, parsers.count, "most adapters in a step; others wait to be swapped in")
    max_lora_rank: int = _setting("adapters", 16, parsers.count, "highest rank of an adapter")
    lora_folder: str | None = _setting(
        "adapters", None, parsers.path, "lets clients load adapters from within this folder, and unload any"
    )

    disable_log_requests: bool = _setting("logging", False, parsers.switch, "no line for each request")
    disable_log_stats: bool = _setting("logging", False, parsers.switch, "no line every few seconds under load")

    step_timeout: float = _setting(
        "faults", 60.0, parsers.duration, "seconds after which a silent engine counts as hung"
    )
    shutdown_timeout: float = _setting("faults", 30.0, parsers.seconds, "seconds that open streams get after SIGTERM")
    distributed_timeout_seconds: float = _setting(
        "faults", 600.0, parsers.duration, "how long to wait for a host that is absent"
    )

    def __post_init__(self) -> None:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile is given without --ssl-certfile", "give both")
        if "*" in self.allowed_origins and self.allow_credentials:
            problem = "--allow-credentials with --allowed-origins * would let any page act as its visitor"
            raise StartupError(problem, """--allowed-origins '["https://example.com"]', with your own origins""")
        if self.port and self.port == self.grpc_port:
            raise StartupError(f"--port and --grpc-port are both {self.port}", "a port for each")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise StartupError(
                "--kv-cache-memory-bytes and --num-gpu-blocks-override both size the KV pool", "give one"
            )
        for name in ("lora_modules", "lora_folder"):
            if getattr(self, name) and not self.enable_lora:
                raise StartupError(f"{flag(name)} is given without --enable-lora", "add --enable-lora")
        self._check_placement()
        for name in ("block_size", "max_num_batched_tokens"):  # A row adds at most one page a step.
            if self.drafts >= (room := getattr(self, name) or self.drafts + 1):
                problem = (
                    f"num_speculative_tokens is {self.drafts}, and must be less than {flag(name)}, which is {room}"
                )
                raise StartupError(problem, f"fewer, or {flag(name)} {2 ** self.drafts.bit_length()}")

    def _check_placement(self) -> None:
        width, stages, hosts = self.tensor_parallel_size, self.pipeline_parallel_size, self.nnodes
        if self.node_rank >= hosts:
            fix = f"a rank from 0 to {hosts - 1}" if hosts > 1 else "--nnodes with the number of hosts"
            raise StartupError(f"--node-rank is {self.node_rank}, but --nnodes is {hosts}", fix)
        if self.devices % hosts:
            problem = f"--nnodes is {hosts}, which does not divide the {self.devices} of -tp {width} times -pp {stages}"
            raise StartupError(problem, "a --tensor-parallel-size that counts the devices of all hosts in a stage")
        if width % self.devices_a_host and self.devices_a_host % width:
            problem = f"stages of {width} devices would straddle hosts of {self.devices_a_host}"
            fix = f"--tensor-parallel-size {self.devices_a_host} --pipeline-parallel-size {hosts}"
            raise StartupError(problem, fix)
        if hosts > 1 and self.node_rank == 0 and self.master_port in (self.port, self.grpc_port):
            raise StartupError(f"--master-port {self.master_port} is also a serving port", "a port for each")

    @property
    def adapter_slots(self) -> int:
        """Every slot costs memory and time, so there are no more than could ever be filled."""
        fixed = self.lora_modules and not self.lora_folder
        return self.enable_lora * (min(self.max_loras, len(self.lora_modules)) if fixed else self.max_loras)

    @property
    def drafts(self) -> int:
        return self.speculative_config.drafts if self.speculative_config else 0

    @property
    def interprets(self) -> bool:
        return "pallas-interpret" in (self.attention_backend, self.linear_backend)

    @property
    def devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def devices_a_host(self) -> int:
        return self.devices // self.nnodes

    def require_model(self) -> None:
        if not self.model:
            fix = "MODEL before --api-key, which takes several keys" if len(self.api_key) > 1 else None
            raise StartupError("no model was given", fix or "HuggingFaceTB/SmolLM2-135M-Instruct as the first argument")

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def key_from_environment() -> tuple[str, ...]:
    for name in KEY_VARIABLES:
        if os.environ.get(name):
            return _parsed(parsers.keys, os.environ[name], name)
    return ()


def parse_settings(given: Mapping[str, Any], describe: Callable[[str], str]) -> dict[str, Any]:
    """Checks and converts what a user gave. `describe` writes a setting's name as that user would know it."""
    parsed = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if value is not None and (opposite := _opposite(name)):
            name, value = opposite, not _parsed(parsers.switch, value, describe(name))
        if name in vllm_flags.ALL:
            vllm_flags.answer(name, value, describe(name))
            continue
        if name not in SETTINGS:
            close = difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.75)
            fix = describe(close[0]) if close else "jaxserve serve --help, which lists the settings"
            raise StartupError(f"{describe(name)} is not a setting", fix)
        if name in parsed:
            raise StartupError(f"{describe(name)} is given twice", "keep one")
        if value is not None or name == "api_key":  # A key that was left blank must not mean an open server.
            parsed[name] = _parsed(SETTINGS[name].metadata["parse"], value, describe(name))
    if any(map(_VARIABLE.search, parsed.get("api_key", ()))):
        problem = f"{describe('api_key')} names a variable, which is not expanded here, so its name would be the key"
        raise StartupError(problem, f"leave it out, and put the key in the environment as {KEY_VARIABLES[0]}")
    return parsed


def _opposite(name: str) -> str | None:
    """The switch that `name` turns off."""
    plain = name.removeprefix("no_")
    if plain != name and plain in SETTINGS and SETTINGS[plain].metadata["parse"] is parsers.switch:
        return plain
    return "disable_log_requests" if name == "enable_log_requests" else None


def _parsed(parse: Callable[[Any], Any], value: Any, name: str) -> Any:
    try:
        return parse(value)
    except parsers.Expected as expected:
        complaint = "is empty or malformed" if parse is parsers.keys else f"cannot be {value!r}"
        raise StartupError(f"{name} {complaint}", str(expected)) from None
