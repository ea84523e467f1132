"""Evaluation: every example exactly once, by the programs that suit its split."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.batching import Batched
from trainer.data import ArraySplit, Examples, Split
from trainer.engine.evaluation_batch import BatchFunction, TracedBatch
from trainer.engine.evaluation_programs import Arrays, BatchHooks, Programs, Room, joined
from trainer.engine.loss import task_batch
from trainer.strategies.alone import Alone
from trainer.strategies.strategy import Strategy


@dataclass
class Evaluator:
    """Evaluates the weights that the model holds, to the same figures on any devices."""

    function: BatchFunction
    strategy: Strategy
    room: Room
    batch_rows: int | None  # as the user asked
    # One split may have sample weights, or labels of a type, that another lacks.
    _by_types: dict[str, Programs] = field(default_factory=dict)

    def evaluate(
        self,
        split: Split,
        name: str,
        on_batch: Callable[[], None] = lambda: None,
        hooks: BatchHooks | None = None,
    ) -> dict[str, float]:
        """The task's figures for a stored split, with `examples`."""
        return self._programs(split).evaluate(split, name, on_batch, hooks)

    def functions_for(self, split: Split) -> list[Any]:
        """The traced function that the devices would run for a batch of it. It is not run."""
        return [self._programs(split).function_for(split)]

    def _programs(self, split: Split) -> Programs:
        if isinstance(split, Batched):
            if (key := str(id(split))) not in self._by_types:
                self._by_types[key] = _BatchPrograms.of(self, split)
            return self._by_types[key]
        types = repr(task_batch.specs_of(split.take(np.arange(1)), 1))
        fresh = Programs(self.function, self.strategy, self.room, self.batch_rows)
        return self._by_types.setdefault(types, fresh)


@dataclass
class _BatchPrograms(Programs):
    """For a split whose batches keep their shapes. The first replica takes each, with the sizes
    that differ left open."""

    split: Any = None
    like: Any = None  # specs of the examples

    @classmethod
    def of(cls, evaluator: Evaluator, split: Batched) -> "_BatchPrograms":
        def common(*shapes: tf.TensorSpec | None) -> tf.TensorSpec | None:
            return shapes[0] and shapes[0].most_specific_common_supertype(shapes[1:])

        specs = (task_batch.specs_of(batch, 1).examples for batch in split.batches())
        like = functools.reduce(functools.partial(tf.nest.map_structure, common), specs)
        function = replace(evaluator.function, compiled=False)  # which would compile for each shape
        return cls(
            function, Alone(evaluator.strategy), evaluator.room, None, split=split, like=like
        )

    def _rows(self, sample: Examples, examples: int) -> int:
        return len(next(self.split.batches()).arrays()[0])

    def _traced(self, sample: Examples, rows: int, denominators: bool = False) -> TracedBatch:
        return super()._traced(sample if self.function.eager else self.like, rows, denominators)

    def _call(self, like: Examples, rows: int, denominators: bool, *arguments: Any) -> Any:
        batch = task_batch.specs_of(self.like, rows)
        return super()._call(like, rows, denominators, batch, *arguments[1:])

    def _run(
        self, split: Split, rows: int, mean_weights: np.ndarray | None, on_batch: Callable[[], None]
    ) -> Arrays:
        parts, start = list[Arrays](), 0
        for examples in self.split.batches():
            ids = np.arange(start, start := start + len(examples.arrays()[0]))
            parts += self._batches(_From(examples, ids[0]), ids, len(ids), mean_weights)
            on_batch()
        return joined(parts)


class _From(ArraySplit):
    """Some rows of a larger split, by their numbers there."""

    def __init__(self, examples: Examples, first: int) -> None:
        super().__init__(examples)
        self._first = first

    def take(self, rows: np.ndarray) -> Examples:
        return super().take(rows - self._first)
