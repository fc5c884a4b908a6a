"""Joins this process to the JAX processes of the other hosts."""

import jax

from jaxserve.config.settings import Config
from jaxserve.engine import jax_hooks
from jaxserve.engine.multihost.peers import CONNECT_SECONDS
from jaxserve.ipc.messages import HostGroup


def join(group: HostGroup, config: Config) -> None:
    jax_hooks.set_gloo_address(group.own_address)
    jax_hooks.write_compile_cache_on_every_host()
    host = f"[{group.leader_address}]" if ":" in group.leader_address else group.leader_address
    coordinator = f"{host}:{group.coordinator_port}"
    jax.distributed.initialize(
        coordinator,
        config.nnodes,
        group.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=CONNECT_SECONDS,
        heartbeat_timeout_seconds=int(100 + 2 * config.step_timeout),  # The supervisors notice a lost host first.
    )
