"""JAX's coordinator, through which the workers' runtimes find each other, in a process of its own.

A worker aborts the moment that it loses the coordinator, and cannot say whom it has lost. So this
outlives the chief, until the last worker has gone.
"""

import json
import os
import subprocess
import sys
import time

import psutil

from trainer.base import jax_internals
from trainer.base.errors import RunError
from trainer.cluster import listening, local
from trainer.cluster.discovery import Cluster

_started: list[subprocess.Popen[bytes]] = []  # whose input stays open as long as the chief lives


def start(cluster: Cluster, timeout: float) -> int:
    """Its port. It outlives this process by at most `timeout` seconds and a few more."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, json.dumps([cluster, timeout])],
        env=os.environ | local.path_to_checkout(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    _started.append(process)
    lines = []
    for line in process.stdout or ():
        if line.strip().isdigit():
            return int(line)
        lines.append(line.decode(errors="replace"))
    raise RunError(f"JAX's coordinator did not start:\n{''.join(lines)}")


def _serve(cluster: Cluster, timeout: float) -> None:
    with listening.new_ports_confined(cluster) as host:
        port = listening.free_port(host)
        service = jax_internals.coordinator(host, port, len(cluster.addresses))
    print(port, flush=True)
    sys.stdin.read()
    deadline, own = time.monotonic() + timeout + 10, psutil.Process()
    while service and time.monotonic() < deadline:
        if all(each.status != psutil.CONN_ESTABLISHED for each in own.net_connections("tcp")):
            break
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    members, seconds = json.loads(sys.argv[1])
    _serve(Cluster(*members), seconds)
