"""Variables that are no weights, such as the factor of a loss, which hooks may set."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base.errors import UsageError
from trainer.engine.model.network import Network


class LooseVariables:
    """The task's own go by their attributes. Others that the step reads go by number.

    One that has changed is state, which checkpoints hold. The rest follow the code.
    """

    def __init__(self, network: Network, traces: Iterable[Any] = (), weights: Iterable[Any] = ()):
        """`traces` are concrete functions, and `weights` all copies of the model's variables."""
        named, read = network.task_variables(), list[Any]()
        for function in traces:
            by_handle = {id(each.handle): each for each in function.variables}
            read += filter(
                lambda each: each is not None,
                (by_handle.get(id(handle)) for handle in function.captured_inputs),
            )
        known = {*map(id, weights), *map(id, named.values())}
        others = {id(each): each for each in read if id(each) not in known}.values()
        self.variables = named | {f"#{number}": each for number, each in enumerate(others)}
        self._first = {name: variable.read_value() for name, variable in self.variables.items()}

    def changed(self) -> dict[str, np.ndarray]:
        now = {name: np.asarray(v) for name, v in self.variables.items() if v.dtype != tf.string}
        for name in now.keys() & self._first.keys():
            if now[name].tobytes() != np.asarray(self._first[name]).tobytes():
                del self._first[name]
        return {name: value for name, value in now.items() if name not in self._first}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """What was saved of a variable that the code no longer has is left unused."""
        for name in saved.keys() & self.variables.keys():
            variable, value = self.variables[name], saved[name]
            if not variable.shape.is_compatible_with(value.shape) or variable.dtype != value.dtype:
                raise UsageError(
                    f"The model no longer fits the checkpoint: the variable {name} is "
                    f"{value.dtype} {value.shape} there. Undo the change to its file."
                )
            variable.assign(value)
            self._first.pop(name, None)
