"""Keras's stateful metrics, such as AUC: each batch starts them at zero, and the step sums them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import eager_internals, keras_internals, patches
from trainer.base.errors import UsageError
from trainer.task import Task

_PASSED_ON = ("Identity", "Cast", "EnsureShape", "Reshape", "Squeeze", "ExpandDims")
_SUMS = ("Add", "AddV2", "AddN", "BiasAdd")


@dataclass(frozen=True, eq=False)
class StatefulMetric:
    metric: keras.Metric
    name: str
    variables: tuple[keras.Variable, ...]

    @property
    def size(self) -> int:
        return sum(variable.shape.num_elements() for variable in self.variables)

    def results(self, added: np.ndarray) -> dict[str, float]:
        """What the metric gives once `added` is added to its state. An array gives several."""
        self.metric.reset_state()
        for variable in self.variables:
            own, added = np.split(added, [variable.shape.num_elements()])
            variable.assign(variable.numpy() + own.reshape(variable.shape))
        result = self.metric.result()
        found: dict[str, float] = {}
        for name, value in (result if isinstance(result, Mapping) else {self.name: result}).items():
            values = np.asarray(value, np.float64).ravel().tolist()
            numbered = {f"{name}_{number}": each for number, each in enumerate(values)}
            found |= numbered if values[1:] else {name: values[0]}
        self.metric.reset_state()
        return found

    def signs(self) -> dict[str, float]:
        """Each metric inside gives its sign in place of its result, so that Keras names it."""

        def signed(metric: keras.Metric) -> Any:
            sign = keras_internals.sign_of(metric)
            result = type(metric).result(metric)
            return keras.tree.map_structure(lambda each: np.full(np.shape(each), sign), result)

        with contextlib.ExitStack() as stack:
            for metric in keras_internals.metrics_inside(self.metric):
                vars(metric)["result"] = functools.partial(signed, metric)
                stack.callback(vars(metric).pop, "result", None)
            return self.results(np.zeros(self.size))


class Watch:
    """Follows the variables of the task's and the model's metrics through one batch."""

    def __init__(self, task: Task, scope: keras.StatelessScope) -> None:
        self._task, self._scope = task, scope
        self._starts: dict[int, tf.Tensor] = {}
        self._names: dict[int, str] = {}
        # With no graph: each tensor that depends on a start, and the start if it only adds to it.
        self._lineage: dict[int, tuple[tf.Tensor, tf.Tensor | None]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for metric in (*self.metrics(), *keras_internals.compiled_metrics(self._task.model)):
            for variable in metric.variables:
                self._start(variable)
        with contextlib.ExitStack() as stack:
            stack.enter_context(keras_internals.metric_variables_made_eagerly(self._start))
            stack.enter_context(patches.R2_RESULT.wrapped(_adjusted_r2))
            if tf.executing_eagerly() and self.metrics():
                stack.enter_context(eager_internals.ops_seen(self._follow))
            yield

    def report_as(self, name: str, metric: keras.Metric) -> None:
        if not any(metric is known for known in self.metrics()):
            raise UsageError(
                f"The Keras metric {name!r} is made anew for each batch, so it would keep nothing. "
                "Make it once, as an attribute of the task."
            )
        self._names[id(metric)] = name

    def updated(self) -> tuple[list[StatefulMetric], list[tf.Tensor], list[str]]:
        """The metrics that were updated, what was added to their variables, and those left out.

        A metric is left out unless its update only adds, as nothing else can be summed.
        """
        found, added, left_out = [], [], []
        from_state: set[Any] = set()
        for metric in self.metrics():
            ends = [
                (v, self._starts[id(v)], self._scope.get_current_value(v)) for v in metric.variables
            ]
            ends = [(variable, start, end) for variable, start, end in ends if end is not start]
            name = self._names.get(id(metric), metric.name)
            if not ends or (name == "loss" and id(metric) not in self._names):
                continue
            if tf.executing_eagerly():
                others = [v for v, s, e in ends if self._lineage.get(id(e), (e, None))[1] is not s]
            else:
                from_state = from_state or _downstream(list(self._starts.values()))
                others = [v for v, start, end in ends if not _only_adds(start, end, from_state)]
            if not others:
                found.append(StatefulMetric(metric, name, tuple(v for v, _, _ in ends)))
                added += [tf.cast(tf.reshape(end, [-1]), tf.float64) for *_, end in ends]
            else:
                # Keras keeps all of `compile`'s metrics in one, so they are left out together.
                culprit = others[0].path.rpartition("/")[0].rpartition("/")[2] or name
                is_shared = len(metric.variables) > len(others) and culprit != name
                left_out.append(culprit + ", with those beside it in compile()," * is_shared)
        return found, added, left_out

    def reaches(self, tensors: Sequence[Any]) -> bool:
        """Whether any of these depends on a metric's state, which here lacks earlier batches."""
        if tf.executing_eagerly():
            return any(id(tensor) in self._lineage for tensor in tensors)
        from_state = _downstream(list(self._starts.values()))
        return any(tensor.op in from_state for tensor in tensors)

    def _start(self, variable: keras.Variable) -> None:
        if id(variable) not in self._starts:
            start = tf.zeros(variable.shape, variable.dtype)
            # Eager constants of one value are one tensor.
            start = tf.identity(start) if tf.executing_eagerly() else start
            self._starts[id(variable)], self._lineage[id(start)] = start, (start, start)
            self._scope.add_update((variable, start))

    def _follow(self, op: eager_internals.Op) -> None:
        sources = [self._lineage[id(each)] for each in op.inputs if id(each) in self._lineage]
        if sources and op.type not in ("Shape", "Size", "Rank"):
            subtracts = op.type == "Sub" and sources[0][0] is op.inputs[0]
            adds = len(sources) == 1 and (op.type in _PASSED_ON + _SUMS or subtracts)
            for output in op.outputs:
                self._lineage[id(output)] = output, sources[0][1] if adds else None

    def metrics(self) -> list[keras.Metric]:
        held = [*self._task.model.metrics]
        for value in (*vars(self._task).values(), *vars(self._task.model).values()):
            many = list(value.values()) if isinstance(value, dict) else value
            held += many if isinstance(many, list | tuple) else [value]
        return list({id(m): m for m in held if isinstance(m, keras.Metric)}.values())


def _adjusted_r2(result: Callable[[Any], tf.Tensor], metric: Any) -> tf.Tensor:
    """Keras adjusts for `num_regressors` in a Python branch, which cannot be traced."""
    regressors, metric.num_regressors = metric.num_regressors, 0
    try:
        plain = result(metric)
    finally:
        metric.num_regressors = regressors
    if not regressors:
        return plain
    freedom = tf.cast(metric.num_samples, plain.dtype) - 1
    return tf.where(freedom > regressors, 1 - (1 - plain) * freedom / (freedom - regressors), plain)


def _downstream(starts: Sequence[tf.Tensor]) -> set[Any]:
    """The ops whose results depend on the metrics' state."""
    found, waiting = set(), [start.op for start in starts]
    while waiting:
        if (op := waiting.pop()) not in found and op.type not in ("Shape", "Size", "Rank"):
            found.add(op)
            waiting += [user for tensor in op.outputs for user in tensor.consumers()]
    return found


def _only_adds(start: tf.Tensor, end: tf.Tensor, from_state: set[Any]) -> bool:
    while end is not start:
        sources = [tensor for tensor in end.op.inputs if tensor.op in from_state]
        if len(sources) != 1:
            return False
        subtracts = end.op.type == "Sub" and sources[0] is end.op.inputs[0]
        if end.op.type not in _PASSED_ON + _SUMS and not subtracts:
            return False
        end = sources[0]
    return True
