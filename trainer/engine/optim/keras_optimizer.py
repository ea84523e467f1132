"""Runs a user's Keras optimizer as an update rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import device_names, internals, optimizer_internals
from trainer.base.errors import UsageError
from trainer.base.gradients import Gradient
from trainer.engine.optim.optimizers import Apply, Slots, StepParams
from trainer.engine.state import OWN_COUNT, Copies

# Options of a Keras optimizer that do the step's own work, and the flags that replace them.
_TAKEN_OVER = {
    "global_clipnorm": "--clip_norm",
    "use_ema": "--ema",
    "gradient_accumulation_steps": "--grad_accum, with a --batch_size as many times larger",
    "loss_scale_factor": "--precision=mixed_float16",
    "inner_optimizer": "--precision=mixed_float16",
}
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Lion", "RMSprop", "SGD")


class KerasOptimizer:
    """One is made for each copy of each weight, and holds its own slots.

    So those live beside the weight and have the same keys anywhere, and no Keras optimizer runs in
    a replica context, where it would sum the gradients a second time.
    """

    def __init__(self, make: Callable[..., Any], first_rate: float) -> None:
        self._make, self._rate = make, first_rate
        self._made: dict[int, tuple[keras.Optimizer, keras.Variable]] = {}  # by the copy's id

    @functools.cached_property
    def is_elementwise(self) -> bool:
        made = self._make(learning_rate=lambda: tf.constant(self._rate))
        is_known = any(type(made) is getattr(keras.optimizers, name) for name in _ELEMENTWISE)
        return is_known and not made.clipnorm

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        states = []
        for copy in copies:
            twin = internals.twin(variable, copy)
            with tf.device(copy.device), tf.variable_creator_scope(_beside(copy)):
                optimizer = self._make(learning_rate=lambda: tf.cast(self._rate, variable.dtype))
                optimizer.build([twin])
            self._made[id(copy)] = optimizer, twin
            states.append(optimizer.variables)
        # Paired by position, as an automatic name, such as Nadam has, differs from copy to copy.
        return {
            f"{number}_{same[0].name}" if number else OWN_COUNT: [slot.value for slot in same]
            for number, same in enumerate(zip(*states, strict=True))
        }

    def made_for(self, copy: tf.Variable) -> keras.Optimizer:
        return self._made[id(copy)][0]

    def at(self, params: StepParams) -> Apply:
        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            optimizer, twin = self._made[id(weight)]
            self._rate = params.rate
            optimizer.apply_gradients([(gradient, twin)])

        return apply


def _beside(weight: tf.Variable) -> Callable[..., tf.Variable]:
    """Makes a weight's state. A GPU holds no int32 variable, such as Adafactor's placeholders."""

    def create(make: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        is_int32 = arguments["dtype"] is not None and tf.as_dtype(arguments["dtype"]) == tf.int32
        on_host = is_int32 and device_names.kind(weight.device) == "GPU"
        with tf.device(device_names.HOST if on_host else weight.device):
            return make(**arguments)

    return create


def refuse_step_options(optimizer: keras.Optimizer, subject: str, but: str = "") -> None:
    """`subject` names the optimizer in a message. The option `but` is allowed."""
    for option, instead in _TAKEN_OVER.items():
        if option != but and getattr(optimizer, option, None):
            raise UsageError(
                f"{subject} sets `{option}`, which the step does for all variables at once. "
                f"Remove it, and use {instead}."
            )


def is_decoupled(optimizer: keras.Optimizer) -> bool:
    """Whether it has a decay of its own, which Keras applies to the weight and not the gradient."""
    by_name = isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW)
    return by_name or optimizer.weight_decay is not None


def change_decay(optimizer: keras.Optimizer, change: Callable[[float], float]) -> keras.Optimizer:
    """`change` gives the new decay from the old. Keras's Muon has two."""
    for name in ("weight_decay", "adam_weight_decay"):
        if hasattr(optimizer, name):
            setattr(optimizer, name, change(getattr(optimizer, name) or 0.0))
    return optimizer


def couples(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> bool:
    """Whether one variable's update depends on the others, as tried on copies of a few."""
    few = sorted(variables, key=lambda variable: variable.shape.num_elements())[:4]

    def trained(together: bool) -> np.ndarray:
        twins = [internals.twin(variable, tf.Variable(variable.numpy())) for variable in few]
        for part in [range(len(few))] if together else [[n] for n in range(len(few))]:
            made = optimizer_internals.unbuilt_copy(optimizer, lambda: tf.constant(0.1))
            for step in range(2):
                made.apply_gradients([(_noise(twins[n], step, n), twins[n]) for n in part])
        return np.concatenate([twin.numpy().ravel() for twin in twins])

    joint = trained(together=True)
    if np.allclose(joint, trained(together=False), rtol=1e-5, atol=1e-6, equal_nan=True):
        return False
    return np.array_equal(joint, trained(together=True))  # or it draws noise, and cannot be judged


def _noise(like: keras.Variable, *seed: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(seed).normal(0, 10, tuple(like.shape)), like.dtype)
