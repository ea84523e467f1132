"""Reads the optimizer that a model was compiled with, and turns it into update rules.

The weights are those of Keras on one device with the whole batch, with two exceptions. Rows that an
embedding looks up twice are summed first, which Keras omits. `ScheduleFreeAdamW` gives Keras's
eager result, which its traced step gives only if the optimizer was built beforehand.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer, MultiOptimizer
from keras.optimizers.schedules import LearningRateSchedule

from trainer.base import optimizer_internals
from trainer.base.errors import UsageError
from trainer.engine.model.network import Network
from trainer.engine.optim import keras_optimizer
from trainer.engine.optim.groups import Rule
from trainer.engine.optim.keras_optimizer import KerasOptimizer
from trainer.engine.optim.optimizers import Adam, Momentum, Optimizer

_OVERRIDE = "or override it with --optimizer"


def of(network: Network) -> keras.Optimizer | None:
    model = network.task.model
    return getattr(model, "optimizer", None) if getattr(model, "compiled", False) else None


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The step scales the loss itself."""
    return optimizer.inner_optimizer if type(optimizer) is LossScaleOptimizer else optimizer


def by_path(network: Network, paths: Sequence[str]) -> dict[str, keras.Optimizer]:
    """The optimizer of each of these weights. Refuses what would not train as it does in Keras."""
    whole = unwrapped(of(network))
    found = {
        path: optimizer_internals.chosen_for(whole, network.variables[path])
        if type(whole) is MultiOptimizer
        else whole
        for path in paths
    }
    for optimizer in dict.fromkeys([*found.values()]):
        own = [network.variables[path] for path in paths if found[path] is optimizer]
        _check(optimizer, own, alone=len(own) == len(network.trainable))
    return found


def rate_of(optimizer: keras.Optimizer) -> float | LearningRateSchedule:
    rate = optimizer_internals.rate_of(optimizer)
    # By way of text, so that the float32 of 0.05 is recorded as 0.05.
    return float(str(rate.numpy())) if isinstance(rate, keras.Variable) else rate


def rule(
    optimizer: keras.Optimizer,
    rate_scale: float,
    decay: float | None,
    decay_scale: float,
    steady: bool,
) -> Rule:
    """`decay` overrides the optimizer's own. `steady` says that the rate never changes."""
    decoupled = keras_optimizer.is_decoupled(optimizer)

    def scaled(own: float) -> float:
        return (own if decay is None else decay) * decay_scale

    amount = scaled(optimizer.weight_decay or 0.0)
    if same := _built_in(optimizer, steady):
        takes_rows = same == Momentum() and not amount
        return Rule(same, rate_scale, amount, decoupled, takes_rows=takes_rows)

    def make(learning_rate: Any) -> keras.Optimizer:
        made = optimizer_internals.unbuilt_copy(optimizer, learning_rate)
        return keras_optimizer.change_decay(made, scaled) if decoupled or not decay_scale else made

    return Rule(KerasOptimizer(make, 0.0), rate_scale, 0.0 if decoupled else amount)


def in_words(thing: Any) -> str:
    """An optimizer or a schedule as a call, with those of its arguments that are not defaults."""
    said = []
    for name, parameter in inspect.signature(type(thing).__init__).parameters.items():
        if name in ("self", "name", "learning_rate"):
            continue
        value = getattr(thing, name, parameter.default)
        value = list(value) or None if isinstance(value, list | tuple) else value
        if _is_plain(value) and value != parameter.default:
            said.append(f"{name}={value!r}")
    return f"{type(thing).__name__}({', '.join(said)})" if said else type(thing).__name__


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _built_in(optimizer: Any, steady: bool) -> Optimizer | None:
    """The faster rule with the same result. Keras's momentum differs once the rate changes."""
    kind = type(optimizer)
    if optimizer.clipnorm or optimizer.clipvalue:
        return None
    if kind in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        settings = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
        return Adam(*settings) if all(map(_is_plain, settings)) else None
    if kind is keras.optimizers.SGD and not optimizer.momentum:
        return Momentum()
    if kind is keras.optimizers.SGD and steady:
        return Momentum(optimizer.momentum, optimizer.nesterov)
    return None


def _check(optimizer: Any, variables: Sequence[keras.Variable], alone: bool) -> None:
    subject = f"The compiled optimizer, {type(optimizer).__name__},"
    if not isinstance(optimizer, keras.Optimizer):
        raise UsageError(f"{subject} is not a Keras optimizer. Compile with one, {_OVERRIDE}.")
    if isinstance(optimizer, MultiOptimizer) or _holds_another(vars(optimizer)):
        raise UsageError(
            f"{subject} wraps other optimizers, whose state could not be saved. Compile with a "
            f"plain optimizer or a MultiOptimizer, {_OVERRIDE}."
        )
    keras_optimizer.refuse_step_options(optimizer, subject, but="global_clipnorm" * alone)
    if steps := int(optimizer.iterations.numpy()):
        raise UsageError(
            f"{subject} has already taken {steps:,} steps, and a run starts with no optimizer "
            f"state. Compile the model with a new optimizer, {_OVERRIDE}."
        )
    if not isinstance(rate_of(optimizer), float | LearningRateSchedule):
        raise UsageError(
            f"{subject} has a function as its rate. Give it a number or a LearningRateSchedule, "
            "or use --lr_schedule=FILE.py:NAME with a number."
        )
    for hook in ("scale_loss", "finalize_variable_values"):
        if getattr(type(optimizer), hook) is not getattr(keras.Optimizer, hook):
            raise UsageError(
                f"{subject} overrides `{hook}`, which the step never calls. Remove it, {_OVERRIDE}."
            )
    is_stock = type(optimizer) is getattr(keras.optimizers, type(optimizer).__name__, None)
    if not is_stock and keras_optimizer.couples(optimizer, variables):
        raise UsageError(
            f"{subject} updates a variable in a way that depends on the others, and here each has "
            "an optimizer of its own. Use --clip_norm for a global norm, and Task.groups for "
            "settings that differ by variable."
        )


def _holds_another(attributes: Mapping[str, Any]) -> bool:
    own = [value for name, value in attributes.items() if not name.startswith("_self_")]
    return any(isinstance(leaf, keras.Optimizer) for leaf in keras.tree.flatten(own))
