"""What the stages of a tf.data pipeline show of it, without running it."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from trainer.base import graph_nodes
from trainer.base.data_internals import (
    functions_of,
    inputs_of,
    is_new_each_pass,
    kind_of,
    may_reorder,
    pads_with_zeros,
)

_BATCHING = (
    *("Batch", "PaddedBatch", "ParallelBatch", "MapAndBatch", "Rebatch", "GroupByWindow"),
    "DenseToSparseBatch",
)
_NESTING = ("FlatMap", "Interleave", "ParallelInterleave")
_OF_EXAMPLES = ("TensorSlice", "TFRecord", "TextLine", "FixedLengthRecord", "Csv", "CSV")
_PARALLEL = ("ParallelMap", "ParallelInterleave", "MapAndBatch")
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_ADVANCING = ("AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip")  # a generator's state
Stage: TypeAlias = tf.data.Dataset


class Stages:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._last, self._all = dataset, _upstream([dataset])
        self._ops = {id(stage): _ops_of(stage) for stage in self._all}
        kinds = {*map(kind_of, self._all)}
        kinds |= {_kind(op) for ops in self._ops.values() for op in ops}
        self.runs_python = not kinds.isdisjoint(_PYTHON)
        self.reads_examples = not kinds.isdisjoint(_OF_EXAMPLES)
        self.shuffles = any("Shuffle" in kind for kind in kinds)
        self.repeats, self.caches = "Repeat" in kinds, "Cache" in kinds
        self.draws = any(map(self._draws, self._all))  # in a function, as that of a `map`
        self.pads_with_zeros = all(map(pads_with_zeros, self._all))
        self.reshuffles = sum(map(is_new_each_pass, self._all))
        functions = (function for stage in self._all for function in functions_of(stage))
        self.variables = list({id(v): v for each in functions for v in each.variables}.values())

    def ends_batched(self) -> bool | None:
        """Whether `batch` or `unbatch` came last. None if neither made the last elements."""
        stage = self._last
        while (kind := kind_of(stage)) not in _NESTING and (inputs := inputs_of(stage)):
            if kind in (*_BATCHING, "Unbatch"):
                return kind != "Unbatch"
            # The first input of `sample_from_datasets` only chooses among the others.
            stage = inputs[1 if kind == "DirectedInterleave" else 0]
        return None

    def reshuffles_before_split(self) -> set[int]:
        """The id of each shuffle that gives a later `take` or `skip` new examples."""
        cached = set(map(id, _upstream(self._of_kind("Cache"))))
        before = _upstream(self._of_kind("Take", "Skip"))
        return {id(stage) for stage in before if is_new_each_pass(stage)} - cached

    def may_split_by_draws(self) -> bool:
        """Whether another seed might give it examples that another pipeline holds out."""
        filtered = (s for s in _upstream(self._of_kind("Filter")) if kind_of(s) == "Cache")
        before = _upstream([*self._of_kind("Take", "Skip", "Shard"), *filtered])
        return any(is_new_each_pass(stage) or self._draws(stage) for stage in before)

    @functools.cached_property
    def race(self) -> str:
        """What the timing of its threads decides; empty if nothing."""
        inner = (op for ops in self._ops.values() for op in ops if "deterministic" in op.attr)
        if (
            self._last.options().deterministic is False
            or any(map(may_reorder, self._all))
            or any(op.attr["deterministic"].s == b"false" for op in inner)
        ):
            return "it has deterministic=False"
        for stage in filter(self._draws, self._all):
            if any(
                kind in _PARALLEL for kind in (kind_of(stage), *map(_kind, self._ops[id(stage)]))
            ):
                return "it draws random numbers in a parallel stage"
        cut = _upstream(self._of_kind("Take", "TakeWhile"))
        ahead = _upstream(stage for stage in cut if kind_of(stage) in ("Prefetch", *_PARALLEL))
        return "`take` cuts off draws that are made ahead" if any(map(self._draws, ahead)) else ""

    def _draws(self, stage: Stage) -> bool:
        return any("seed2" in op.attr or op.op in _ADVANCING for op in self._ops[id(stage)])

    def _of_kind(self, *kinds: str) -> list[Stage]:
        return [stage for stage in self._all if kind_of(stage) in kinds]


def _upstream(stages: Iterable[Stage]) -> list[Stage]:
    """These and all that feed them, each once."""
    found: dict[int, Stage] = {}
    waiting = list(stages)
    while waiting:
        if id(stage := waiting.pop()) not in found:
            found[id(stage)] = stage
            waiting += inputs_of(stage)
    return list(found.values())


def _ops_of(stage: Stage) -> list[Any]:
    """The nodes of its functions, and of all that those call."""
    return [node for function in functions_of(stage) for node in graph_nodes.of(function.graph)]


def _kind(op: Any) -> str:
    """`Shuffle` for ShuffleDatasetV3."""
    return op.op.partition("Dataset")[0]
