"""What the step asks of an input mode."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from trainer.input.waits import ReadClock

from trainer.batching import BatchSplit, Rows
from trainer.data import Examples, Generated, Split
from trainer.step_input import Cursor, Window

from ..crops import RandomCrops
from ..length_buckets import LengthBuckets
from ..stored import Storer
from .one_hot import OneHotColumns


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
    offset: int = 0  # of a fork: the examples read, less the steps done times the batch size
    own_rows: range | None = None  # all that this worker needs, if workers share one replica
    one_hot: OneHotColumns | None = None

    def as_resident(self, examples: Examples) -> Examples:
        return self.one_hot.packed(examples) if self.one_hot else examples

    def batches_read(self, done: int) -> int:
        return done + self.offset // self.split.batch_size


class InputMode(ABC):
    name: str
    clock: ReadClock | None = None  # of a mode that reads on the host
    rows_axis: int | None = 1  # of the batch in a window's tensors, if all of them have one
    own_rows: range | None = None  # those of a replica's that a window has, if it has not all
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

    def other_shape(self, done: int) -> Rows | None:
        """The global batch of the step after `done`, if its shapes keep it out of its window."""
        return None

    def ready(self, done: int, timeout: float) -> bool:
        """Waits a while for the next window, and says whether `window` would return at once."""
        return True

    def close(self) -> None:  # noqa: B027
        """Stops whatever runs in the background."""
