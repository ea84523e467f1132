"""Looks at a training pipeline before the run, to learn what it gives."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples

from ..fingerprint import digest
from ..sources import ragged
from ..sources.cache import progress
from ..sources.request import notify
from .reading import Pipeline

# How much is looked at, where the whole is not.
_SURVEYED_ROWS, _SURVEYED_BYTES, _HEAD_ROWS = 4096, 256 << 20, 64


@dataclass
class Survey:
    rows: int = 0  # that were seen
    blocks: int = 0
    examples: int | None = None  # in a pass, if its end was seen
    seconds_per_example: float = 0
    head: list[Examples] = field(default_factory=list)
    largest_block: int = 0
    labels: set[Any] = field(default_factory=set)  # where each example has one integer or word
    shapes: ragged.Shapes = field(default_factory=ragged.Shapes)
    contents: str = ""  # a hash of the rows that were seen
    start: str = ""  # and one of the first of them

    def add(self, block: Examples, name: str) -> None:
        rows, labels = len(block.arrays()[0]), block.labels
        self.contents = digest(block, self.contents)
        if not self.has_head:
            self.head.append(block)
            self.start = self.contents
        self.rows, self.blocks = self.rows + rows, self.blocks + 1
        self.largest_block = max(self.largest_block, rows)
        self.shapes.add(block, name)
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuO" and labels.size == rows:
            self.labels.update(labels.ravel().tolist())

    @property
    def has_head(self) -> bool:
        return self.rows >= _HEAD_ROWS


def surveyed(pipeline: Pipeline, whole: bool) -> Survey:
    """Of a pass, or of its start. `whole` asks for all though no end is declared."""
    found, size, name = Survey(), 0, pipeline.name
    start = start_of(pipeline) if pipeline.stages.race else None
    to_the_end = pipeline.is_finite or (whole and not pipeline.is_endless)
    if to_the_end and not pipeline.is_finite:
        notify(f"counting the examples of {name}. If it has no end, give --steps.")
    started = 0.0
    with pipeline.looked_at(in_turn=False) as blocks:
        for block, _ in progress(blocks, "reading", unit=" blocks"):
            started = started or time.perf_counter()
            found.add(block, name)
            size += sum(array.nbytes for array in block.arrays())
            is_enough = found.rows > _SURVEYED_ROWS or size > _SURVEYED_BYTES
            if not to_the_end and is_enough and found.has_head:
                break
            if not pipeline.is_finite and found.rows > ragged.MOST_ROWS:
                raise UsageError(
                    f"{name} has not ended after {ragged.MOST_ROWS:,} examples. Give --steps, "
                    "or declare its length with tf.data.experimental.assert_cardinality."
                )
        else:
            found.examples = found.rows
    found.seconds_per_example = (time.perf_counter() - started) / found.rows
    if start:
        found.start, found.contents = start, ""
    return found


def start_of(pipeline: Pipeline) -> str:
    """`Survey.start`, for a pipeline that has not been read."""
    found = Survey()
    with pipeline.looked_at(in_turn=bool(pipeline.stages.race)) as blocks:
        for block, _ in itertools.takewhile(lambda _: not found.has_head, blocks):
            found.add(block, pipeline.name)
    return found.start
