"""A corpus lives on the replicas' devices as one array, from which each step cuts its windows."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import Examples, Split
from trainer.step_input import Cursor

from ..windows import Windows
from .resident import VARIABLE_NAME, Resident


class ResidentCorpus(Resident):
    def rows(self, batches: Any, cursor: Cursor, replica: int) -> Rows:
        corpus, device = self.plan.source, self._replicas[replica][1]
        assert isinstance(corpus, Windows)
        (starts, epochs), text = map(cursor.take, batches), self._variables[device, 0].inputs
        with tf.device(text.device):
            positions = starts[:, None] + np.arange(corpus.context + 1, dtype=np.int64)
            digits = tf.cast(tf.gather(text, positions), tf.int64)
            tokens = tf.reduce_sum(digits * 256 ** np.arange(text.shape[1], dtype=np.int64), 2)
            return Rows(Examples(tokens[:, :-1], tokens[:, 1:]), starts, epochs)

    def _load(self, split: Split) -> dict[tuple[str, int], Examples]:
        assert isinstance(split, Windows)
        if self.plan.resident_split:
            raise UsageError(
                "--resident_split does not apply to a corpus, whose windows overlap. Drop it, or "
                "use --input=stream if the text does not fit."
            )
        # Of the integers, a GPU gathers only uint8 and int64, so an id is a row of bytes.
        little_endian = split.tokens.astype(split.tokens.dtype.newbyteorder("<"), copy=False)
        digits, variables = little_endian[:, None].view(np.uint8), {}
        for device in dict.fromkeys(self.plan.devices.values()):
            with tf.device(device):
                text = tf.Variable(digits, trainable=False, name=VARIABLE_NAME)
            variables[device, 0] = Examples(text)
        return variables
