"""Finds the cluster: from flags, then TF_CONFIG, then the variables of a launcher or of Slurm."""

import json
import os
from typing import NamedTuple

from trainer.base.errors import UsageError
from trainer.cluster import launchers
from trainer.config import values
from trainer.config.schema import Config

# Set for the processes that --local_workers starts.
LAUNCHED = "TRAINER_LOCAL_WORKER"
_TF_CONFIG_FORM = (
    '{"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": "worker", "index": 0}}'
)


class Cluster(NamedTuple):
    addresses: tuple[str, ...]  # the chief's first
    own: int  # this process's place among them
    listen: str = "private"  # as the flag

    def tf_config(self) -> str:
        task = {"type": "worker", "index": self.own}
        return json.dumps({"cluster": {"worker": self.addresses}, "task": task})


def is_wanted(config: Config) -> bool:
    """`sharded` and `spmd` join a cluster if they are given one, and else run alone."""
    named = config.workers or config.local_workers or os.environ.get("TF_CONFIG") or _under_srun()
    may_join = config.strategy in ("sharded", "spmd") and bool(named or launchers.rank())
    return config.strategy == "multi_worker" or may_join


def find(config: Config) -> Cluster:
    return _members(config)._replace(listen=config.listen)


def _members(config: Config) -> Cluster:
    if config.workers:
        return Cluster(config.workers, config.worker_index or 0)
    if config.local_workers and LAUNCHED not in os.environ:
        raise UsageError(
            "--local_workers starts processes, which only `python -m trainer train` does. "
            "Give each process --workers and --worker_index, or use --towers."
        )
    if os.environ.get("TF_CONFIG"):
        return _from_tf_config(os.environ["TF_CONFIG"])
    if rank := launchers.rank():  # which may itself have been started by srun
        return Cluster(launchers.addresses(rank, config.listen, config.worker_timeout), rank.own)
    if _under_srun():
        from trainer.cluster import slurm  # which loads TensorFlow

        return Cluster(*slurm.addresses())
    raise UsageError(
        "--strategy=multi_worker finds no cluster. Give --workers=HOST:PORT,... "
        "with --worker_index, set TF_CONFIG, start it with srun, torchrun or mpirun, or try "
        "--local_workers=2."
    )


def card_sharers(config: Config, visible: int) -> tuple[int, int]:
    """This worker's place among those that were given the same `visible` cards, and their number.

    Workers that are started by hand get their cards by hand.
    """
    if config.local_workers:
        return find(config).own, config.local_workers
    by_hand = config.workers or os.environ.get("TF_CONFIG")
    if is_wanted(config) and (rank := launchers.rank()) and not by_hand:
        return rank.on_host, rank.of_host
    if is_wanted(config) and _under_srun() and not by_hand:
        from trainer.cluster import slurm

        return slurm.card_sharers(visible)
    return 0, 1


def _under_srun() -> bool:
    return "SLURM_STEP_NODELIST" in os.environ


def _from_tf_config(text: str) -> Cluster:
    try:
        parsed = json.loads(text)
        jobs, task = parsed["cluster"], parsed["task"]
        if others := sorted(set(jobs) - {"chief", "worker"}):
            raise UsageError(
                f"TF_CONFIG has the job {others[0]!r}. Every process trains here, so list only "
                "`worker`, and `chief` if you like."
            )
        addresses = tuple(map(values.address, [*jobs.get("chief", []), *jobs.get("worker", [])]))
        if int(task["index"]) < 0 or len(set(addresses)) < len(addresses):
            raise ValueError("an index is negative or an address repeats")
        return Cluster(addresses, addresses.index(jobs[task["type"]][int(task["index"])]))
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise UsageError(
            f"TF_CONFIG cannot be used ({type(error).__name__}: {error}). "
            f"Its form is {_TF_CONFIG_FORM}."
        ) from None
