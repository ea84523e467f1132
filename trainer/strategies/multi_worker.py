"""Several processes, each with hand-placed towers of its own.

A worker sums its towers' gradients, and collectives sum the workers'.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit
from trainer.cluster import link
from trainer.cluster.collectives import Collectives
from trainer.cluster.member import Member
from trainer.devices.layout import Layout
from trainer.strategies import summation_tree
from trainer.strategies.strategy import Options
from trainer.strategies.towers import Towers


class MultiWorker(Towers):
    def __init__(self, options: Options, layout: Layout) -> None:
        super().__init__(options, layout)
        cluster = options.cluster
        assert cluster
        self.worker, self.workers = cluster.own, len(cluster.addresses)
        self._asked, self._layout = options.reduce, layout
        self._member = Member(cluster, options.worker_timeout)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._member.taking_part(self.exchange):
            device, algorithm = link.agree(self._asked, self._layout, self.exchange)
            self.reduce = "ordered" if self.ordered else algorithm
            self.collectives = Collectives(self.workers, device, algorithm)
            self._member.health.step_marks = self.collectives.marks
            yield

    def all_devices(self) -> list[str]:
        lists = self.exchange(",".join(self.devices).encode())
        return [
            f"/job:worker/task:{worker}/device:{device}"
            for worker, devices in enumerate(lists)
            for device in devices.decode().split(",")
        ]

    def add(self, terms: Sequence[Gradient]) -> Gradient:
        own = super().add(terms)
        if isinstance(own, tf.IndexedSlices):
            return self.collectives.gather_rows(own)
        return self.collectives.sum(own)

    def sum_in_order(self, sums: Mapping[range, tf.Tensor], split: BatchSplit) -> tf.Tensor:
        """Every worker gets the sums of every worker's subtrees, and adds them up itself."""
        each = split.micro_batches // self.workers
        subtrees = [
            summation_tree.subtrees(range(n * each, (n + 1) * each)) for n in range(self.workers)
        ]
        own = [summation_tree.total(sums, subtree) for subtree in subtrees[self.worker]]
        padded = own + own[:1] * (max(map(len, subtrees)) - len(own))
        gathered = tf.unstack(self.collectives.gather(tf.stack(padded)))
        everyone = {
            subtree: total
            for theirs, totals in zip(subtrees, gathered, strict=True)
            for subtree, total in zip(theirs, tf.unstack(totals), strict=False)
        }
        return super().sum_in_order(everyone, split)

    def exchange(self, message: bytes) -> list[bytes]:
        return self._member.exchange(message)

    def watch(self, where: Callable[[], str]) -> None:
        self._member.health.where = where
