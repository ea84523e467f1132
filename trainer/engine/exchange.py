"""Runs a step's micro-batches and sums what they give, meeting wherever they need a global sum."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.engine.micro_batch import Inputs, Sums
from trainer.engine.replica import Feed, Replicas
from trainer.engine.segments import Segments, Values
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Strategy

Summed = list[list[Gradient]]  # each bucket's total, for each of its copies
Totals = list[tf.Tensor]  # of one round


@dataclass(frozen=True)
class Exchange:
    strategy: Strategy
    replicas: Replicas
    # For each round of global sums, the same replicas with the buckets of those sums.
    rounds: Sequence[Replicas] = ()

    @property
    def buckets(self) -> Sequence[Bucket]:
        return self.replicas.buckets

    def __call__(self, feed: Feed) -> Summed:
        if not self.rounds:
            return self._in_turn(self.replicas, feed)
        return self._in_passes(feed) if self.replicas.split.grad_accum > 1 else self._together(feed)

    def _in_turn(self, replicas: Replicas, feed: Feed) -> Summed:
        return self._sum(replicas.buckets, self.strategy.run(lambda n: replicas.run(n, feed)))

    def _together(self, feed: Feed) -> Summed:
        """Every replica has one micro-batch, which keeps its activations while it waits."""
        replicas, run = self.replicas, self.strategy.run
        functions: list[Any] = run(replicas.only_function)
        calls = run(lambda n: functions[n].begin(replicas.only_inputs(n, feed)))

        def terms(number: int, n: int) -> list[list[Gradient]]:
            own = _as_sums(functions[n].terms(calls[n], number))
            return self.rounds[number].only_terms(n, own)

        for number, each in enumerate(self.rounds):
            summed = self._sum(each.buckets, run(functools.partial(terms, number)))
            totals = unpacked(each.buckets, summed)
            for function, call in zip(functions, calls, strict=True):
                function.resume(call, number, totals)
        last = run(lambda n: replicas.only_terms(n, functions[n].finish(calls[n])))
        return self._sum(replicas.buckets, last)

    def _in_passes(self, feed: Feed) -> Summed:
        """Micro-batches that run in turn keep nothing, so each pass runs them from their start."""
        known: list[Totals] = []

        def up_to_date(function: Segments, inputs: Inputs) -> Values:
            call = function.begin(inputs)
            for number, totals in enumerate(known):
                function.terms(call, number)
                function.resume(call, number, totals)
            return call

        def passed(replicas: Replicas, end: Callable[[Segments, Values], Sums]) -> Summed:
            functions: Mapping[int, Any] = {
                rows: lambda inputs, whole=whole: end(whole, up_to_date(whole, inputs))
                for rows, whole in self.replicas.micro_batch.items()
            }
            return self._in_turn(dataclasses.replace(replicas, micro_batch=functions), feed)

        for each in self.rounds:
            summed = passed(each, lambda whole, call: _as_sums(whole.terms(call, len(known))))
            known.append(unpacked(each.buckets, summed))
        return passed(self.replicas, lambda whole, call: whole.finish(call))

    def _sum(self, buckets: Sequence[Bucket], terms: Sequence[Summed]) -> Summed:
        with tf.name_scope("aggregate"):
            return [
                self.strategy.sum(
                    bucket, [t for own in by_replica for t in own], self.replicas.split
                )
                for bucket, *by_replica in zip(buckets, *terms, strict=True)
            ]


def name_of(index: int) -> str:
    """Of a sum among those of its round."""
    return f"global_sum_{index}"


def _as_sums(terms: Sequence[tf.Tensor]) -> Sums:
    return Sums({}, {name_of(index): term for index, term in enumerate(terms)}, {}, None)


def unpacked(buckets: Sequence[Bucket], summed: Summed) -> Totals:
    found: dict[str, tf.Tensor] = {}
    for bucket, (total,) in zip(buckets, summed, strict=True):
        with tf.device(bucket.first.homes[0]), tf.name_scope("aggregate"):
            found |= bucket.unpack(total)
    return [found[name_of(index)] for index in range(len(found))]
