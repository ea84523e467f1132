"""Steps that take their rows from the caller's arrays, which stay on the devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import device_names
from trainer.batching import Rows
from trainer.data import Examples
from trainer.input.modes.given import uploaded
from trainer.input.modes.mode import InputMode, InputPlan
from trainer.step_input import Cursor, Window, home_of

Copies = Mapping[str, Mapping[str, tf.Tensor]]  # of all rows of some arrays, by device


def resident_on(devices: Iterable[str], arrays: Mapping[str, np.ndarray]) -> Copies:
    return {
        device: {key: uploaded(_gatherable(own, device), device) for key, own in arrays.items()}
        for device in set(devices)
    }


class Indexed(InputMode):
    """A window has all the arrays, and the numbers of the rows for each step of an epoch."""

    name = "resident"
    rows_axis = None
    current: Window

    def __init__(self, plan: InputPlan) -> None:
        super().__init__(plan)
        self._types = {key: tf.as_dtype(spec.dtype) for key, spec in plan.sample.inputs.items()}

    def window(self, done: int) -> tuple[Window, int]:
        return self.current, len(self.current.replicas[0][1]) - done + int(self.current.first)

    def of_epoch(self, arrays: Copies, order: np.ndarray, first: int) -> Window:
        """`order` has a row for each step, and the first of those follows step `first`."""
        parts = []
        for replica, device in self.plan.devices.items():
            rows = self.plan.split.rows_of(replica)
            parts.append((arrays[device], uploaded(order[:, rows.start : rows.stop], device)))
        return Window(tf.constant(first, tf.int64), tuple(parts))

    def rows(self, batches: Any, cursor: Cursor, replica: int) -> Rows:
        arrays, order = batches
        ids, device, inputs = cursor.take(order), [*self.plan.devices.values()][replica], {}
        for key, array in arrays.items():
            with tf.device(home_of(array, device)):
                inputs[key] = tf.cast(tf.gather(array, ids), self._types[key])
        return Rows(Examples(inputs), ids, tf.zeros_like(ids))


def _gatherable(array: np.ndarray, device: str) -> np.ndarray:
    """A GPU gathers no narrow integers, and keeps int32 on the host. These types hold them all."""
    if device_names.kind(device) != "GPU" or array.dtype.kind not in "iu" or array.itemsize == 8:
        return array
    return array.astype(np.float16 if array.itemsize == 1 else np.int64)
