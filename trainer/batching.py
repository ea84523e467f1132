"""Rows of examples, and how a step's global batch is cut into micro-batches."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.data import Examples, Split


class Rows(NamedTuple):
    """Examples as they are stored, with the row and the epoch of each."""

    examples: Examples
    ids: Any
    epochs: Any

    def map(self, function: Callable[[Any], Any]) -> "Rows":
        return Rows(self.examples.map(function), function(self.ids), function(self.epochs))

    def part(self, start: int, count: int) -> "Rows":
        return self.map(lambda array: array[start : start + count])


class Batched(Split):
    """Examples in batches of the user's making, whose shapes differ. `take` pads them to one."""

    @abstractmethod
    def batches(self) -> Iterator[Examples]:
        """All the examples in order, in those batches."""


class MicroBatches(NamedTuple):
    """Consecutive micro-batches of one size."""

    numbers: range
    start: int  # the first one's first row in the global batch
    rows: int  # of each


@dataclass(frozen=True)
class BatchSplit:
    """The first `batch_size mod micro_batches` micro-batches have one row more than the rest."""

    batch_size: int
    replicas: int  # of all workers
    grad_accum: int

    @property
    def micro_batches(self) -> int:
        return self.replicas * self.grad_accum

    @property
    def sizes(self) -> list[int]:
        """The numbers of rows that micro-batches have: one or two, the larger first."""
        return [each.rows for each in self._by_size(range(self.micro_batches))]

    def numbers_of(self, replica: int) -> range:
        return range(replica * self.grad_accum, (replica + 1) * self.grad_accum)

    def micro_batches_of(self, replica: int) -> list[MicroBatches]:
        return self._by_size(self.numbers_of(replica))

    def rows_of(self, replica: int) -> range:
        numbers = self.numbers_of(replica)
        return range(self.start(numbers.start), self.start(numbers.stop))

    def start(self, number: Any) -> Any:
        """The first row of a micro-batch, whose number is an int or a tensor."""
        rows, longer = divmod(self.batch_size, self.micro_batches)
        if not longer:
            return number * rows
        return number * rows + (number + longer - abs(number - longer)) // 2  # the smaller of them

    def _by_size(self, numbers: range) -> list[MicroBatches]:
        rows, longer = divmod(self.batch_size, self.micro_batches)
        edges = sorted({numbers.start, numbers.stop} | ({longer} & set(numbers)))
        return [
            MicroBatches(range(first, stop), self.start(first), rows + (first < longer))
            for first, stop in itertools.pairwise(edges)
        ]
