"""Has Keras's `evaluate` run a model's `test_step` on the mesh, where its weights are."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.spmd.program import Program, Rows
from trainer.spmd.store import Store


class MeshValidation:
    def __init__(self, model: keras.Model, store: Store) -> None:
        self._model, self._store = model, store
        self._programs: dict[str, Program] = {}  # by the shapes and types of a batch

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before, self._model.test_function = self._model.test_function, self._steps
        try:
            yield
        finally:
            self._model.test_function = before

    def _steps(self, batches: Iterator[Any]) -> Any:
        logs = self._step(next(batches))
        for batch in itertools.islice(batches, self._model.steps_per_execution - 1):
            logs = self._step(batch)
        return logs

    def _step(self, batch: Any) -> Any:
        rows = Rows(0, next(len(each) for each in tf.nest.flatten(batch) if each is not None))
        if (key := repr(specs := rows.whole(batch))) not in self._programs:
            traced = tf.function(self._model.test_step).get_concrete_function(specs)
            self._programs[key] = Program(self._store, traced, rows)
        return self._programs[key](batch)
