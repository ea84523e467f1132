"""Buckets: tensors that travel between devices as one flat tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from trainer.base import scopes
from trainer.base.gradients import Gradient

# What a bucket holds. `state` is the non-trainable weights that a forward pass assigns to.
WEIGHTS, GRADIENTS, STATE, ROWS, METRICS = "weights", "gradients", "state", "rows", "metrics"
GLOBAL_SUMS = "global_sums"  # what micro-batches need of each other on their way


class Member(NamedTuple):
    name: str
    spec: tf.TensorSpec
    homes: tuple[str, ...]  # the devices of its variable's copies
    scope: str  # for ops that serve it alone
    pin: str | None = None  # the device that computes it, if that is not each replica's own
    sparse: bool = False
    worker: int | None = None  # the one that has its variable, if not all of them do

    @property
    def bytes(self) -> int:
        return self.spec.shape.num_elements() * self.spec.dtype.size


@dataclass(frozen=True)
class Bucket:
    """Its members have one type and the same homes. A lone member keeps its shape."""

    kind: str
    number: int
    members: tuple[Member, ...]
    prefix: str = ""  # which keeps its name apart from those of other phases and rounds

    @property
    def first(self) -> Member:
        return self.members[0]

    @property
    def name(self) -> str:
        return f"{self.prefix}{self.kind}_{self.number}"

    @property
    def scope(self) -> str:
        serves_one_variable = not self.members[1:] and self.kind != GLOBAL_SUMS
        return self.first.scope if serves_one_variable else scopes.bucket(self.name)

    @property
    def spec(self) -> tf.TensorSpec:
        flat = tf.TensorSpec([sum(self._sizes)], self.first.spec.dtype)
        return flat if self.members[1:] else self.first.spec

    def pack(self, values: Mapping[str, Gradient]) -> Gradient:
        if not self.members[1:]:
            return values[self.first.name]
        with tf.name_scope(self.scope):
            flat = tf.constant([-1])
            parts = [values[member.name] for member in self.members]
            return tf.concat([p if p.shape.rank == 1 else tf.reshape(p, flat) for p in parts], 0)

    def unpack(self, packed: Gradient) -> dict[str, Gradient]:
        if not self.members[1:]:
            return {self.first.name: packed}
        with tf.name_scope(self.scope):
            parts = zip(self.members, tf.split(packed, self._sizes), strict=True)
            return {
                name: part if spec.shape.rank == 1 else tf.reshape(part, spec.shape)
                for (name, spec, *_), part in parts
            }

    @property
    def _sizes(self) -> list[int]:
        return [member.spec.shape.num_elements() for member in self.members]


class Packing(NamedTuple):
    """Tensors of fewer than `below` bytes share buckets, of `capacity` bytes at most."""

    below: float
    capacity: float = 32 << 20

    def buckets(self, kind: str, members: Iterable[Member]) -> list[Bucket]:
        filled: list[list[Member]] = []
        being_filled: dict[object, tuple[list[Member], int]] = {}
        for member in members:
            dtype = member.spec.dtype
            if member.pin or member.sparse or not dtype.is_floating or member.bytes >= self.below:
                filled.append([member])
                continue
            bucket, used = being_filled.get(key := (dtype, member.homes, member.worker), ([], 0))
            if not bucket or used + member.bytes > self.capacity:
                bucket, used = [], 0
                filled.append(bucket)
            bucket.append(member)
            being_filled[key] = bucket, used + member.bytes
        return [Bucket(kind, number, tuple(each)) for number, each in enumerate(filled)]
