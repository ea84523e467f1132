"""Traces and runs the evaluation of one type of examples, on the replicas' devices."""

import collections
import functools
import io
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from trainer.base import bounds
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import Examples, Split
from trainer.engine.evaluation_batch import COUNTS, BatchFunction, TracedBatch
from trainer.engine.loss import task_batch
from trainer.engine.loss.tallies import Tallies
from trainer.step_input import home_of
from trainer.strategies.strategy import Strategy

# Small examples go in large batches, which cost fewer calls.
_BATCH_BYTES, _LARGEST_BATCH = 1 << 19, 1024
# Draws go by the batch, so a model that draws has batches that the towers have no say in.
_BATCH_OF_DRAWS = 32
Arrays = dict[str, np.ndarray]


class BatchHooks(Protocol):
    """Called around each of this process's batches."""

    def before(self) -> None: ...
    def after(self, so_far: dict[str, float]) -> None: ...


class _Running:
    """The means of the batches so far."""

    def __init__(self, hooks: BatchHooks, tallies: Tallies) -> None:
        self.hooks, self._tallies, self._rows = hooks, tallies, 0
        self._sums: dict[str, Any] = collections.defaultdict(float)

    def add(self, part: Arrays, rows: int) -> None:
        self._rows += rows
        for name, value in part.items():
            self._sums[name] += value if name == COUNTS else value.mean(dtype=np.float64) * rows
        counts, weights = self._sums[COUNTS], self._tallies.weights_in(self._sums[COUNTS])
        sums = ((name, total) for name, total in self._sums.items() if name != COUNTS)
        means = {name: float(total / (weights.get(name, self._rows) or 1)) for name, total in sums}
        self.hooks.after(self._tallies.stateful_results(counts) | means)


class Room(NamedTuple):
    """What training shows of how many rows a device can hold."""

    rows: int  # of a micro-batch
    is_tight: bool = False  # whether the run has flags that save memory


@dataclass
class Programs:
    """The traced functions for examples of one type."""

    function: BatchFunction
    strategy: Strategy
    room: Room
    batch_rows: int | None
    # Both are by the rows, and by whether the function gives only the loss's denominators.
    _traces: dict[tuple[int, bool], TracedBatch] = field(default_factory=dict)
    _calls: dict[tuple[int, bool], Any] = field(default_factory=dict)
    _is_examined: bool = False
    _running: "_Running | None" = None

    def evaluate(
        self, split: Split, name: str, on_batch: Callable[[], None], hooks: BatchHooks | None
    ) -> dict[str, float]:
        count = len(split)
        sample = split.take(np.arange(1))
        rows = self._rows(sample, count)
        facts, mean_weights = self._traced(sample, rows).facts, np.zeros(0)
        if facts.weighted_means:
            mean_weights = self._run(split, rows, None, on_batch)[COUNTS] / count
        self._running = _Running(hooks, facts.tallies) if hooks else None
        try:
            values = self._run(split, rows, mean_weights, on_batch)
        finally:
            self._running = None

        counts, tallies = values.pop(COUNTS), facts.tallies
        checks = counts[len(counts) - len(facts.checks) :]
        bounds.raise_on(dict(zip(facts.checks, checks, strict=True)), f"The {name} data")
        for metric, weight in tallies.weights_in(counts).items():
            values[metric] = values[metric] * (count / weight if weight else 0)
        figures = self.function.objective.task.summarize(values, name)
        try:
            own = {key: float(value) for key, value in figures.items()}
        except (TypeError, ValueError, AttributeError):
            raise UsageError("The task's `summarize` must return a dict of numbers.") from None
        stateful = tallies.stateful_results(counts)
        tracked = {"loss": stateful["loss"]} if tallies.tracks_loss else {}
        return {"examples": count} | own | stateful | own | tracked

    def function_for(self, split: Split) -> Any:
        sample = split.take(np.arange(1))
        rows = self._rows(sample, len(split))
        means = self._traced(sample, rows).facts.weighted_means
        batch = task_batch.specs_of(sample, rows * len(self.strategy.devices))
        return self._call(
            sample, rows, False, batch, tf.TensorSpec([means], "float64") if means else None
        )

    def _call(self, like: Examples, rows: int, denominators: bool, *arguments: Any) -> Any:
        """What to call with a batch for all the devices, and with the mean weights."""
        if (rows, denominators) not in self._calls:
            with tf.device(self.strategy.devices[0]):
                measure = self.function.callable(self._traced(like, rows, denominators))
                work: Any = functools.partial(self._on_devices, measure, rows)
                self._calls[rows, denominators] = self._callable(work, rows, *arguments)
        return self._calls[rows, denominators]

    def _callable(self, work: Any, rows: int, batch: Rows, mean_weights: Any) -> Any:
        if self.function.eager:
            return work
        trace = tf.function(work, autograph=False).get_concrete_function
        if not (store := self.strategy.store):
            return trace(batch, mean_weights)
        from trainer.spmd import program  # which needs JAX

        where = program.Rows(0, rows, store.mesh.own_rows(rows))
        return program.Program(store, trace(where.whole(batch), mean_weights), where)

    def _rows(self, sample: Examples, examples: int) -> int:
        trained, is_tight = self.room
        one = sample.map(lambda array: array[:1])
        size = max(one.bytes_per_example(), self._logit_bytes())
        cheap = min(_BATCH_BYTES / size, _LARGEST_BATCH, 8 * trained)
        rows = min(self.batch_rows or int(max(trained, 0 if is_tight else cheap, 1)), examples)
        as_in_training = self.batch_rows or min(self.function.batch_size, examples)
        try:
            traced = self._traced(sample, rows)
        except (ValueError, tf.errors.InvalidArgumentError):  # it may be written for that size
            if rows == as_in_training:
                raise
            return as_in_training
        if self.function.joins_rows and not self.batch_rows:
            return as_in_training
        if traced.random and not self.batch_rows:
            return min(_BATCH_OF_DRAWS, self.function.batch_size, examples)
        return rows

    def _logit_bytes(self) -> int:
        """Of one example. A language model's are many times its tokens."""
        spec = self.function.objective.spec
        places = spec.label_shape if isinstance(spec.label_shape, tuple) else ()
        return 4 * (spec.num_classes or 0) * math.prod(size or 1 for size in places)

    def _traced(self, sample: Examples, rows: int, denominators: bool = False) -> TracedBatch:
        if (rows, denominators) not in self._traces:
            traced = self.function.trace(sample, rows, denominators)
            if not self._is_examined:
                self._is_examined = True
                self.function = function = self.function.informed_by(traced, sample, rows)
                if function.sums or function.weighted_means:
                    traced = function.trace(sample, rows, denominators)
                traced = traced._replace(pools_rows=traced.pools_rows or function.joins_rows)
            self._traces[rows, denominators] = traced
        return self._traces[rows, denominators]

    def _run(
        self, split: Split, rows: int, mean_weights: np.ndarray | None, on_batch: Callable[[], None]
    ) -> Arrays:
        """Each example's values, and the sum of the counts.

        With no `mean_weights`, the counts are the denominators of the loss's weighted means.
        """
        strategy, parts = self.strategy, []
        starts = np.array_split(np.arange(0, len(split), rows), strategy.workers)[strategy.worker]
        own = np.arange(starts[0], min(starts[-1] + rows, len(split))) if len(starts) else starts
        # Static shapes need full batches. Padding is cut off again from values that go by example;
        # where there are others, the last rows get a batch of their own size.
        short = len(own) % rows if self._traces[rows, False].pools_rows else 0
        for ids, size in ((own[: len(own) - short], rows), (own[len(own) - short :], short)):
            for part in self._batches(split, ids, size, mean_weights) if len(ids) else ():
                parts.append(part)
                on_batch()
        if strategy.workers > 1:
            gathered = strategy.exchange(_packed(joined(parts)) if parts else b"")
            parts = [dict(np.load(io.BytesIO(message))) for message in gathered if message]
        return joined(parts)

    def _batches(
        self, split: Split, ids: np.ndarray, rows: int, mean_weights: np.ndarray | None
    ) -> Iterator[Arrays]:
        devices = self.strategy.devices
        at_once = rows * len(devices)
        for start in range(0, len(ids), at_once):
            if self._running:
                self._running.hooks.before()
            real = ids[start : start + at_once]
            wanted = store.mesh.own_rows(rows) if (store := self.strategy.store) else range(at_once)
            read, fill = np.unique(np.minimum(wanted, len(real) - 1), return_inverse=True)
            examples = split.take(real[read])
            batch = Rows(examples, real[read], np.zeros_like(read)).map(operator.itemgetter(fill))
            batch = batch.map(self._uploaded)
            given = (
                self._uploaded(mean_weights)
                if mean_weights is not None and len(mean_weights)
                else None
            )
            call = self._call(examples, rows, mean_weights is None, batch, given)
            with tf.device(devices[0]):
                values = {name: value.numpy() for name, value in call(batch, given).items()}
            counts = values.pop(COUNTS)[: -(-len(real) // rows)].sum(0)
            part = {name: value[: len(real)] for name, value in values.items()} | {COUNTS: counts}
            if self._running:
                self._running.add(part, len(real))
            yield part

    def _uploaded(self, array: np.ndarray) -> tf.Tensor:
        with tf.device(home_of(array, self.strategy.devices[0])):
            return tf.constant(array)

    def _on_devices(
        self, measure: Any, rows: int, batch: Rows, mean_weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        strategy = self.strategy
        parts = strategy.run(
            lambda n: measure(n, strategy.spread(batch.part(n * rows, rows)), mean_weights)
        )
        return {name: tf.concat([part[name] for part in parts], 0) for name in parts[0]}


def joined(parts: list[Arrays]) -> Arrays:
    in_order = sorted(parts[0].keys() - {COUNTS}, key=lambda name: (name != "loss", name))
    values = {name: np.concatenate([part[name] for part in parts]) for name in in_order}
    return values | {COUNTS: np.sum([part[COUNTS] for part in parts], 0)}


def _packed(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
