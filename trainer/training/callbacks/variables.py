"""Passes what a callback assigns to a variable on to that variable's other copies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.engine.state import Copies

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Variables:
    weights: Mapping[str, Copies]  # the model holds the first copy of each
    loose: Mapping[str, Copies]  # what the step reads besides, such as the factor of a loss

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
        for name, value in values.items():
            for copy in self.weights.get(name) or self.loose[name]:
                with tf.device(copy.device):
                    copy.assign(value)

    def to_bytes(self, values: Values) -> bytes:
        return b"".join(value.tobytes() for value in values.values())

    def from_bytes(self, names: list[str], data: bytes) -> Values:
        found, start = {}, 0
        for name in names:
            like = (self.weights.get(name) or self.loose[name])[0]
            flat = np.frombuffer(data, like.dtype.as_numpy_dtype, like.shape.num_elements(), start)
            found[name], start = flat.reshape(like.shape), start + flat.nbytes
        return found
