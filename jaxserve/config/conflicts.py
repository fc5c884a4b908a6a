"""Finds settings that contradict each other."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxserve.config.mistakes import Conflict

if TYPE_CHECKING:
    from jaxserve.config.settings import Config

_PLACEMENT = ("tensor_parallel_size", "pipeline_parallel_size", "nnodes")


def find_conflicts(config: "Config") -> Iterator[Conflict]:
    yield from _listening_conflicts(config)
    yield from _memory_conflicts(config)
    yield from _lora_conflicts(config)
    yield from _placement_conflicts(config)
    yield from _speculation_conflicts(config)


def _listening_conflicts(config: "Config") -> Iterator[Conflict]:
    if config.ssl_keyfile and not config.ssl_certfile:
        yield Conflict(["ssl_certfile"], "--ssl-keyfile is given without --ssl-certfile", "give both")
    if config.enable_ssl_refresh and not config.ssl_certfile:
        problem = "--enable-ssl-refresh is given without --ssl-certfile"
        yield Conflict(["ssl_certfile"], problem, "add --ssl-certfile and --ssl-keyfile, or leave it out")
    if "*" in config.allowed_origins and config.allow_credentials:
        problem = "--allow-credentials with --allowed-origins * would let any page act as its visitor"
        fix = """--allowed-origins '["https://example.com"]', with your own origins"""
        yield Conflict(["allowed_origins", "allow_credentials"], problem, fix)
    if config.port and config.port == config.grpc_port:
        yield Conflict(["port", "grpc_port"], f"--port and --grpc-port are both {config.port}", "a port for each")


def _memory_conflicts(config: "Config") -> Iterator[Conflict]:
    if config.kv_cache_memory_bytes and config.num_gpu_blocks_override:
        problem = "--kv-cache-memory-bytes and --num-gpu-blocks-override both size the KV cache"
        yield Conflict(["kv_cache_memory_bytes", "num_gpu_blocks_override"], problem, "give one")
    if config.kv_offloading_size and not config.enable_prefix_caching:
        problem = "--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns off"
        yield Conflict(["kv_offloading_size", "enable_prefix_caching"], problem, "leave one out")


def _lora_conflicts(config: "Config") -> Iterator[Conflict]:
    if config.lora_modules and not config.enable_lora:
        yield Conflict(["enable_lora"], "--lora-modules is given without --enable-lora", "add --enable-lora")
    if config.lora_folder and not config.enable_lora:
        yield Conflict(["enable_lora"], "--lora-folder is given without --enable-lora", "add --enable-lora")


def _placement_conflicts(config: "Config") -> Iterator[Conflict]:
    tp = config.tensor_parallel_size
    pp = config.pipeline_parallel_size
    dp = config.data_parallel_size
    nnodes = config.nnodes
    if config.node_rank >= nnodes:
        problem = f"--node-rank is {config.node_rank}, but --nnodes is {nnodes}"
        fix = f"a rank from 0 to {nnodes - 1}" if nnodes > 1 else "--nnodes with the number of hosts"
        yield Conflict(["node_rank", "nnodes"], problem, fix)
    if dp > 1 and nnodes > 1:
        problem = f"--data-parallel-size {dp} keeps all replicas on one host, but --nnodes is {nnodes}"
        fix = "a server on each host, or on each group of hosts, behind a load balancer"
        yield Conflict(["data_parallel_size", "nnodes"], problem, fix)
    elif config.devices % nnodes:
        problem = f"--nnodes is {nnodes}, which does not divide the {config.devices} of -tp {tp} times -pp {pp}"
        yield Conflict(_PLACEMENT, problem, "a --tensor-parallel-size that counts the devices of all hosts in a stage")
    elif _stages_straddle_hosts(config):
        problem = f"stages of {tp} devices would straddle hosts of {config.devices_per_host}"
        fix = f"--tensor-parallel-size {config.devices_per_host} --pipeline-parallel-size {nnodes}"
        yield Conflict(_PLACEMENT, problem, fix)
    if nnodes > 1 and config.node_rank == 0 and config.master_port in (config.port, config.grpc_port):
        problem = f"--master-port {config.master_port} is also a serving port"
        yield Conflict(["node_rank", "master_port", "port", "grpc_port"], problem, "a port for each")


def _stages_straddle_hosts(config: "Config") -> bool:
    stage_has_whole_hosts = config.tensor_parallel_size % config.devices_per_host == 0
    host_has_whole_stages = config.devices_per_host % config.tensor_parallel_size == 0
    return not stage_has_whole_hosts and not host_has_whole_stages


def _speculation_conflicts(config: "Config") -> Iterator[Conflict]:
    """A request's token and its drafts must fit in one step, and may need at most one new page."""
    drafts = config.max_drafts
    for name, flag in (("block_size", "--block-size"), ("max_num_batched_tokens", "--max-num-batched-tokens")):
        limit = getattr(config, name)
        if limit and drafts >= limit:
            problem = f"num_speculative_tokens is {drafts}, and must be less than {flag}, which is {limit}"
            yield Conflict([name], problem, f"fewer, or {flag} {2 ** drafts.bit_length()}")
