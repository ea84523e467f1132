"""Brings a part its weights, or the rows that it looks up, from wherever they live."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from trainer.cluster.collectives import Collectives
from trainer.engine.graph import xla
from trainer.engine.state import Copies, homes
from trainer.strategies.buckets import WEIGHTS, Bucket, Member, Packing
from trainer.strategies.sharded import Shard

Replicas = Mapping[int, str]  # a device for each of some of this process's replicas
Sent = dict[int, tf.Tensor]  # to one replica, by the bucket's number


@dataclass(frozen=True)
class WeightReader:
    """In a cluster that shards, every worker must make the same calls in the same order."""

    shards: Mapping[str, Sequence[Shard]]  # of each weight
    variables: Mapping[str, Copies]  # of the shards that this worker has, by their names
    scope_of: Callable[[str], str]
    collectives: Collectives | None = None
    worker: int = 0
    # Where a replica needs all weights at once, they are sent to it ahead, in these buckets.
    buckets: Sequence[Bucket] = ()
    towers: Sequence[str] = ()
    compiled: bool = False  # whether packing those is an XLA program

    @classmethod
    def of_copies(
        cls, weights: Mapping[str, Copies], scope_of: Callable[[str], str]
    ) -> "WeightReader":
        """For weights that are whole, and all in this process."""
        shards = {
            path: [
                Shard(path, None, tf.TensorSpec(own[0].shape, own[0].dtype), homes(own)[0], None)
            ]
            for path, own in weights.items()
        }
        return cls(shards, weights, scope_of)

    def send(self) -> list[Sent]:
        """For each replica, the buckets that it has no copy of. Each home packs its own once."""
        wanted = [
            [bucket for bucket in self.buckets if self._travels(bucket, replica)]
            for replica in range(len(self.towers))
        ]
        by_home: dict[str, dict[int, Bucket]] = collections.defaultdict(dict)
        for bucket in (bucket for own in wanted for bucket in own):
            by_home[bucket.first.homes[0]][bucket.number] = bucket
        packed: Sent = {}
        for home, buckets in by_home.items():
            pack: Callable[[], Sent] = functools.partial(self._pack, list(buckets.values()))
            with tf.device(home):
                packed |= (xla.program(pack) if self.compiled else pack)()
        return [{bucket.number: packed[bucket.number] for bucket in own} for own in wanted]

    def unpack(self, sent: Sent) -> dict[str, tf.Tensor]:
        parts = (self.buckets[number].unpack(packed) for number, packed in sent.items())
        return {path: weight for part in parts for path, weight in part.items()}

    def read(
        self, wanted: Mapping[int, Collection[str]], replicas: Replicas
    ) -> dict[int, dict[str, tf.Tensor]]:
        """The weights that each replica wants. Each is read once for all that share a copy."""
        paths = sorted(set[str]().union(*wanted.values()))
        shards = [shard for path in paths for shard in self.shards[path]]
        received = self._broadcast([shard for shard in shards if shard.worker is not None])
        read: dict[int, tf.Tensor] = {}

        def value(shard: Shard, replica: int) -> tf.Tensor:
            if shard.name in received:
                return received[shard.name]
            variable = self._copy(shard, replica)
            if id(variable) not in read:
                read[id(variable)] = self._read(shard, variable)
            return read[id(variable)]

        def whole(path: str, replica: int) -> tf.Tensor:
            first, *rest = (value(shard, replica) for shard in self.shards[path])
            if not rest:
                return first
            with tf.device(replicas[replica]), tf.name_scope(self.scope_of(path)):
                return tf.concat([first, *rest], 0)

        return {n: {path: whole(path, n) for path in sorted(own)} for n, own in wanted.items()}

    def assign(self, new: Sequence[Mapping[str, tf.Tensor]]) -> None:
        """`new` has the new values of some weights: for each copy, or once for all."""
        for shard in (shard for path in new[0] for shard in self.shards[path]):
            for number, copy in enumerate(self.variables.get(shard.name, ())):
                value = new[number % len(new)][shard.path]
                with tf.name_scope(self.scope_of(shard.path)):
                    with tf.device(value.device):
                        value = shard.part_of(value)
                    with tf.device(copy.device):
                        copy.assign(value, read_value=False)

    def rows(
        self, table: str, ids: Mapping[int, tf.Tensor], replicas: Replicas, most: int
    ) -> dict[int, tf.Tensor]:
        """The rows for each replica's ids. No replica of any worker has more than `most` ids."""
        with tf.name_scope(self.scope_of(table)):
            if self.shards[table][0].worker is not None:
                return self._rows_of_workers(table, ids, most)
            return {n: self._own_rows(table, ids[n], n, replicas[n]) for n in replicas}

    def _own_rows(self, table: str, ids: tf.Tensor, replica: int, device: str) -> tf.Tensor:
        """With zeros for the rows that other workers have."""
        shards, found = self.shards[table], []
        for shard in (shard for shard in shards if shard.name in self.variables):
            variable = self._copy(shard, replica)
            with tf.device(variable.device):
                if shard.rows is None:
                    found.append(tf.gather(variable, ids))
                    continue
                own = within(ids, shard.rows)
                rows = tf.gather(variable, tf.maximum(own, 0))
                is_own = tf.reshape(own >= 0, [*ids.shape, *[1] * (shard.spec.shape.rank - 1)])
                found.append(tf.where(is_own, rows, tf.zeros((), rows.dtype)))
        with tf.device(device):
            spec = shards[0].spec
            return tf.add_n(found) if found else tf.zeros([*ids.shape, *spec.shape[1:]], spec.dtype)

    def _rows_of_workers(
        self, table: str, ids: Mapping[int, tf.Tensor], most: int
    ) -> dict[int, tf.Tensor]:
        assert self.collectives
        with tf.device(self.collectives.device):
            flat = [tf.reshape(tf.cast(own, tf.int64), [-1]) for own in ids.values()]
            padded = [tf.concat([f, tf.zeros([most - f.shape[0]], tf.int64)], 0) for f in flat]
            wanted = self.collectives.gather(tf.stack(padded))
            rows = self.collectives.sum(self._own_rows(table, wanted, 0, self.collectives.device))
            return {
                replica: tf.reshape(
                    rows[self.worker, n, : flat[n].shape[0]], [*own.shape, *rows.shape[3:]]
                )
                for n, (replica, own) in enumerate(ids.items())
            }

    def _broadcast(self, shards: Sequence[Shard]) -> dict[str, tf.Tensor]:
        """The shards of other workers. Each worker sends its own, in buckets."""
        by_name, received = {shard.name: shard for shard in shards}, dict[str, tf.Tensor]()
        members = (
            Member(s.name, s.spec, (), self.scope_of(s.path), worker=s.worker) for s in shards
        )
        for bucket in Packing(math.inf).buckets(WEIGHTS, members):
            assert self.collectives
            with tf.device(self.collectives.device), tf.name_scope("fetch"):
                if bucket.first.worker != self.worker:
                    received |= bucket.unpack(self.collectives.broadcast(None, bucket.spec))
                    continue
                own = (by_name[member.name] for member in bucket.members)
                values = {shard.name: self._read(shard, self._copy(shard, 0)) for shard in own}
                self.collectives.broadcast(bucket.pack(values), bucket.spec)
        return received

    def _travels(self, bucket: Bucket, replica: int) -> bool:
        homes = bucket.first.homes
        return not bucket.first.pin and homes[replica % len(homes)] != self.towers[replica]

    def _pack(self, buckets: Sequence[Bucket]) -> Sent:
        with tf.name_scope("aggregate"):
            values = self.read({0: [m.name for b in buckets for m in b.members]}, {})[0]
            return {bucket.number: bucket.pack(values) for bucket in buckets}

    def _copy(self, shard: Shard, replica: int) -> tf.Variable:
        copies = self.variables[shard.name]
        return copies[replica % len(copies)]

    def _read(self, shard: Shard, variable: tf.Variable) -> tf.Tensor:
        with tf.device(variable.device), tf.name_scope(self.scope_of(shard.path)):
            return variable.value()


def within(ids: tf.Tensor, rows: range) -> tf.Tensor:
    """A table's ids as those of a shard with these rows, and -1 for the others."""
    ids = tf.cast(ids, tf.int64) - rows.start
    return tf.where((ids >= 0) & (ids < len(rows)), ids, tf.constant(-1, tf.int64))
