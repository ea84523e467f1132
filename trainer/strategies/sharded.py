"""Each variable has one owner among all replicas, so that no device holds the whole state."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.strategies.towers import Towers

_SLACK = 1.05  # by how much an owner may exceed its share before a variable is split
SMALLEST_SPLIT_BYTES = 64 << 10
_SENT_BETWEEN_WORKERS = (tf.float16, tf.float32, tf.float64)


class Shard(NamedTuple):
    """A variable, or some of its rows, and where that lives with its slots and its average."""

    path: str
    rows: range | None
    spec: tf.TensorSpec
    device: str
    worker: int | None  # None if there is no other, or if each has a copy

    @property
    def name(self) -> str:
        return (
            self.path if self.rows is None else f"{self.path}[{self.rows.start}:{self.rows.stop}]"
        )

    def part_of(self, whole: Any) -> Any:
        return whole if self.rows is None else whole[self.rows.start : self.rows.stop]


class Sharded(Towers):
    """Gradients are summed on the owner, and a block's weights are fetched as it runs."""

    is_sharded = True

    def shards(
        self,
        specs: Mapping[str, tf.TensorSpec],
        copies: Mapping[str, int],
        divisible: Collection[str],
        stage: int,
    ) -> list[Shard]:
        """Shares out one stage's variables. `copies` counts each one with its slots and average.

        The largest goes first, to the owner that has least. A `divisible` one that would take that
        owner over its share is split by rows between as many as it needs.
        """

        def size(path: str) -> int:
            return specs[path].shape.num_elements() * specs[path].dtype.size * copies[path]

        devices = self.stages[stage]
        load = {(worker, n): 0.0 for n in range(len(devices)) for worker in range(self.workers)}
        share, found = sum(map(size, specs)) / len(load), []
        for path in sorted(specs, key=lambda path: -size(path)):
            spec = specs[path]
            if self.workers > 1 and spec.dtype not in _SENT_BETWEEN_WORKERS:
                found.append(Shard(path, None, spec, devices[0], None))
                continue
            splits = path in divisible and size(path) >= SMALLEST_SPLIT_BYTES and spec.shape.rank
            count, start = spec.shape[0] if splits else 1, 0
            while start < count:
                worker, n = owner = min(load, key=load.__getitem__)
                row, stop = size(path) / count, count
                if load[owner] + (count - start) * row > _SLACK * share:
                    stop = min(count, start + max(1, math.ceil((share - load[owner]) / row)))
                load[owner] += (stop - start) * row
                rows = range(start, stop) if stop - start < count else None
                own = tf.TensorSpec([len(rows), *spec.shape[1:]], spec.dtype) if rows else spec
                found.append(
                    Shard(path, rows, own, devices[n], worker if self.workers > 1 else None)
                )
                start = stop
        return found
