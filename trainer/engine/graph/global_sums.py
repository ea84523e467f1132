"""Marks, in a traced micro-batch, the places where it needs a sum over all micro-batches.

A mark is never run. `partition.py` divides the graph at the marks, and the strategy takes each sum
as it takes the gradients': across towers and workers, and in a fixed order if asked.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from trainer.base import graph_internals
from trainer.base.errors import UsageError

MARK = "DebugGradientIdentity"  # an identity that no model uses
_MOST_DATA_SUMS = 4096  # numbers


class Adder:
    """Gives each sum of the micro-batch that is being traced.

    A few sums of the data alone, such as the count of real tokens, are better taken before the
    micro-batches run, which then need not wait for each other. `data_sums` has them, in order.
    """

    def __init__(self, data_sums: tf.Tensor | None) -> None:
        self._graph, self._data_sums = tf.compat.v1.get_default_graph(), data_sums
        self._terms: list[tf.Tensor] = []

    def __call__(self, term: tf.Tensor) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise UsageError(
                "batch.gather, batch.sum or a synchronised batch norm is inside a loop, a branch "
                "or a tf.function, where the micro-batches cannot meet. Move it outside."
            )
        start = self._size
        self._terms.append(term)
        if self._data_sums is not None and self._size <= self._data_sums.shape[0]:
            return tf.cast(tf.reshape(self._data_sums[start : self._size], term.shape), term.dtype)
        return _marked(term)

    def terms_of_data_alone(self, weights: Iterable[Any]) -> tf.Tensor | None:
        """All terms so far as one vector, if they can be summed before and have not been."""
        if self._data_sums is not None or not 0 < self._size <= _MOST_DATA_SUMS:
            return None
        of_weights = {weight.op for weight in weights if weight is not None}
        seen, waiting = set(), [term.op for term in self._terms]
        while waiting:
            if (op := waiting.pop()) in seen:
                continue
            varies = op.op_def.is_stateful and not op.type.startswith("LookupTable")
            if op in of_weights or op.type == MARK or varies:
                return None
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
        with tf.name_scope("aggregate"):
            return tf.concat([tf.cast(tf.reshape(t, [-1]), tf.float64) for t in self._terms], 0)

    @property
    def _size(self) -> int:
        return sum(term.shape.num_elements() for term in self._terms)


def _marked(term: tf.Tensor) -> tf.Tensor:
    """Every micro-batch's loss depends on the sum, so its gradient is a sum over them too."""

    def summed(own: tf.Tensor) -> Any:
        total = tf.raw_ops.DebugGradientIdentity(input=own, name="global_sum")
        return total, lambda each: _marked(tf.reshape(tf.convert_to_tensor(each), term.shape))

    return graph_internals.with_custom_gradient(summed, (term,), {})


def upstream(ops: Iterable[tf.Operation], through_marks: bool = True) -> set[tf.Operation]:
    """These ops, and all whose results they need."""
    found, waiting = set(), list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            if through_marks or op.type != MARK:
                waiting += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return found


def drop_gradient_functions(graph: tf.Graph) -> None:
    """Has each mark's users read it directly, so that they no longer seem to need its term.

    Call it once all gradients are taken.
    """
    for mark in [op for op in graph.get_operations() if op.type == MARK]:
        for wrapper in [op for op in mark.outputs[0].consumers() if op.type == "IdentityN"]:
            for user in wrapper.outputs[0].consumers():
                for index in [n for n, t in enumerate(user.inputs) if t is wrapper.outputs[0]]:
                    graph_internals.replace_input(user, index, mark.outputs[0])
