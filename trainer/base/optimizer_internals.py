"""The private parts of Keras's optimizers. tests/base/test_optimizer_internals.py pins it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from trainer.base import patches

_SHARED_OPTIONS = ("weight_decay", "clipnorm", "clipvalue")


def rate_of(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that it holds. `learning_rate` gives only a value."""
    return optimizer._learning_rate


def count_of(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable behind `iterations`."""
    return optimizer._iterations


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """False after `exclude_from_weight_decay`. Ask before the variable is moved to a device."""
    return not optimizer._is_excluded_from_weight_decay(variable)


def chosen_for(multiple: keras.optimizers.MultiOptimizer, variable: keras.Variable) -> Any:
    return multiple._optimizer_map(variable)


@contextlib.contextmanager
def on_keras_variables() -> Iterator[None]:
    """Inside, optimizers assign through Keras's variables, and so to a `StatelessScope`.

    That is how they work on Keras's other backends.
    """

    def key(_: keras.Optimizer, variable: keras.Variable) -> Any:
        return variable._value._unique_id

    with contextlib.ExitStack() as stack:
        for name, patch in patches.ON_TF_VARIABLES.items():
            stand_in = key if name == "_var_key" else getattr(BaseOptimizer, name)
            stack.enter_context(patch.replaced(stand_in))
        yield


def unbuilt_copy(optimizer: keras.Optimizer, learning_rate: Any) -> keras.Optimizer:
    """One with the same settings and no state, which excludes no variable from its decay.

    `from_config` would lose the settings of a subclass that has no `get_config` of its own.
    """
    made = object.__new__(type(optimizer))
    shared = {name: getattr(optimizer, name) for name in _SHARED_OPTIONS}
    keras.Optimizer.__init__(made, learning_rate, name=optimizer.name, **shared)
    for name, value in vars(optimizer).items():
        if name in vars(made) or name.startswith(("_self_", "_exclude_from_weight_decay")):
            continue
        if not (_has_variables(value) and optimizer.built):  # which `build` makes again
            setattr(made, name, _copied(value))
    return made


def adam_state(mean: Any, square: Any) -> dict[str, list[Any]]:
    """The attributes in which Keras's Adam holds these for a single weight."""
    return {"_momentums": [mean], "_velocities": [square]}


def assign_state(optimizer: keras.Optimizer, parts: Mapping[int, Mapping[str, Any]]) -> bool:
    """`parts` has the attributes of optimizers of a single weight, by its place in `optimizer`.

    False unless all state is in single variables and in lists with an entry for each weight.
    """
    plain = vars(keras.Optimizer(0.0))
    for name, held in vars(optimizer).items():
        if name in plain or name.startswith("_self_") or not _has_variables(held):
            continue
        is_list = isinstance(held, list) and len(held) == len(optimizer._trainable_variables)
        for index, part in parts.items():
            if name not in part:
                return False
            own, value = (held[index], part[name][0]) if is_list else (held, part[name])
            if isinstance(own, keras.Variable):
                own.assign(value)
            elif own is not None:
                return False
    return True


def _has_variables(value: Any) -> bool:
    return any(isinstance(leaf, keras.Variable) for leaf in keras.tree.flatten(value))


def _copied(value: Any) -> Any:
    if isinstance(value, keras.Variable):
        return keras.Variable(value.numpy(), dtype=value.dtype, trainable=False, name=value.name)
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value
