"""Keeps a model's compiled optimizer up to date, though the step applies copies of its rule."""

from typing import Any

import keras

from trainer.base import optimizer_internals


class LiveOptimizer:
    """Its count of updates, from which a schedule gives the rate, and its rate if that is plain."""

    def __init__(self, model: keras.Layer) -> None:
        compiled = getattr(model, "optimizer", None)
        inner = getattr(compiled, "inner_optimizer", compiled)
        self.optimizers = [each for each in (compiled, inner) if isinstance(each, keras.Optimizer)]
        self.count = optimizer_internals.count_of(inner) if self.optimizers else None
        rate = optimizer_internals.rate_of(inner) if self.optimizers else None
        self.rate = rate if isinstance(rate, keras.Variable) else None
        self._first = [(v, v.numpy()) for v in (self.count, self.rate) if v is not None]

    @property
    def parts(self) -> list[Any]:
        """What the run keeps, so that nothing else which holds them need save them."""
        return [*self.optimizers, *(variable for variable, _ in self._first)]

    def show_step(self, done: int) -> None:
        if self.count is not None:
            self.count.assign(done)

    def reset(self) -> None:
        """So that the same model can begin another run."""
        for variable, value in self._first:
            variable.assign(value)
