"""Joins this process to the JAX of the other hosts. Two of JAX's habits can be changed only through private names."""

import functools
from types import SimpleNamespace
from unittest import mock

import jax
from jax._src import compiler
from jaxlib import _jax

from jaxserve.config.settings import Config
from jaxserve.engine.multihost.peers import MEETING_SECONDS
from jaxserve.ipc.messages import HostGroup


def join(group: HostGroup, config: Config) -> None:
    # Gloo would listen on whatever the host's name resolves to, which the others may not reach.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname=group.own)
    mock.patch.object(_jax, "make_gloo_tcp_collectives", gloo).start()
    # Only rank 0 would write the compile cache, so every other host would compile everything at every recovery.
    alone = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    mock.patch.object(compiler, "distributed", alone).start()

    coordinator = f"[{group.leader}]" if ":" in group.leader else group.leader
    jax.distributed.initialize(
        f"{coordinator}:{group.coordinator_port}",
        config.nnodes,
        group.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{coordinator}:{group.coordinator_port}",
        initialization_timeout=MEETING_SECONDS,
        heartbeat_timeout_seconds=int(100 + 2 * config.step_timeout),  # The supervisors find a lost host first.
    )
