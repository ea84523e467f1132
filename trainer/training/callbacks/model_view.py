"""What a callback has as `self.model`: the task's model, with the run's optimizer and its stop."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.base.errors import UsageError


@dataclass(frozen=True)
class RunRate:
    """The run's learning rate, as it is read and set between steps."""

    read: Callable[[], float]
    why_fixed: str  # with the remedy; empty if it can be set
    # Gives the variables that hold it, each with its share of the rate.
    peaks: Callable[[], Sequence[tuple[tf.Variable, float]]] = tuple

    def check_settable(self, subject: str) -> None:
        if self.why_fixed:
            raise UsageError(f"{subject} sets the learning rate, and {self.why_fixed}.")

    def set(self, rate: float) -> None:
        for variable, share in self.peaks():
            with tf.device(variable.device):
                variable.assign(rate * share)


class OptimizerView:
    """The step has an optimizer for each weight and copy. This stands for all of them."""

    def __init__(
        self, updates: Callable[[], tf.Tensor], config: Mapping[str, Any], own: Any = None
    ) -> None:
        """`own` is the optimizer that a model's `train_step` uses, whose state is the run's."""
        with tf.device(HOST):
            rate = keras.Variable(np.zeros(()), dtype="float64", trainable=False, name="rate")
        vars(self).update(learning_rate=rate, _updates=updates, _config=config, _own=own)

    @property
    def iterations(self) -> tf.Tensor:
        return self._updates()

    def get_config(self) -> dict[str, Any]:
        return {**self._config, "learning_rate": float(self.learning_rate.numpy())}

    def __getattr__(self, name: str) -> Any:
        if self._own is not None:
            return getattr(self._own, name)
        if name in self._config:
            return self._config[name]
        raise AttributeError(
            f"A callback's `model.optimizer` has `iterations` and its settings, and no {name!r}."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "learning_rate":
            raise UsageError(
                f"A callback sets the optimizer's `{name}`, which the step would not see. Only "
                "`learning_rate` can change during a run."
            )
        if callable(value):
            raise UsageError(
                "A callback sets the learning rate to a schedule. Give that as --lr_schedule."
            )
        self.learning_rate.assign(float(value))


class ModelView:
    stop_training: bool
    optimizer: OptimizerView
    wants_new_step: bool

    def __init__(
        self,
        model: keras.Layer,
        optimizer: OptimizerView,
        saving: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """The model is saved inside `saving`."""
        vars(self).update(_model=model, _saving=saving, optimizer=optimizer)
        vars(self).update(stop_training=False, history=None)
        self.wants_new_step = False
        if isinstance(model, keras.Model):
            model.jit_compile = (
                False  # under XLA, `predict` could not read another device's weights
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance`, and so `keras.models.clone_model`, takes it for the model."""
        return type(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        with self._saving():
            self._model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._saving():
            self._model.save_weights(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        self.wants_new_step |= force

    def __getattr__(self, name: str) -> Any:
        if name in ("compile", "fit", "train_on_batch"):
            raise UsageError(
                f"A callback uses `model.{name}`, and the run's step is already built. For "
                "another stage of training, start another run with --init_from, or use trainer.fit."
            )
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizer":
            raise UsageError(
                "A callback replaces `model.optimizer`, which the step would not see. For another "
                "stage of training, start another run with --init_from."
            )
        if name == "train_function":
            self.wants_new_step = True
        elif name in ("stop_training", "history", "wants_new_step"):
            vars(self)[name] = value
        else:
            setattr(self._model, name, value)


def check_rate(rate: float) -> None:
    if not 0 <= rate < math.inf:
        raise UsageError(
            f"A callback set the learning rate to {rate}. It must be a finite number, at least 0."
        )
