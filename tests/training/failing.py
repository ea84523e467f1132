"""For real workers: a generator and a test set that fail on the second worker alone."""

import json
import os

import numpy as np

from tests import toys
from trainer import Dataset, Examples, Generated, Split


def _is_second():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1


def batches(batch_size, seed, steps):
    fails = _is_second() and os.path.exists(os.environ["BROKEN"] + "/generator")
    yield from toys.counted_batches(batch_size, seed, steps, fail_at=4 if fails else None)


class Held(Split):
    def __len__(self):
        return 1000

    def take(self, rows):
        # Only a whole evaluation reads so many rows in a row.
        if len(rows) > 20 and np.all(np.diff(rows) == 1) and rows[0] > 500 and _is_second():
            raise OSError("the test set's disk is gone")
        return Examples(np.ones((len(rows), 6), "float32"), rows % 2)


def data():
    return Dataset(Generated(batches), Held(), class_names=("a", "b"))
