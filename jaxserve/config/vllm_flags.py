"""vLLM's flags that are no settings here: accepted where they have nothing to do, refused where they would matter."""

import logging

from jaxserve.config import speculative
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")

_NO_SWAP = "a pre-empted request is computed again, and nothing is swapped to the host"
_NO_WORKERS = "one engine process drives all of a host's devices"
_NO_GRAPHS = "XLA captures CUDA graphs for every bucket by itself"
_NO_PHASES = "prompts are always computed in chunks, beside the running requests"
_IN_FLIGHT = "two steps, or one for each stage, are always in flight"
_ONE_FRONT_END = "there is always one front end, in a process apart from the engine"
_NO_ACCESS_LOG = "there is no access log, only a line for each request"

# Name: why it has nothing to do.
_IDLE_SWITCHES = {
    "worker_use_ray": _NO_WORKERS,
    "engine_use_ray": _NO_WORKERS,
    "ray_workers_use_nsight": _NO_WORKERS,
    "headless": "rank 0 always serves, and the other ranks answer only the probes",
    "enable_chunked_prefill": _NO_PHASES,
    "trust_remote_code": "a checkpoint's code is never run, and the supported models need none",
    "async_scheduling": _IN_FLIGHT,
    "disable_async_output_proc": _ONE_FRONT_END,
    "disable_frontend_multiprocessing": _ONE_FRONT_END,
    "use_v2_block_manager": "there is one page pool",
    "disable_cascade_attn": "there is no cascade attention",
    "disable_uvicorn_access_log": _NO_ACCESS_LOG,
    "disable_fastapi_docs": "there are no documentation routes",
    "enable_prompt_tokens_details": "usage always counts cached tokens",
    "enable_request_id_headers": "X-Request-Id is always sent",
    "fully_sharded_loras": "an adapter is split as its matrix is, and needs no collective of its own",
    "enable_auto_tool_choice": "tool_choice may always be auto",
    "use_tqdm_on_load": "a terminal always gets progress bars",
}
_IDLE_VALUES = {
    "swap_space": _NO_SWAP,
    "preemption_mode": _NO_SWAP,
    "distributed_executor_backend": _NO_WORKERS,
    "max_parallel_loading_workers": _NO_WORKERS,
    "max_seq_len_to_capture": _NO_GRAPHS,
    "max_context_len_to_capture": _NO_GRAPHS,
    "cudagraph_capture_sizes": _NO_GRAPHS,
    "max_cudagraph_capture_size": _NO_GRAPHS,
    "model_impl": "there is one implementation of each model",
    "stream_interval": "tokens are sent at once, and merged only for a client that falls behind",
    "disable_access_log_for_endpoints": _NO_ACCESS_LOG,
    "compilation_config": "XLA compiles every program, and has no use for torch.compile's options",
    "num_scheduler_steps": _IN_FLIGHT,
    "scheduler_delay_factor": _NO_PHASES,
    "max_num_partial_prefills": _NO_PHASES,
    "long_prefill_token_threshold": _NO_PHASES,
    "tokenizer_pool_size": "long prompts are tokenized on threads",
    "api_server_count": _ONE_FRONT_END,
    "prefix_caching_hash_algo": "pages are always keyed by SHA-256",
    "code_revision": "a checkpoint's code is never run",
    "uvicorn_log_level": _NO_ACCESS_LOG,
    "max_log_len": "prompts are never logged",
    "guided_decoding_backend": "structured output always goes through llguidance",
    "limit_mm_per_prompt": "the supported models take only text",
    "max_cpu_loras": "every adapter that is loaded stays in the host's memory",
}

_OLD_SPECULATION = ("speculative_model", "num_speculative_tokens", "ngram_prompt_lookup_max", "ngram_prompt_lookup_min")

# Name: the values that ask for nothing but what jaxserve does anyway.
_UNSUPPORTED_VALUES: dict[str, tuple[str, ...]] = {
    "data_parallel_size": ("1",),
    "lora_dtype": ("auto",),
    "ssl_cert_reqs": ("0",),
    "kv_cache_dtype": ("auto",),
    "cpu_offload_gb": ("0", "0.0"),
    "scheduling_policy": ("fcfs",),
    "response_role": ("assistant",),
    "logprobs_mode": ("raw_logprobs",),
    "task": ("auto", "generate"),
    "runner": ("auto", "generate"),
    "config_format": ("auto", "hf"),
    "chat_template_content_format": ("auto", "string"),
    **dict.fromkeys(("ssl_ca_certs", "ssl_ciphers", "root_path", "middleware"), ()),
    **dict.fromkeys(_OLD_SPECULATION, ()),
    **dict.fromkeys(("rope_scaling", "rope_theta", "hf_overrides", "override_generation_config"), ()),
    **dict.fromkeys(
        (
            "tool_parser_plugin",
            "structured_outputs_config",
            "reasoning_parser",
            "logits_processors",
            "kv_transfer_config",
        ),
        (),
    ),
    **dict.fromkeys(("tokenizer_revision", "hf_token", "otlp_traces_endpoint"), ()),
}
_UNSUPPORTED_SWITCHES = (
    "enable_ssl_refresh",
    "exclude_tools_when_tool_choice_none",
    "disable_sliding_window",
    "skip_tokenizer_init",
    "return_tokens_as_token_ids",
    "enable_force_include_usage",
    "enable_expert_parallel",
    "enable_sleep_mode",
)
_FIXES = {
    **dict.fromkeys(_OLD_SPECULATION, f"--speculative-config {speculative.EXAMPLE}"),
    **dict.fromkeys(("ssl_ca_certs", "ssl_cert_reqs"), "--api-key, or check clients' certificates in a proxy"),
    "kv_cache_dtype": "leave it out: the KV pool has the type of --dtype",
    "structured_outputs_config": "leave it out: llguidance is the backend, and each request sets its own whitespace",
    "hf_token": "set HF_TOKEN",
    **dict.fromkeys(("rope_scaling", "rope_theta", "hf_overrides"), "make the change in a copy of config.json"),
    "override_generation_config": "make the change in a copy of generation_config.json",
}

SWITCHES = {*_IDLE_SWITCHES, *_UNSUPPORTED_SWITCHES, "enable_log_requests"}
LISTS = {"cudagraph_capture_sizes", "logits_processors"}
SHORT = {
    "data_parallel_size": ["-dp"],
    "compilation_config": ["-O"],
}
ALL = [*_IDLE_SWITCHES, *_IDLE_VALUES, *_UNSUPPORTED_SWITCHES, *_UNSUPPORTED_VALUES]


def answer(name: str, value: object, shown: str) -> None:
    """Says in one line why the flag has nothing to do, or refuses it. A value is never shown: it may be a key."""
    if value is None:
        return
    harmless = _UNSUPPORTED_VALUES.get(name, ("false", "no", "off", "0"))
    reason = _IDLE_SWITCHES.get(name) or _IDLE_VALUES.get(name)
    if not reason and str(value).lower() not in harmless:
        but = f" except as {' or '.join(harmless)}" if _UNSUPPORTED_VALUES.get(name) else ""
        raise StartupError(f"{shown} is not supported{but}", _FIXES.get(name, "leave it out"))
    log.info("%s has nothing to do here: %s", shown, reason or "that value is how jaxserve always works")
