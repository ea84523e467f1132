"""Evaluation: every example exactly once, on the replicas' devices."""

import functools
import io
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import hashing
from trainer.config.schema import Config
from trainer.data import DataSpec, Examples, Split
from trainer.devices import names
from trainer.engine import passes, xla
from trainer.engine.network import Network
from trainer.engine.passes import Rows
from trainer.engine.randomness import LayerDraws
from trainer.errors import UsageError
from trainer.input import stored
from trainer.strategies.strategy import Strategy

# Small examples go in large batches, which cost fewer calls.
_BATCH_BYTES, _LARGEST_BATCH = 1 << 19, 1024


class Evaluator:
    """Evaluates the weights that the model holds."""

    def __init__(
        self, network: Network, spec: DataSpec, config: Config, strategy: Strategy
    ) -> None:
        self._network, self._spec, self._config, self._strategy = network, spec, config, strategy
        self._cudnn = xla.cudnn_layers(network, config, strategy.devices, {})
        self._measure = tf.function(self._measure_batch, autograph=False)
        self._compiled = tf.function(self._measure_batch, jit_compile=True, autograph=False)
        self._functions: dict[int, Any] = {}
        self.on_batch: Callable[[], None] = lambda: None

    def evaluate(self, split: Split, name: str) -> dict[str, float]:
        """The task's figures for a stored split, with `examples`."""
        strategy = self._strategy
        own = np.array_split(np.arange(len(split)), strategy.workers)[strategy.worker]
        parts = list(self._measured(split, own)) if len(own) else []
        if strategy.workers > 1:
            gathered = strategy.exchange(_packed(_joined(parts)) if parts else b"")
            parts = [dict(np.load(io.BytesIO(message))) for message in gathered if message]
        values = _joined(parts)
        figures = self._network.task.summarize(values, name)
        try:
            return {"examples": len(values["loss"])} | {key: float(v) for key, v in figures.items()}
        except (TypeError, ValueError, AttributeError):
            raise UsageError("The task's `summarize` must return a dict of numbers.") from None

    def _measured(self, split: Split, ids: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        devices = len(self._strategy.devices)
        rows = self._batch_rows(split.take(ids[:1]), len(ids))
        for start in range(0, len(ids), rows * devices):
            real = ids[start : start + rows * devices]
            # Static shapes need full batches. The padding's values are cut off below.
            fill = np.arange(rows * devices) % len(real)
            batch = Rows(split.take(real), real, np.zeros_like(real))
            batch = batch.map(operator.itemgetter(fill)).map(tf.constant)
            if rows not in self._functions:
                compiles = self._compiles(batch.part(0, rows))
                function = tf.function(
                    functools.partial(self._on_devices, compiles), autograph=False
                )
                with tf.device(self._strategy.devices[0]):
                    self._functions[rows] = function.get_concrete_function(batch)
            values = self._functions[rows](batch)
            self.on_batch()
            yield {name: value.numpy()[: len(real)] for name, value in values.items()}

    def _batch_rows(self, sample: Examples, examples: int) -> int:
        config, strategy = self._config, self._strategy
        shard = config.batch_size // (strategy.replicas * config.grad_accum)
        cheap = min(_BATCH_BYTES / stored.bytes_per_example(sample), _LARGEST_BATCH, 8 * shard)
        rows = config.eval_batch_size or int(max(shard, cheap, 1))
        return min(rows, -(-examples // len(strategy.devices)))

    def _compiles(self, rows: Rows) -> bool:
        on_gpus = all(names.kind(device) == "GPU" for device in self._strategy.devices)
        if not on_gpus or self._config.xla == "off" or self._network.layer_pins:
            return False
        return not xla.why_not(self._compiled, self._weights(), rows)

    def _weights(self) -> dict[str, tf.Tensor]:
        return {path: v.value.read_value() for path, v in self._network.variables.items()}

    def _on_devices(self, compiles: bool, batch: Rows) -> dict[str, tf.Tensor]:
        rows = batch.ids.shape[0] // len(self._strategy.devices)
        measure, weights = (self._compiled, self._weights()) if compiles else (self._measure, {})
        parts = self._strategy.run(
            lambda replica: measure(weights, batch.part(replica * rows, rows))
        )
        return {name: tf.concat([part[name] for part in parts], 0) for name in parts[0]}

    def _measure_batch(self, weights: dict[str, tf.Tensor], rows: Rows) -> dict[str, tf.Tensor]:
        seed, task = self._config.seed, self._network.task
        draws = LayerDraws(lambda: hashing.combine(hashing.EXAMPLE, seed, rows.ids[0]))
        with self._network.tracing(weights, draws, self._cudnn):
            return passes.measure(
                task, self._spec, passes.to_batch(task, rows, seed, training=False)
            )


def _joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    names = sorted(parts[0], key=lambda name: name != "loss")
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _packed(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
