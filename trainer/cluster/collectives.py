"""Sums and gathers of tensors across the workers, as ops of the step.

None has a timeout, as TensorFlow keeps a thread asleep for the whole of each one. They count their
progress in a variable instead, which health.py reads.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.cluster.padding import SIZES

_GROUP = 1


class Collectives:
    """Every worker must trace the same calls in the same order, and they run in that order."""

    def __init__(self, workers: int, device: str, algorithm: str) -> None:
        """`algorithm` is ring or nccl. All workers must name the same kind of device."""
        self.device, self._workers, self._algorithm = device, workers, algorithm
        self._keys = itertools.count(len(SIZES), len(SIZES))  # with room for a key for each size
        with tf.device(device):  # anywhere else, it would cost each step a transfer
            self._marks = tf.Variable(0, dtype=tf.int64, trainable=False, name="collectives")
        self.marks()  # or the first read could be placed among the step's graphs, in an audit

    def marks(self) -> int:
        """One before each collective and one after: odd while this worker waits in one."""
        return int(self._marks.numpy())

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        reduce = tf.raw_ops.CollectiveReduceV2
        total = self._run(reduce, tensor, next(self._keys), merge_op="Add", final_op="Id")
        total.set_shape(tensor.shape)
        return total

    def gather(self, tensor: tf.Tensor, key: tf.Tensor | None = None) -> tf.Tensor:
        """The workers' tensors, which have one shape, stacked in the workers' order."""
        with tf.device(self.device):
            own = tensor[tf.newaxis]
        stack = self._run(
            tf.raw_ops.CollectiveGatherV2, own, next(self._keys) if key is None else key
        )
        stack.set_shape([self._workers, *tensor.shape])
        return stack

    def broadcast(self, own: tf.Tensor | None, spec: tf.TensorSpec) -> tf.Tensor:
        """One worker gives a tensor of this type, and the others None. All get it."""
        keys = {"group_size": self._workers, "group_key": _GROUP, "instance_key": next(self._keys)}
        with tf.device(self.device):
            # These ops take no token, so they are put in order by hand.
            with tf.control_dependencies([] if own is None else [tf.identity(own)]):
                begun = self._marks.assign_add(1, read_value=False)
            with tf.control_dependencies([begun]):
                if own is None:
                    shape = tf.constant(spec.shape.as_list(), tf.int32)
                    op = functools.partial(
                        tf.raw_ops.CollectiveBcastRecvV2, shape=shape, T=spec.dtype
                    )
                else:
                    op = functools.partial(tf.raw_ops.CollectiveBcastSendV2, input=own)
                result = op(**keys, communication_hint=self._algorithm)
            with tf.control_dependencies([result]):
                self._marks.assign_add(1, read_value=False)
        result.set_shape(spec.shape)
        return result

    def gather_rows(self, sparse: tf.IndexedSlices) -> tf.IndexedSlices:
        """All workers' rows, with repeats. Their number may vary by worker and by step."""
        with tf.device(self.device):
            own = tf.size(sparse.indices)
            counts = self.gather(tf.cast(own, tf.int64))
        with tf.device(HOST):  # where shapes and keys are needed
            counts, sizes = tf.cast(counts, tf.int32), tf.constant(SIZES)
            size = tf.reduce_sum(tf.cast(sizes < tf.reduce_max(counts), tf.int32))
            missing, counts = sizes[size] - own, tf.unstack(counts)

        def joined(rows: tf.Tensor) -> tf.Tensor:
            padding = tf.zeros([missing, *rows.shape[1:]], rows.dtype)  # no GPU pads int64
            stack = self.gather(tf.concat([rows, padding], 0), next(self._keys) + size)
            return tf.concat([stack[worker, :count] for worker, count in enumerate(counts)], 0)

        with tf.device(self.device):
            indices = tf.cast(sparse.indices, tf.int64)
            return tf.IndexedSlices(joined(sparse.values), joined(indices))

    def _run(
        self, op: Callable[..., tf.Tensor], tensor: tf.Tensor, key: Any, **attributes: str
    ) -> tf.Tensor:
        with tf.device(self.device):
            # The wait begins when the input is ready. The variable puts the three ops in order.
            with tf.control_dependencies([tf.identity(tensor)]):
                self._marks.assign_add(1, read_value=False)
            result = op(
                input=tensor,
                group_size=self._workers,
                group_key=_GROUP,
                instance_key=key,
                ordering_token=[self._marks.handle],
                communication_hint=self._algorithm,
                **attributes,
            )
            self._marks.assign_add(1, read_value=False)
        return result
