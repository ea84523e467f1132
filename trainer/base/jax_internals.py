"""The private parts of JAX that we use. The tests of `spmd` in a cluster pin them."""

from jax._src import distributed, xla_bridge
from jaxlib import _jax

_NEVER = 10**7  # seconds


def runtime_started() -> bool:
    return xla_bridge.backends_are_initialized()


def coordinator(host: str, port: int, workers: int) -> object:
    """It serves until it is dropped, and takes no worker for dead."""
    address = f"[{host}]" if ":" in host else host
    return _jax.get_distributed_runtime_service(
        f"{address}:{port}", workers, heartbeat_timeout=_NEVER
    )


def join(chief: str, worker: int, workers: int, host: str) -> None:
    """As `jax.distributed.initialize`, with every port on `host`, and no search for a cluster.

    That function would take SIGTERM for itself, and abort on losing a peer, with no word of which.
    """
    state = distributed.global_state
    state.client = _jax.get_distributed_runtime_client(
        chief, worker, heartbeat_timeout=_NEVER, shutdown_on_destruction=False
    )
    state.client.connect()
    state.process_id, state.num_processes, state.coordinator_address = worker, workers, chief
    gloo = _jax.make_gloo_tcp_collectives(state.client, hostname=host)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0)
