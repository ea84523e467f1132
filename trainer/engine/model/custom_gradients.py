"""Makes `tf.custom_gradient` and `tf.recompute_grad` see weights that are tensors.

TensorFlow looks for the variables that such a function reads, and in the step there are none.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.base import graph_internals, internals, spans
from trainer.base.errors import UsageError
from trainer.engine.model import recomputation
from trainer.engine.model.weight_scope import WeightScope
from trainer.randomness import LayerDraws


def installed(
    scope: WeightScope, draws: LayerDraws, trains: bool
) -> contextlib.AbstractContextManager[None]:
    return graph_internals.custom_gradients_replaced(functools.partial(_call, scope, draws, trains))


def _call(
    scope: WeightScope,
    draws: LayerDraws,
    trains: bool,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    if region := graph_internals.to_recompute(function):
        return recomputation.call(region, *args, **kwargs)
    if kwargs:
        return _with_gradient(function, args, kwargs)
    args = tf.nest.map_structure(tf.convert_to_tensor, args, expand_composites=True)
    with scope.trainable_reads() as read, graph_internals.trainable_reads() as in_place:
        result, gradient_of = function(*args)
    # By the name of the variable, which is the order in which TensorFlow hands them over.
    found = {id(v): (v.name, v) for v in in_place if scope.may_train(v)}
    for variable in read.values():
        storage = internals.storage_of(variable)
        found[id(storage)] = storage.name, scope.get_current_value(variable)
    named = sorted(found.values(), key=lambda pair: pair[0])
    names = ", ".join(name.removesuffix(":0") for name, _ in named)
    weights = [tf.convert_to_tensor(value) for _, value in named]
    if weights and not _takes_variables(gradient_of):
        if trains:
            raise UsageError(
                f"A function under tf.custom_gradient reads {names}, and its gradient function "
                "takes no `variables`. Add that keyword and return their gradients too, or pass "
                "the weights to the function as arguments."
            )
        weights = []
    values, autocast = scope.as_now(), internals.autocast_as_now()

    def backward(*upstream: Any) -> Any:
        with values, autocast, draws.installed():
            if not weights:
                return gradient_of(*upstream)
            of_args, of_weights = gradient_of(*upstream, variables=weights)
        if len(of_weights) != len(weights) or any(each is None for each in of_weights):
            raise UsageError(
                f"A gradient function under tf.custom_gradient must give a gradient for each of "
                f"{names}. If it uses a GradientTape, call `tape.watch(variables)`."
            )
        return [*tf.nest.flatten(of_args), *of_weights]

    return _with_gradient(lambda *_: (result, backward), (*args, *weights), {})


def _with_gradient(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with spans.declared(spans.Kind.USER_GRADIENT):
        return graph_internals.with_custom_gradient(function, args, kwargs)


def _takes_variables(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return "variables" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
