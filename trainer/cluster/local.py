"""--local_workers: starts the workers on this machine, and leaves none behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import trainer
from trainer.cluster.discovery import LAUNCHED, Cluster

# After one worker has ended, the others have this long to say why before they are killed.
_GRACE_SECONDS = 10.0


def run_workers(count: int, argv: Sequence[str], output: IO[Any] | None = None) -> int:
    """Runs `train` with these flags in each of `count` processes. Returns the run's exit code."""
    addresses = free_addresses(count)
    workers: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        for index in range(count):
            command = [sys.executable, "-m", "trainer", "train", *argv]
            environment = _environment(Cluster(addresses, index))
            workers.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
                )
            )
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_with_launcher() -> None:
    """In a worker: the launcher holds our input open, so its end, however it comes, closes that."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=wait, name="launcher watch", daemon=True).start()


def free_addresses(count: int) -> tuple[str, ...]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return tuple(f"127.0.0.1:{server.getsockname()[1]}" for server in servers)


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    first_failure, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        if not first_failure and (failed := [code for code in codes if code]):
            first_failure, deadline = failed[0], time.monotonic() + _GRACE_SECONDS
        if None not in codes:
            break
        time.sleep(0.05)
    return 1 if first_failure < 0 else first_failure


def _environment(cluster: Cluster) -> dict[str, str]:
    return os.environ | path_to_checkout() | {"TF_CONFIG": cluster.tf_config(), LAUNCHED: "1"}


def path_to_checkout() -> dict[str, str]:
    """The variable by which a new process imports this checkout, which may not be installed."""
    root = Path(trainer.__file__).parent.parent
    if not (root / "pyproject.toml").exists():
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))}
