"""Checks the labels of each sparse cross-entropy that is traced, whoever wrote it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer import classification
from trainer.base import patches


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Labels that are out of range end the run with a message, once the step has returned."""
    graph = tf.compat.v1.get_default_graph()
    before, done = graph.version, set[int]()

    def clipped(stock: Any, labels: Any, logits: Any, name: str | None = None) -> tf.Tensor:
        """The CPU's kernel would raise an error of its own first."""
        labels, logits = tf.convert_to_tensor(labels), tf.convert_to_tensor(logits)
        start, classes = graph.version, (logits.shape.rank and logits.shape[-1]) or 0
        is_known = classes and labels.dtype.is_integer
        # What runs eagerly outside a step is a trial of rows that a step will check.
        if is_known and (classification.check_labels(labels, classes) or tf.executing_eagerly()):
            labels = tf.clip_by_value(labels, 0, classes - 1)
        losses = stock(labels, logits, name)
        done.update(range(start, graph.version))
        return losses

    with patches.SPARSE_CROSS_ENTROPY.wrapped(clipped):
        yield
    made = graph.get_operations()[before - graph.version :] if graph.version > before else ()
    for number, op in enumerate(made, before):  # those that were reached by another name
        if op.type == "SparseSoftmaxCrossEntropyWithLogits" and number not in done:
            logits, labels = op.inputs
            if logits.shape[-1]:
                classification.check_labels(labels, logits.shape[-1])
