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
_PIECE = 64 << 20  # bytes in one collective. TensorFlow's ring carries at most 2 GB a worker.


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
            messages = self._in_pieces(message, lengths)
        else:
            messages = [head[_WORD:][:length] for head, length in zip(heads, lengths, strict=True)]
        self.marks += 1
        return messages

    def _in_pieces(self, own: bytes, lengths: list[int]) -> list[bytes]:
        share, pieces = _PIECE // np.count_nonzero(lengths), []
        for start in range(0, max(lengths), share):
            sizes = np.clip(np.subtract(lengths, start), 0, share).tolist()
            pieces.append(self._gather(own[start : start + share], sizes))
            self.marks += 2  # so that the peers see progress
        return [b"".join(each) for each in zip(*pieces, strict=True)]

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
