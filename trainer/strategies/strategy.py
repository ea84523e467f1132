"""What a strategy decides: where variables live, where a replica runs, and how sums are taken."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from trainer.base import device_names, gradients, scopes
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit
from trainer.cluster.collectives import Collectives
from trainer.cluster.discovery import Cluster
from trainer.devices.layout import Layout
from trainer.strategies import reductions, summation_tree
from trainer.strategies.buckets import GRADIENTS, Bucket, Packing

if TYPE_CHECKING:
    from trainer.spmd.store import Store

Result = TypeVar("Result")
# Logical CPUs hand each other a tensor with no copy, so packing a larger one would only add two.
_SMALL_ON_A_CPU = 64 << 10


class Options(NamedTuple):
    """The flags of these names, and the cluster if the run has one."""

    reduce: str = "auto"
    reduce_dtype: str | None = None
    pack_bytes: int = 0
    variable_device: str | None = None
    worker_timeout: float = math.inf
    cluster: Cluster | None = None
    mesh: Mapping[str, int] = MappingProxyType({})
    card_share: tuple[int, int] = (0, 1)  # see `discovery.card_sharers`


class Strategy(ABC):
    worker = 0  # this process's number; 0 is the chief
    workers = 1
    collectives: Collectives  # only if there are several workers
    is_sharded = False  # whether each variable has one owner among all replicas of all workers
    store: "Store | None" = None  # under `spmd`, what has the variables' values

    def __init__(self, options: Options, layout: Layout) -> None:
        self.devices = layout.towers  # of this process's replicas, or of their first stages
        self.stages = list(map(layout.of_stage, range(layout.stages)))  # each one's devices
        self.home = layout.towers[0]  # of the step counter and of all that has a single copy
        self.reduce = options.reduce
        if options.reduce == "auto":
            suits = layout.whole_gpus and options.reduce_dtype != "bfloat16"  # NCCL's op lacks it
            self.reduce = "nccl" if suits and len(self.devices) > 1 else "add_n"
        self.ordered = options.reduce == "ordered"
        self._pack_bytes = options.pack_bytes
        self._on_cpus = all(
            device_names.kind(layout.stands_for.get(d, d)) == "CPU" for d in layout.devices
        )

    @property
    def replicas(self) -> int:
        return self.workers * len(self.devices)

    @property
    def first_replica(self) -> int:
        return self.worker * len(self.devices)

    def all_devices(self) -> list[str]:
        """The device of each replica of each worker."""
        return list(self.devices)

    def only_home(self, stage: int) -> str | None:
        """The device on which `place` would put the one copy of every variable, if there is one."""
        return None

    @abstractmethod
    def place(
        self, values: Mapping[str, np.ndarray], stage: int = 0
    ) -> dict[str, list[tf.Variable]]:
        """Variables for one stage's values: one for each, or one for each replica."""

    def packing(self, kind: str, below: float = math.inf) -> Packing:
        """Which tensors of this kind travel together. By default, none of `below` bytes or more."""
        if kind == GRADIENTS and self._pack_bytes:
            return Packing(self._pack_bytes, capacity=math.inf)
        return Packing(_SMALL_ON_A_CPU if self._on_cpus and self.workers == 1 else below)

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        """Calls `work` with the number of each replica in this process, on its device."""
        results = []
        for replica, device in enumerate(self.devices):
            with tf.device(device), tf.name_scope(scopes.tower(self.first_replica + replica)):
                results.append(work(replica))
        return results

    def spread(self, rows: Result) -> Result:
        """In a trace: the tensors of a micro-batch, as its replica is to hold them."""
        if not self.store:
            return rows
        from trainer.spmd.program import as_rows

        return tf.nest.map_structure(lambda each: None if each is None else as_rows(each), rows)

    def sum(self, bucket: Bucket, terms: Sequence[Gradient], split: BatchSplit) -> list[Gradient]:
        """The sum over all replicas of all workers, on each of the bucket's homes.

        `terms` are this process's: one a replica or, if the order is fixed, one a subtree.
        """
        homes = bucket.first.homes
        with tf.name_scope(bucket.scope):
            if self.ordered and not bucket.first.sparse:
                own = range(self.first_replica, self.first_replica + len(self.devices))
                subtrees = [b for r in own for b in summation_tree.subtrees(split.numbers_of(r))]
                with tf.device(homes[bucket.number % len(homes)]):
                    total = self.sum_in_order(dict(zip(subtrees, terms, strict=True)), split)
                return reductions.on_each(homes, tf.identity, [total] * len(homes))
            if len(homes) > 1 and not bucket.first.sparse:
                return self.all_reduce(bucket, terms)
            return reductions.on_each(homes, self.add, [terms] * len(homes))

    def add(self, terms: Sequence[Gradient]) -> Gradient:
        """The whole sum, on the current device."""
        return gradients.add(terms)

    def sum_in_order(self, sums: Mapping[range, tf.Tensor], split: BatchSplit) -> tf.Tensor:
        """The whole sum from those of this process's subtrees, on the current device."""
        return summation_tree.total(sums, range(split.micro_batches))

    def all_reduce(self, bucket: Bucket, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The same sum on every replica. Only a strategy that keeps copies needs it."""
        raise NotImplementedError

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in order. All workers must call it together."""
        return [message]

    def watch(self, where: Callable[[], str]) -> None:  # noqa: B027
        """Tells the strategy how to say where the run is, should a peer fail."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all work on this strategy."""
        return contextlib.nullcontext()
