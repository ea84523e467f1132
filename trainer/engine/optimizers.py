"""Update rules. Each changes a weight and its named slots in place, given the summed gradient.

The built-in ones are plain functions that take a sparse gradient too, with its rows merged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from trainer.base import internals
from trainer.base.errors import UsageError
from trainer.base.gradients import Gradient
from trainer.engine.state import OWN_COUNT, Copies, new_variable

Slots = Mapping[str, tf.Variable]
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
# Options of a Keras optimizer that do the step's own work, and the flags that replace them.
_TAKEN_OVER = {
    "global_clipnorm": "--clip_norm",
    "use_ema": "--ema",
    "gradient_accumulation_steps": "--grad_accum",
    "loss_scale_factor": "--precision=mixed_float16",
    "inner_optimizer": "--precision=mixed_float16",
}


class Pace(NamedTuple):
    """Both are in the type of the weights."""

    rate: tf.Tensor
    count: tf.Tensor  # of the updates, with this one


Apply = Callable[[tf.Variable, Slots, Gradient], None]


class Optimizer(Protocol):
    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        """The state for a weight, with a copy beside each of the weight's."""

    def at(self, pace: Pace) -> Apply:
        """This step's update. It serves all weights of one type and rate."""


@dataclass(frozen=True)
class Momentum:
    """SGD whose velocity leaves out the rate. Keras's holds it, which differs under a schedule."""

    momentum: float = 0.0
    nesterov: bool = False

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        return _zeros(["velocity"] if self.momentum else [], copies)

    def at(self, pace: Pace) -> Apply:
        momentum = tf.constant(self.momentum, pace.rate.dtype)

        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            if isinstance(gradient, tf.IndexedSlices):
                weight.scatter_sub(tf.IndexedSlices(pace.rate * gradient.values, gradient.indices))
            elif not self.momentum:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=pace.rate, delta=gradient
                )
            else:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight.handle,
                    accum=slots["velocity"].handle,
                    lr=pace.rate,
                    grad=gradient,
                    momentum=momentum,
                    use_nesterov=self.nesterov,
                )

        return apply


@dataclass(frozen=True)
class Adam:
    """Keras's form of Adam, in one kernel. A sparse gradient moves only its own rows' state."""

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        return _zeros(["mean", "square"], copies)

    def at(self, pace: Pace) -> Apply:
        beta_1, beta_2, epsilon = (
            tf.constant(value, pace.rate.dtype) for value in (_BETA_1, _BETA_2, _EPSILON)
        )
        power_1, power_2 = beta_1**pace.count, beta_2**pace.count

        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            if not isinstance(gradient, tf.IndexedSlices):
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=slots["mean"].handle,
                    v=slots["square"].handle,
                    beta1_power=power_1,
                    beta2_power=power_2,
                    lr=pace.rate,
                    beta1=beta_1,
                    beta2=beta_2,
                    epsilon=epsilon,
                    grad=gradient,
                )
                return
            rows, values = gradient.indices, gradient.values
            mean = beta_1 * tf.gather(slots["mean"], rows) + (1 - beta_1) * values
            square = beta_2 * tf.gather(slots["square"], rows) + (1 - beta_2) * values * values
            slots["mean"].scatter_update(tf.IndexedSlices(mean, rows))
            slots["square"].scatter_update(tf.IndexedSlices(square, rows))
            rate = pace.rate * (tf.sqrt(1 - power_2) / (1 - power_1))
            weight.scatter_sub(tf.IndexedSlices(rate * mean / (tf.sqrt(square) + epsilon), rows))

        return apply


class KerasOptimizer:
    """A user's optimizer. One is made for each copy of each weight, and holds its own slots.

    So those live beside the weight and have the same keys anywhere, and no Keras optimizer runs in
    a replica context, where it would sum the gradients a second time.
    """

    def __init__(self, make: Callable[..., Any], first_rate: float) -> None:
        self._make, self._rate = make, first_rate
        self._made: dict[int, tuple[keras.Optimizer, keras.Variable]] = {}  # by the copy's id

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        slots: dict[str, Copies] = {}
        for copy in copies:
            twin = internals.twin(variable, copy)
            with tf.device(copy.device):
                optimizer = self._make(learning_rate=lambda: tf.cast(self._rate, variable.dtype))
                _check(optimizer, path)
                optimizer.build([twin])
            self._made[id(copy)] = optimizer, twin
            for number, slot in enumerate(optimizer.variables):
                name = f"{number}_{slot.name}" if number else OWN_COUNT
                slots.setdefault(name, []).append(slot.value)
        return slots

    def at(self, pace: Pace) -> Apply:
        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            optimizer, twin = self._made[id(weight)]
            self._rate = pace.rate
            optimizer.apply([gradient], [twin])

        return apply


def _zeros(names: Sequence[str], copies: Copies) -> dict[str, Copies]:
    def beside(copy: tf.Variable, name: str) -> tf.Variable:
        with tf.device(copy.device):
            return new_variable(tf.zeros(copy.shape, copy.dtype), copy.device, name)

    return {name: [beside(copy, name) for copy in copies] for name in names}


def _check(optimizer: Any, path: str) -> None:
    if not isinstance(optimizer, keras.Optimizer):
        raise UsageError(
            f"The optimizer of {path} is a {type(optimizer).__name__}. Return a Keras optimizer."
        )
    if isinstance(optimizer.learning_rate, keras.Variable):
        raise UsageError(
            f"The optimizer of {path} has a fixed rate, so --learning_rate and its schedule would "
            "have no effect. Pass `learning_rate` on to it, and scale it with "
            "Group(rate_scale=...)."
        )
    for option, instead in _TAKEN_OVER.items():
        if getattr(optimizer, option, None):
            raise UsageError(
                f"The optimizer of {path} sets `{option}`, which the step does for all variables "
                f"at once. Use {instead}."
            )
