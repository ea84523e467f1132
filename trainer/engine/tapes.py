"""Lets a `tf.GradientTape` in the user's code differentiate by the model's weights.

A tape watches the variables that are read, and in the step the weights are tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

_WITH_SOURCES = ("gradient", "jacobian")


@contextlib.contextmanager
def seeing(scope: keras.StatelessScope, trainable: Sequence[keras.Variable]) -> Iterator[None]:
    tape = tf.GradientTape
    own = {name: vars(tape)[name] for name in ("__init__", "__enter__", "watch", *_WITH_SOURCES)}
    choosy: set[int] = set()  # the tapes that watch only what they are told to

    def values(sources: Any) -> Any:
        def value(source: Any) -> Any:
            current = (
                scope.get_current_value(source) if isinstance(source, keras.Variable) else None
            )
            return source if current is None else current

        return tf.nest.map_structure(value, sources)

    def init(self: Any, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        own["__init__"](self, persistent, watch_accessed_variables)
        (choosy.discard if watch_accessed_variables else choosy.add)(id(self))

    def enter(self: Any) -> Any:
        own["__enter__"](self)
        if id(self) not in choosy:
            own["watch"](self, [scope.state_mapping[id(variable)] for variable in trainable])
        return self

    def by_values(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            return method(self, target, values(sources), *args, **kwargs)

        return call

    replaced = {name: by_values(own[name]) for name in _WITH_SOURCES}
    replaced |= {"__init__": init, "__enter__": enter}
    replaced["watch"] = lambda self, tensor: own["watch"](self, values(tensor))
    try:
        for name, method in replaced.items():
            setattr(tape, name, method)
        yield
    finally:
        for name, method in own.items():
            setattr(tape, name, method)
