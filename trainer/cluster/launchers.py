"""Workers that torchrun or mpirun has started, which meet at the chief's address."""

import contextlib
import functools
import json
import os
import socket
import time
from typing import NamedTuple

from trainer.base.errors import RunError, UsageError

# The variables for a worker's number, the count of all, and the same two for its machine.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_USUAL_PORT = 29500  # torchrun's, which keeps it for itself. The workers meet at the next.
_LONGEST_LINE = 1 << 20


class Rank(NamedTuple):
    own: int
    workers: int
    on_host: int
    of_host: int


def rank() -> Rank | None:
    """None unless a launcher has started this process. Slurm's own tasks are not among those."""
    for names in _VARIABLES:
        is_slurm_s = names[0] == "PMI_RANK" and names[2] not in os.environ
        if set(names[:2]) <= os.environ.keys() and not is_slurm_s:
            given = [os.environ.get(n, default) for n, default in zip(names, "0101", strict=True)]
            if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
                told = ", ".join(map("=".join, zip(names, given, strict=True)))
                raise UsageError(f"{told} name no worker of a cluster. Mend or unset them.")
            return Rank(*map(int, given))
    return None


@functools.cache
def addresses(place: Rank, listen: str, timeout: float) -> tuple[str, ...]:
    """Those of all workers. It waits for all of them."""
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if place.of_host == place.workers else "")
    port = os.environ.get("MASTER_PORT", str(_USUAL_PORT))
    if not host or not port.isdecimal():
        raise UsageError(
            "The workers do not know where to meet. Set MASTER_ADDR to the address of the first "
            "one's machine, and MASTER_PORT to a number if you set it."
        )
    deadline = time.monotonic() + min(timeout, 1e6)
    try:
        meet = _as_guest if place.own else functools.partial(_as_chief, listen=listen)
        return tuple(meet((host, int(port) + 1), place, deadline))
    except (OSError, ValueError) as error:
        raise RunError(
            f"Worker {place.own} did not meet all the others at {host}:{int(port) + 1} ({error}). "
            "Check MASTER_ADDR and MASTER_PORT, or raise --worker_timeout."
        ) from None


def _as_chief(where: tuple[str, int], place: Rank, deadline: float, listen: str) -> list[str]:
    from trainer.cluster import listening  # which needs the cluster's type

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(listening.server_at(*where, listen))
        found, guests = {0: _free_address(server)}, list[socket.socket]()
        while missing := sorted(set(range(place.workers)) - found.keys()):
            server.settimeout(max(deadline - time.monotonic(), 0.01))
            try:
                guest = stack.enter_context(server.accept()[0])
            except TimeoutError:
                raise TimeoutError(f"no word from worker {missing[0]}") from None
            with contextlib.suppress(OSError, ValueError, TypeError):  # whoever else has called
                number, address = _received(guest, 5)
                if number in missing:
                    found[number], guests = str(address), [*guests, guest]
        listed = [found[number] for number in range(place.workers)]
        for guest in guests:
            guest.sendall(json.dumps(listed).encode() + b"\n")
        return listed


def _as_guest(where: tuple[str, int], place: Rank, deadline: float) -> list[str]:
    while True:
        try:
            chief = socket.create_connection(where, 5)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    with chief:
        chief.sendall(json.dumps([place.own, _free_address(chief)]).encode() + b"\n")
        return _received(chief, max(deadline - time.monotonic(), 0.01))


def _received(peer: socket.socket, seconds: float) -> list:
    peer.settimeout(seconds)
    with peer.makefile("rb") as lines:
        return json.loads(lines.readline(_LONGEST_LINE))


def _free_address(beside: socket.socket) -> str:
    host = beside.getsockname()[0]
    with socket.create_server((host, 0), family=beside.family) as trial:
        return f"{f'[{host}]' if ':' in host else host}:{trial.getsockname()[1]}"
