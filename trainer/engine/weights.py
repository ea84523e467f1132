"""Gets the weights to the replicas. Those that live on another device come in buckets."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from trainer.engine import xla
from trainer.engine.state import Copies
from trainer.strategies.buckets import Bucket

Sent = dict[int, tf.Tensor]  # to one replica, by the bucket's number


class WeightReader:
    def __init__(
        self,
        weights: Mapping[str, Copies],
        buckets: Sequence[Bucket],
        towers: Sequence[str],
        unread: Collection[str],
        compiled: bool,
    ) -> None:
        """`unread` has the weights that the micro-batch has an argument for, and reads itself."""
        self.buckets = buckets
        self._weights, self._towers = weights, towers
        self._unread, self._compiled = unread, compiled

    def send(self) -> list[Sent]:
        """For each replica, the buckets that it has no copy of. Each home packs its own once."""
        wanted = [
            [bucket for bucket in self.buckets if self._travels(bucket, replica)]
            for replica in range(len(self._towers))
        ]
        by_home: dict[str, dict[int, Bucket]] = collections.defaultdict(dict)
        for bucket in (bucket for own in wanted for bucket in own):
            by_home[bucket.first.homes[0]][bucket.number] = bucket
        packed: Sent = {}
        for home, buckets in by_home.items():
            pack: Callable[[], Sent] = functools.partial(self._pack, list(buckets.values()))
            with tf.device(home):
                packed |= (xla.program(pack) if self._compiled else pack)()
        return [{bucket.number: packed[bucket.number] for bucket in own} for own in wanted]

    def unpack(self, sent: Sent) -> dict[str, tf.Tensor]:
        parts = (self.buckets[number].unpack(packed) for number, packed in sent.items())
        return {path: weight for part in parts for path, weight in part.items()}

    def read(self, replica: int) -> dict[str, tf.Tensor | None]:
        """The weights that are not sent: the replica's own copies, and those that are pinned."""
        weights: dict[str, tf.Tensor | None] = dict.fromkeys(self._unread)
        for bucket in self.buckets:
            if not self._travels(bucket, replica):
                weights |= self._values(bucket, replica)
        return weights

    def _travels(self, bucket: Bucket, replica: int) -> bool:
        homes = bucket.first.homes
        return not bucket.first.pin and homes[replica % len(homes)] != self._towers[replica]

    def _pack(self, buckets: Sequence[Bucket]) -> Sent:
        with tf.name_scope("aggregate"):
            return {bucket.number: bucket.pack(self._values(bucket, 0)) for bucket in buckets}

    def _values(self, bucket: Bucket, replica: int) -> dict[str, tf.Tensor]:
        values = {}
        for member in bucket.members:
            copy = replica % len(member.homes)
            with tf.device(member.homes[copy]), tf.name_scope(member.scope):
                values[member.name] = self._weights[member.name][copy].value()
        return values
