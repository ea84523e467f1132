"""Passes what a callback assigns to a variable on to that variable's other copies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.engine.state import Copies

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Variables:
    copies: Callable[[], Mapping[str, Copies]]  # of each weight; the model holds the first
    loose: Mapping[str, Copies]  # what the step reads besides, such as the factor of a loss

    @property
    def weights(self) -> Mapping[str, Copies]:
        return self.copies()

    @property
    def has_copies(self) -> bool:
        return any(len(copies) > 1 for copies in self.weights.values())

    def values(self) -> Values:
        every = {**self.weights, **self.loose}
        return {
            name: np.asarray(first.numpy())
            for name, (first, *_) in every.items()
            if first.dtype != tf.string
        }

    def changed_since(self, before: Values) -> Values:
        now = self.values()
        return {name: now[name] for name in before if now[name].tobytes() != before[name].tobytes()}

    def assign(self, values: Values) -> None:
        every = {**self.weights, **self.loose}
        for name, value in values.items():
            for copy in every[name]:
                with tf.device(copy.device):
                    copy.assign(value)

    def to_bytes(self, values: Values) -> bytes:
        return b"".join(value.tobytes() for value in values.values())

    def from_bytes(self, names: list[str], data: bytes) -> Values:
        found, start, every = {}, 0, {**self.weights, **self.loose}
        for name in names:
            like = every[name][0]
            flat = np.frombuffer(data, like.dtype.as_numpy_dtype, like.shape.num_elements(), start)
            found[name], start = flat.reshape(like.shape), start + flat.nbytes
        return found
