"""Checks the labels of each sparse cross-entropy that is traced, whoever wrote it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer import classification


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Labels that are out of range end the run with a message, once the step has returned."""
    graph, stock = tf.compat.v1.get_default_graph(), tf.nn.sparse_softmax_cross_entropy_with_logits
    before, done = graph.version, set[int]()

    def clipped(labels: Any, logits: Any, name: str | None = None) -> tf.Tensor:
        """The CPU's kernel would raise an error of its own first."""
        labels, logits = tf.convert_to_tensor(labels), tf.convert_to_tensor(logits)
        start, classes = graph.version, (logits.shape.rank and logits.shape[-1]) or 0
        is_known = classes and labels.dtype.is_integer
        # What runs eagerly is a probe of rows that a step will check.
        if is_known and (classification.check_labels(labels, classes) or tf.executing_eagerly()):
            labels = tf.clip_by_value(labels, 0, classes - 1)
        losses = stock(labels, logits, name)
        done.update(range(start, graph.version))
        return losses

    tf.nn.sparse_softmax_cross_entropy_with_logits = clipped
    try:
        yield
    finally:
        tf.nn.sparse_softmax_cross_entropy_with_logits = stock
    made = graph.get_operations()[before - graph.version :] if graph.version > before else ()
    for number, op in enumerate(made, before):  # those that were reached by another name
        if op.type == "SparseSoftmaxCrossEntropyWithLogits" and number not in done:
            logits, labels = op.inputs
            if logits.shape[-1]:
                classification.check_labels(labels, logits.shape[-1])
