"""What the environment of an `srun` step says of its tasks."""

import contextlib
import glob
import os

from trainer.base import internals
from trainer.base.errors import UsageError

_CARDS = "/dev/nvidia[0-9]*"
HIDDEN_CARDS = "Slurm hides the cards of its tasks from each other; ask for them by --gpus-per-node"
_FIRST_PORT, _PORT_BLOCKS, _PORTS_A_JOB = 20000, 150, 64


def addresses() -> tuple[tuple[str, ...], int]:
    """Those of all tasks, node by node in Slurm's order, and this task's place among them."""
    nodes, node, local = _position()
    # Ports of the job's own, so that two jobs can share a node.
    port = _FIRST_PORT + int(os.environ.get("SLURM_JOB_ID", 0)) % _PORT_BLOCKS * _PORTS_A_JOB
    hosts = [host for host, tasks in nodes for _ in range(tasks)]
    found = tuple(f"{host}:{port + rank % _PORTS_A_JOB}" for rank, host in enumerate(hosts))
    return found, sum(tasks for _, tasks in nodes[:node]) + local


def card_sharers(visible: int) -> tuple[int, int]:
    """This task's place among those that see the same `visible` cards, and their number."""
    nodes, node, local = _position()
    # A task that Slurm has bound, as by --gpus-per-task, sees fewer cards than the step has here.
    is_bound = visible < int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    return (0, 1) if is_bound else (local, nodes[node][1])


def hides_cards() -> bool:
    """Whether this task may not open the cards of the others on its node, as NCCL has to.

    A device cgroup does that under --gpus-per-task.
    """

    def opens(path: str) -> bool:
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))
            return True
        return False

    given = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return given.isdecimal() and 0 < sum(map(opens, glob.glob(_CARDS))) < int(given)


def _position() -> tuple[list[tuple[str, int]], int, int]:
    """Each node with its number of tasks, this node's place, and this task's place on it.

    SLURM_PROCID would not do, as `--distribution=cyclic` numbers the tasks across the nodes.
    """
    try:
        nodes = internals.slurm_nodes(
            os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_TASKS_PER_NODE"]
        )
        node, local = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])
        if not (0 <= node < len(nodes) and 0 <= local < nodes[node][1]):
            raise ValueError(f"the step has no task {local} on node {node}")
    except (KeyError, ValueError) as error:
        cause = f"{error.args[0]} is not set" if isinstance(error, KeyError) else error
        raise UsageError(
            f"Slurm's environment cannot be used: {cause}. Start the run with srun, or give "
            "--workers and --worker_index."
        ) from None
    return nodes, node, local
