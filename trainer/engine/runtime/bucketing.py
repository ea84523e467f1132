"""Lays out the buckets in which a step's weights go out and its sums come back."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import scopes
from trainer.base.errors import UsageError
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit
from trainer.engine.graph import partition
from trainer.engine.graph.partition import Partitioned
from trainer.engine.micro_batch import Sums
from trainer.engine.runtime.part_runner import Call
from trainer.engine.runtime.weights import WeightReader, within
from trainer.engine.state import TrainState, homes
from trainer.global_batch import among_zeros
from trainer.strategies.buckets import (
    GLOBAL_SUMS,
    GRADIENTS,
    METRICS,
    ROWS,
    STATE,
    WEIGHTS,
    Bucket,
    Member,
    Packing,
)
from trainer.strategies.sharded import Shard


@dataclasses.dataclass(frozen=True)
class Destinations:
    """Where the results of an update's micro-batches go."""

    reader: WeightReader
    state: TrainState
    pinned: Collection[str]  # the weights whose gradients are computed beside them
    sparse: Collection[str]  # the weights whose gradients are rows
    takes_rows: Collection[str]  # the shards whose optimizer applies those as they are

    def member(self, shard: Shard, is_sparse: bool = False) -> Member:
        copies = self.reader.variables.get(shard.name)
        where = homes(copies) if copies else (shard.device,)
        pin = where[0] if shard.path in self.pinned else None
        scope = self.reader.scope_of(shard.name)
        return Member(shard.name, shard.spec, where, scope, pin, is_sparse, shard.worker)

    def weight_buckets(self, paths: Collection[str], packing: Packing, prefix: str) -> list[Bucket]:
        members = (self.member(own[0]) for p, own in self.reader.shards.items() if p in paths)
        return [dataclasses.replace(b, prefix=prefix) for b in packing.buckets(WEIGHTS, members)]


class BucketLayout:
    """The buckets of a micro-batch's results and global sums, and its term of each."""

    def __init__(
        self,
        functions: Sequence[Partitioned],
        destinations: Destinations,
        metrics: int,
        split: BatchSplit,
        packing: Callable[[str], Packing],
        prefix: str,
    ) -> None:
        """`functions` has the micro-batch of each size, which gives so many `metrics`."""
        self._destinations, self._split = destinations, split
        self._shards = {s.name: s for own in destinations.reader.shards.values() for s in own}
        parts = functions[0].parts
        _check_alike(functions)
        members: dict[tuple[int, str], list[Member]] = collections.defaultdict(list)
        for kind, name, member in self._members(functions[0].results, metrics):
            ready = max(f.ready_after(_result_in(f.results, kind, name)) for f in functions)
            members[ready, kind].append(member)
        home = homes([destinations.state.counters.step])
        for number, part in enumerate(parts):
            for n, term in enumerate(mark.inputs[0] for mark in part.marks):
                spec = tf.TensorSpec(term.shape, term.dtype)
                members[number, GLOBAL_SUMS].append(Member(_sum_name(n), spec, home, ""))
        # For each part, the buckets that are complete when it has run.
        self.after: list[list[Bucket]] = [[] for _ in parts]
        counts = collections.Counter[str]()
        for (number, kind), own in sorted(members.items(), key=lambda item: item[0][0]):
            packed = Packing(math.inf) if kind == GLOBAL_SUMS else packing(kind)
            for bucket in packed.buckets(kind, own):
                self.after[number].append(Bucket(kind, counts[kind], bucket.members, prefix))
                counts[kind] += 1

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for own in self.after for bucket in own]

    @property
    def of_results(self) -> list[Bucket]:
        return [bucket for bucket in self.buckets if bucket.kind != GLOBAL_SUMS]

    def part_of(self, bucket: Bucket) -> int:
        return next(n for n, own in enumerate(self.after) if any(b is bucket for b in own))

    def term(self, bucket: Bucket, number: int, call: Call) -> Gradient:
        """A micro-batch's term of a bucket, once it has run the part with this number."""
        if bucket.kind == GLOBAL_SUMS:
            marks = enumerate(call.function.parts[number].marks)
            return bucket.pack({_sum_name(n): call.values[m.inputs[0].name] for n, m in marks})
        return bucket.pack({m.name: self._value(bucket.kind, m, call) for m in bucket.members})

    def global_sums(self, number: int, totals: Mapping[str, list[Gradient]]) -> list[tf.Tensor]:
        """One for each mark of a part, from the totals of its buckets."""
        found: dict[str, tf.Tensor] = {}
        for bucket in self.after[number]:
            with tf.device(bucket.first.homes[0]), tf.name_scope("aggregate"):
                found |= bucket.unpack(totals[bucket.name][0])
        return [found[_sum_name(n)] for n in range(len(found))]

    def for_update(self, bucket: Bucket, totals: list[Gradient]) -> list[Gradient]:
        """Drops the rows of other shards. They have the id -1, which only a dense sum ignores."""
        name, takes_rows = bucket.first.name, self._destinations.takes_rows
        if not (bucket.first.sparse and name in takes_rows and self._shards[name].rows):
            return totals
        with tf.device(bucket.first.homes[0]), tf.name_scope(f"aggregate/{bucket.scope}"):
            values, ids = totals[0].values, totals[0].indices
            own = tf.reshape(tf.where(ids >= 0), [-1])
            return [tf.IndexedSlices(tf.gather(values, own), tf.gather(ids, own))]

    def _value(self, kind: str, member: Member, call: Call) -> Gradient:
        shard = self._shards[member.name] if kind in (GRADIENTS, STATE) else None
        key = _result_in(call.function.results, kind, shard.path if shard else member.name)
        value = partition.result(key, call.values)
        if kind == ROWS:
            start = self._split.start(tf.convert_to_tensor(call.number, tf.int64))
            return among_zeros(value, start, self._split.batch_size)
        if shard and shard.rows and member.sparse:
            return tf.IndexedSlices(value.values, within(value.indices, shard.rows))
        return shard.part_of(value) if shard else value

    def _members(self, results: Sums, metrics: int) -> Iterator[tuple[str, str, Member]]:
        """Each with its kind, and its name among the results."""
        destinations, state = self._destinations, self._destinations.state
        for kind, values in ((GRADIENTS, results.gradients), (STATE, results.state)):
            for path, shards in destinations.reader.shards.items():
                is_sparse = kind == GRADIENTS and path in destinations.sparse
                for shard in shards if path in values else ():
                    yield kind, path, destinations.member(shard, is_sparse)
        for name in results.rows:
            spec = tf.TensorSpec(state.rows[name].shape, state.rows[name].dtype)
            yield ROWS, name, Member(name, spec, homes([state.rows[name]]), scopes.variable(name))
        spec, home = tf.TensorSpec([metrics], tf.float64), homes([state.counters.step])
        yield METRICS, METRICS, Member(METRICS, spec, home, scopes.variable(METRICS))


def _result_in(sums: Sums, kind: str, name: str) -> Any:
    kinds = {GRADIENTS: sums.gradients, STATE: sums.state, ROWS: sums.rows}
    return sums.metrics if kind == METRICS else kinds[kind][name]


def _sum_name(index: int) -> str:
    """`index` is the position of a global sum among those of its part."""
    return f"global_sum_{index}"


def _check_alike(functions: Sequence[Partitioned]) -> None:
    first, *others = ([part.outline for part in function.parts] for function in functions)
    if any(outline != first for outline in others):
        raise UsageError(
            "Micro-batches of different sizes take different sums or lookups, so their values "
            "cannot be joined. Give a --batch_size that replicas x grad_accum divides, or give "
            "batch.gather and batch.sum values whose other axes do not depend on the rows."
        )
