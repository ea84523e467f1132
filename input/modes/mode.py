"""What the step asks of an input mode."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from trainer.input.waits import ReadClock

from trainer.base.device_names import HOST
from trainer.batching import BatchSplit, Rows
from trainer.data import Examples, Generated, Split

from ..crops import RandomCrops
from ..length_buckets import LengthBuckets
from ..stored import Storer


class Cursor(NamedTuple):
    """A place along the first axis of some tensors."""

    index: tf.Tensor  # int64, on the device
    position: tf.Tensor | None  # the same as an int32, which a GPU keeps on the host; not in XLA

    def take(self, tensor: tf.Tensor) -> tf.Tensor:
        # A GPU's own kernels can only slice these types, from a start that the host knows. XLA can
        # gather them, and would compile a slice anew for each value of its start.
        narrow = tensor.dtype.is_integer and tensor.dtype not in (tf.int32, tf.int64)
        if narrow and self.position is not None:
            return tensor[self.position]
        return tf.gather(tensor, self.index)


class Window(NamedTuple):
    """What a run of consecutive steps needs. One call of the loop stays within one window."""

    first: tf.Tensor  # the steps done before it
    replicas: tuple[Any, ...]  # for each local replica, tensors with a row a step, on its device
    position: tf.Tensor | None = None  # of the next step, for a Cursor

    def cursor(self, done: tf.Tensor) -> Cursor:
        return Cursor(done - self.first, self.position)


@dataclass(frozen=True)
class InputPlan:
    """The training data, and who needs which rows of each batch."""

    source: Split | Generated  # a split is already stored; a generator's batches are still raw
    storer: Storer
    sample: Examples  # stored
    seconds_per_example: float
    split: BatchSplit
    devices: dict[int, str]  # of this process's replicas, by their numbers in the cluster
    steps: int
    seed: int
    steps_per_loop: int | None
    resident_split: bool
    feed_workers: int
    length_buckets: LengthBuckets | None = None
    crops: RandomCrops | None = None  # read in place of `source`, and still raw


class InputMode(ABC):
    name: str
    clock: ReadClock | None = None  # of a mode that reads on the host
    compiled = False  # whether `rows` is traced into an XLA program

    def __init__(self, plan: InputPlan) -> None:
        self.plan = plan
        self.waited = 0.0  # seconds for which steps had no batch

    @abstractmethod
    def window(self, done: int) -> tuple[Window, int]:
        """The window with the step after `done` steps, and how many steps it has left."""

    @abstractmethod
    def rows(self, batches: Any, cursor: Cursor, replica: int) -> Rows:
        """In the step: a local replica's rows, from its own entry in the window."""

    def ready(self, done: int, timeout: float) -> bool:
        """Waits a while for the next window, and says whether `window` would return at once."""
        return True

    def close(self) -> None:  # noqa: B027
        """Stops whatever runs in the background."""


def home_of(array: np.ndarray | tf.Tensor, device: str) -> str:
    """Text cannot be on a GPU."""
    is_text = array.dtype == tf.string if tf.is_tensor(array) else array.dtype == object
    return HOST if is_text and device.startswith("GPU") else device
