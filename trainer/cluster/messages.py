"""Bytes that the workers send each other between calls of the loop."""

import bisect

import numpy as np
import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.cluster.discovery import Cluster
from trainer.cluster.padding import SIZES

_GROUP = 1 << 20  # not that of the step's collectives, which may be on other devices
_WORD = 8  # bytes
_SHORT = 24  # bytes that travel with their length, in one collective


class Messages:
    def __init__(self, cluster: Cluster) -> None:
        self._own, self._workers = cluster.own, len(cluster.addresses)
        self.marks = 0  # one before each exchange and one after: odd while this worker waits

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in order. All workers must call it together."""
        self.marks += 1
        head = len(message).to_bytes(_WORD, "little") + message[:_SHORT]
        heads = self._gather(head, [_WORD + _SHORT] * self._workers)
        lengths = [int.from_bytes(head[:_WORD], "little") for head in heads]
        if max(lengths) > _SHORT:
            messages = self._gather(message, lengths)
        else:
            messages = [head[_WORD:][:length] for head, length in zip(heads, lengths, strict=True)]
        self.marks += 1
        return messages

    def _gather(self, own: bytes, lengths: list[int]) -> list[bytes]:
        """A gather, as the sum of buffers that are zero outside each worker's own part."""
        starts = np.cumsum([0, *lengths])
        size = bisect.bisect_left(SIZES, -(-starts[-1] // _WORD))
        buffer = np.zeros(SIZES[size] * _WORD, np.uint8)
        buffer[starts[self._own] :][: len(own)] = np.frombuffer(own, np.uint8)
        with tf.device(HOST):
            total = tf.raw_ops.CollectiveReduceV2(
                input=buffer.view(np.int64),
                group_size=self._workers,
                group_key=_GROUP,
                instance_key=size,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )
        whole = total.numpy().tobytes()
        return [
            whole[start : start + length] for start, length in zip(starts, lengths, strict=False)
        ]
