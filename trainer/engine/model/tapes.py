"""Lets a `tf.GradientTape` in the user's code differentiate by the model's weights.

A tape watches the variables that are read, and in the step the weights are tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.base import patches


@contextlib.contextmanager
def seeing(scope: keras.StatelessScope, trainable: Sequence[keras.Variable]) -> Iterator[None]:
    choosy: set[int] = set()  # the tapes that watch only what they are told to

    def values(sources: Any) -> Any:
        def value(source: Any) -> Any:
            current = (
                scope.get_current_value(source) if isinstance(source, keras.Variable) else None
            )
            return source if current is None else current

        return tf.nest.map_structure(value, sources)

    def init(
        stock: Any, tape: Any, persistent: bool = False, watch_accessed_variables: bool = True
    ) -> None:
        stock(tape, persistent, watch_accessed_variables)
        (choosy.discard if watch_accessed_variables else choosy.add)(id(tape))

    def enter(stock: Any, tape: Any) -> Any:
        stock(tape)
        if id(tape) not in choosy:
            tape.watch([scope.state_mapping[id(variable)] for variable in trainable])
        return tape

    def by_values(stock: Any, tape: Any, target: Any, sources: Any, *args: Any, **kw: Any) -> Any:
        return stock(tape, target, values(sources), *args, **kw)

    stand_ins: dict[str, Callable[..., Any]] = {
        "__init__": init,
        "__enter__": enter,
        "watch": lambda stock, tape, tensor: stock(tape, values(tensor)),
        "gradient": by_values,
        "jacobian": by_values,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patches.TAPE[name].wrapped(stand_in))
        yield
