"""Evaluation: every example exactly once, on the replicas' devices."""

import functools
import io
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import device_names, hashing
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import DataSpec, Examples, Split
from trainer.engine import passes, placement, xla
from trainer.engine.network import Network
from trainer.engine.segments import Segments
from trainer.input import stored
from trainer.input.modes.mode import home_of
from trainer.randomness import LayerDraws
from trainer.strategies.strategy import Strategy

# Small examples go in large batches, which cost fewer calls.
_BATCH_BYTES, _LARGEST_BATCH = 1 << 19, 1024


@dataclass
class Evaluator:
    """Evaluates the weights that the model holds. Its batches are the same on any devices."""

    network: Network
    spec: DataSpec
    strategy: Strategy
    seed: int
    micro_batch_rows: int  # of training, which show how many rows a device can hold
    batch_rows: int | None  # as the user asked
    xla: str  # the flag. Only GPUs gain enough from compiling to earn back its time.
    cudnn: Sequence[keras.Layer]
    _functions: dict[int, Any] = field(default_factory=dict)

    def evaluate(
        self, split: Split, name: str, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """The task's figures for a stored split, with `examples`."""
        strategy, rows = self.strategy, self._rows(split.take(np.arange(1)), len(split))
        batches = np.array_split(np.arange(0, len(split), rows), strategy.workers)[strategy.worker]
        own = np.arange(batches[0], min(batches[-1] + rows, len(split))) if len(batches) else ()
        parts = []
        for part in self._measured(split, own, rows):
            parts.append(part)
            on_batch()
        if strategy.workers > 1:
            gathered = strategy.exchange(_packed(_joined(parts)) if parts else b"")
            parts = [dict(np.load(io.BytesIO(message))) for message in gathered if message]
        values = _joined(parts)
        figures = self.network.task.summarize(values, name)
        try:
            return {"examples": len(values["loss"])} | {key: float(v) for key, v in figures.items()}
        except (TypeError, ValueError, AttributeError):
            raise UsageError("The task's `summarize` must return a dict of numbers.") from None

    def _measured(self, split: Split, ids: Any, rows: int) -> Iterator[dict[str, np.ndarray]]:
        at_once = rows * len(self.strategy.devices)
        for start in range(0, len(ids), at_once):
            real = ids[start : start + at_once]
            # Static shapes need full batches. The padding's values are cut off below.
            fill = np.minimum(np.arange(at_once), len(real) - 1)
            batch = Rows(split.take(real), real, np.zeros_like(real)).map(operator.itemgetter(fill))
            batch = batch.map(self._uploaded)
            with tf.device(self.strategy.devices[0]):
                if rows not in self._functions:
                    work = functools.partial(self._on_devices, self._measure(batch, rows), rows)
                    function = tf.function(work, autograph=False)
                    self._functions[rows] = function.get_concrete_function(batch)
                values = self._functions[rows](batch)
            yield {name: value.numpy()[: len(real)] for name, value in values.items()}

    def _uploaded(self, array: np.ndarray) -> tf.Tensor:
        with tf.device(home_of(array, self.strategy.devices[0])):
            return tf.constant(array)

    def _rows(self, sample: Examples, examples: int) -> int:
        trained = self.micro_batch_rows
        cheap = min(_BATCH_BYTES / stored.bytes_per_example(sample), _LARGEST_BATCH, 8 * trained)
        return min(self.batch_rows or int(max(trained, cheap, 1)), examples)

    def _measure(self, like: Rows, rows: int) -> Callable[[Rows], dict[str, tf.Tensor]]:
        """What a device calls with its rows."""
        network = self.network
        specs = like.map(lambda array: tf.TensorSpec([rows, *array.shape[1:]], array.dtype))
        function = tf.function(self._measure_batch, autograph=False)
        if self.xla == "off" or any(device_names.kind(d) == "CPU" for d in self.strategy.devices):
            return functools.partial(function.get_concrete_function({}, specs), {})
        by_value = network.specs(but=placement.tables_in_place(network))
        traced, compiler = function.get_concrete_function(by_value, specs), xla.Compiler(False)
        reads = any(tensor.dtype == tf.resource for tensor in traced.captured_inputs)
        compiled = Segments(traced, compiler) if reads or network.layer_pins else compiler(traced)
        return functools.partial(compiled, {p: network.variables[p].value for p in by_value})

    def _on_devices(self, measure: Any, rows: int, batch: Rows) -> dict[str, tf.Tensor]:
        parts = self.strategy.run(lambda replica: measure(batch.part(replica * rows, rows)))
        return {name: tf.concat([part[name] for part in parts], 0) for name in parts[0]}

    def _measure_batch(self, weights: Mapping[str, tf.Tensor], rows: Rows) -> dict[str, tf.Tensor]:
        task = self.network.task
        draws = LayerDraws(lambda: hashing.combine(hashing.EXAMPLE, self.seed, rows.ids[0]))
        with self.network.tracing(weights, draws, self.cudnn):
            batch = passes.to_batch(task, rows, self.seed, training=False)
            return passes.measure(task, self.spec, batch)


def _joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    in_order = sorted(parts[0], key=lambda name: name != "loss")
    return {name: np.concatenate([part[name] for part in parts]) for name in in_order}


def _packed(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
