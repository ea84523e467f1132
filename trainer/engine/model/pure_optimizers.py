"""Lets the Keras optimizers of a model's own `train_step` update weights that are tensors."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.base import optimizer_internals, patches
from trainer.base.errors import UsageError
from trainer.engine.model.weight_scope import WeightScope


@contextlib.contextmanager
def installed(scope: WeightScope, known: Collection[keras.Variable]) -> Iterator[None]:
    """`known` has the variables of the optimizers whose state the run keeps."""
    kept = set(map(id, known))

    def apply(stock: Any, optimizer: keras.Optimizer, grads: Any, *args: Any, **kw: Any) -> Any:
        if not kept.issuperset(map(id, optimizer.variables)):
            raise UsageError(
                f"The model's `train_step` uses the optimizer {optimizer.name}, which it did not "
                "use in a first call, so its state would be lost. Make each optimizer once, in "
                "`compile` or `__init__`."
            )
        dense = [g if g is None else tf.convert_to_tensor(g) for g in grads]
        with (
            tf.name_scope("update/"),
            optimizer_internals.on_keras_variables(),
            patches.KERAS_COND.wrapped(functools.partial(_both_branches, scope)),
        ):
            return stock(optimizer, dense, *args, **kw)

    with patches.OPTIMIZER_APPLY.wrapped(apply):
        yield


@contextlib.contextmanager
def only_built() -> Iterator[list[keras.Optimizer]]:
    """Inside, an optimizer makes its state and updates nothing. The list gains each one."""
    used: list[keras.Optimizer] = []

    def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        if not optimizer.built and trainable_variables is not None:
            with tf.init_scope():
                optimizer.build(list(trainable_variables))
        if not any(each is optimizer for each in used):
            used.append(optimizer)

    with patches.OPTIMIZER_APPLY.replaced(apply):
        yield used


def _both_branches(
    scope: WeightScope,
    cond: Any,
    pred: Any,
    true_fn: Callable[[], Any],
    false_fn: Callable[[], Any],
) -> Any:
    """No assignment can leave a branch, and a GPU's host would wait for `pred`. So it selects."""
    if tf.executing_eagerly():
        return cond(pred, true_fn, false_fn)

    def select(left: Any, right: Any) -> Any:
        return left if left is right else tf.where(pred, left, right)

    before = dict(scope.state_mapping)
    if_true, after_true = true_fn(), dict(scope.state_mapping)
    scope.state_mapping.update(before)
    if_false = false_fn()
    for key, value in after_true.items():
        if value is not scope.state_mapping[key]:
            scope.state_mapping[key] = select(value, scope.state_mapping[key])
            if scope.versions is not None and key in scope.versions:
                scope.versions[key].append(scope.state_mapping[key])
    return None if if_true is None else tf.nest.map_structure(select, if_true, if_false)
