"""Update rules. Each changes a weight and its named slots in place, given the summed gradient.

The built-in ones are plain functions that take a sparse gradient too, with its rows merged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import keras
import tensorflow as tf

from trainer.base import blanks
from trainer.base.gradients import Gradient
from trainer.engine.state import Copies, new_variable

Slots = Mapping[str, tf.Variable]


class StepParams(NamedTuple):
    """Both are in the type of the weights."""

    rate: tf.Tensor
    count: tf.Tensor  # of the updates, with this one


Apply = Callable[[tf.Variable, Slots, Gradient], None]


class Optimizer(Protocol):
    @property
    def is_elementwise(self) -> bool:
        """Whether some of a weight's rows can be updated apart from the others."""

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        """The state for a weight, with a copy beside each of the weight's."""

    def at(self, params: StepParams) -> Apply:
        """This step's update. It serves all weights of one type and rate."""


@dataclass(frozen=True)
class Momentum:
    """SGD whose velocity leaves out the rate. Keras's holds it, which differs under a schedule."""

    momentum: float = 0.0
    nesterov: bool = False
    is_elementwise = True

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        return zero_slots(["velocity"] if self.momentum else [], copies)

    def at(self, params: StepParams) -> Apply:
        momentum = tf.constant(self.momentum, params.rate.dtype)

        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            if isinstance(gradient, tf.IndexedSlices):
                weight.scatter_sub(
                    tf.IndexedSlices(params.rate * gradient.values, gradient.indices)
                )
            elif not self.momentum:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=params.rate, delta=gradient
                )
            else:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight.handle,
                    accum=slots["velocity"].handle,
                    lr=params.rate,
                    grad=gradient,
                    momentum=momentum,
                    use_nesterov=self.nesterov,
                )

        return apply


@dataclass(frozen=True)
class Adam:
    """Keras's form of Adam, in one kernel. A sparse gradient moves only its own rows' state."""

    beta_1: float
    beta_2: float
    epsilon: float
    is_elementwise = True

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        return zero_slots(["mean", "square"], copies)

    def at(self, params: StepParams) -> Apply:
        beta_1, beta_2, epsilon = (
            tf.constant(value, params.rate.dtype)
            for value in (self.beta_1, self.beta_2, self.epsilon)
        )
        power_1, power_2 = beta_1**params.count, beta_2**params.count

        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            if not isinstance(gradient, tf.IndexedSlices):
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=slots["mean"].handle,
                    v=slots["square"].handle,
                    beta1_power=power_1,
                    beta2_power=power_2,
                    lr=params.rate,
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
            rate = params.rate * (tf.sqrt(1 - power_2) / (1 - power_1))
            weight.scatter_sub(tf.IndexedSlices(rate * mean / (tf.sqrt(square) + epsilon), rows))

        return apply


def zero_slots(names: Sequence[str], copies: Copies) -> dict[str, Copies]:
    def beside(copy: tf.Variable, name: str) -> tf.Variable:
        with tf.device(copy.device):
            return new_variable(blanks.zeros(tuple(copy.shape), copy.dtype), copy.device, name)

    return {name: [beside(copy, name) for copy in copies] for name in names}
