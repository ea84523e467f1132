"""Keeps a table's one-hot features as positions while they are resident."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import Examples

_LEAST_CELLS = 1 << 24  # Fewer take little memory, and are not worth ops in each step.


@dataclass(frozen=True)
class OneHotColumns:
    """The inputs are a matrix that ends with groups of columns, each with at most one 1 a row."""

    sizes: Sequence[int]

    @classmethod
    def if_large(cls, sizes: Sequence[int], rows: int) -> "OneHotColumns | None":
        return cls(sizes) if rows * (sum(sizes) - 2 * len(sizes)) >= _LEAST_CELLS else None

    def packed(self, examples: Examples) -> Examples:
        """A group with no 1 has the position -1."""
        edges = examples.inputs.shape[1] - np.cumsum(self.sizes[::-1])[::-1]
        others, *groups = np.split(examples.inputs, edges, 1)
        positions = [np.where(group.any(1), group.argmax(1), -1) for group in groups]
        return examples._replace(inputs={"others": others, "positions": np.stack(positions, 1)})

    def unpacked(self, examples: Examples) -> Examples:
        """In the step."""
        inputs: Any = examples.inputs
        others, positions = inputs["others"], inputs["positions"]
        groups = [
            tf.cast(positions[:, n : n + 1] == tf.range(size, dtype=tf.int64), others.dtype)
            for n, size in enumerate(self.sizes)
        ]
        return examples._replace(inputs=tf.concat([others, *groups], 1))
