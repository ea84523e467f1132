"""Turns the flags for a run's length and learning rate, and a user's schedule, into ours."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from trainer.base import user_code
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import Config
from trainer.engine.optim.learning_rates import Rate, RateSchedule

_LONGEST_TABLE = 2**20  # of a function's shares; a longer run holds each for a few steps
_CHECKED_STEPS = 50  # of a Keras schedule


def schedule_of(config: Config, examples: int | None, offset: int = 0) -> RateSchedule:
    """`examples` is the size of the training split, or None for generated data.

    `offset` is as in `InputPlan`.
    """

    def in_steps(epochs: float, instead: str, read: int = 0) -> int:
        if examples is None:
            raise UsageError(f"A generator or an endless pipeline has no epochs. Give --{instead}.")
        return max(math.ceil(round((epochs * examples - read) / config.batch_size, 6)), 1)

    steps = config.steps or in_steps(config.epochs or 1, "steps", offset)
    warmup = config.warmup_steps or round((config.warmup_fraction or 0) * steps)
    decay_steps = config.lr_decay_steps or math.ceil(steps / 3)
    if config.lr_schedule == "wsd":
        decay_steps = max(round(config.lr_decay_fraction * steps), 1)
    if config.lr_decay_epochs:
        decay_steps = in_steps(config.lr_decay_epochs, "lr_decay_steps")
    return RateSchedule(
        steps,
        config.lr_schedule,
        config.learning_rate,
        warmup,
        config.lr_final,
        decay_steps,
        config.lr_decay_factor,
    )


def with_own(config: Config, schedule: RateSchedule) -> RateSchedule:
    """`schedule` with the user's --lr_schedule, if that is not a built-in one."""
    if ":" not in config.lr_schedule:
        return schedule
    subject = f"--lr_schedule={config.lr_schedule}"
    own = rules.passed_object(config, "lr_schedule")
    own = user_code.load(config.lr_schedule, "lr_schedule") if own is None else own
    if isinstance(own, LearningRateSchedule):
        rules.refuse_if_given(config, "learning_rate", "a Keras schedule gives the rate itself")
        return dataclasses.replace(schedule, own=traced(own, schedule.steps, subject))
    return dataclasses.replace(schedule, shape=_tabulated(own, schedule.steps, subject))


def beside_compiled(
    config: Config, schedule: RateSchedule, rates: Sequence[float | LearningRateSchedule]
) -> tuple[RateSchedule, list[float], list[Rate | None]]:
    """The run's schedule, and for each compiled rate its share of that, or else its own."""
    schedule, steps = with_own(config, schedule), schedule.steps
    stated = [name for name in ("learning_rate", "lr_schedule") if rules.stated(config, name)]
    numbers = [rate for rate in rates if isinstance(rate, float)]
    shares, subject = [1.0] * len(rates), "The compiled optimizer's schedule"
    nothing: list[Rate | None] = [None] * len(rates)
    if len(rates) > 1:
        idle = [name for name in stated if name == "learning_rate" or schedule.own]
        if len(numbers) < len(rates):
            idle = stated + ["warmup_steps"] * bool(schedule.warmup)
        if idle:
            raise UsageError(
                f"--{idle[0]} cannot set the several rates of the compiled MultiOptimizer. "
                "Set them there, or override it with --optimizer."
            )
    if schedule.own:
        return schedule, shares, nothing
    if len(numbers) == len(rates):
        if "learning_rate" in stated:
            return schedule, shares, nothing
        peak = max(numbers)
        shares = [rate / peak for rate in numbers] if peak else shares
        return dataclasses.replace(schedule, peak=peak), shares, nothing
    if len(stated) == 2:
        return schedule, shares, nothing
    if stated:
        raise UsageError(
            f"--{stated[0]} alone cannot change the compiled optimizer's schedule. Give both "
            "--learning_rate and --lr_schedule to replace it, or neither to keep it."
        )
    own = [traced(_as_schedule(rate), steps, subject) for rate in rates]
    return dataclasses.replace(schedule, own=own[0]), shares, [None, *own[1:]]


def traced(schedule: Callable[..., Any], steps: int, subject: str) -> Rate:
    """A Keras schedule as a graph. It is tried across the run."""

    @tf.function(input_signature=[tf.TensorSpec((), tf.int64)])
    def rate(step: tf.Tensor) -> tf.Tensor:
        return tf.cast(schedule(step), tf.float64)

    for step in np.unique(np.linspace(0, steps - 1, _CHECKED_STEPS).astype(np.int64)):
        _checked(rate(step).numpy(), step, subject)
    return lambda step: rate(step)


def samples(schedule: RateSchedule) -> str:
    """Enough of a user's schedule to tell that a resume was given another."""
    plain = dataclasses.replace(schedule, warmup=0)
    steps = [0, 3, 30, 300, 3000, 30000]
    if schedule.shape:
        steps = [schedule.steps * eighth // 8 for eighth in range(8)]
    with tf.device(HOST):
        return ",".join(f"{float(plain.rate(step)):.3g}" for step in steps)


def _as_schedule(rate: Any) -> Callable[..., Any]:
    return rate if callable(rate) else lambda step: np.float64(rate)


def _tabulated(function: Callable[..., Any], steps: int, subject: str) -> Rate:
    """Calls it for every step now, so that it may be any Python, and a bad value is told early."""
    try:
        inspect.signature(function).bind(step=0, steps=steps)
    except (TypeError, ValueError):
        raise UsageError(
            f"{subject} must be a function of `step` and `steps` that returns a share of "
            "--learning_rate, or an instance of a Keras LearningRateSchedule."
        ) from None
    stride = math.ceil(steps / _LONGEST_TABLE)
    table = np.array(
        [_checked(function(step=n, steps=steps), n, subject) for n in range(0, steps, stride)]
    )
    return lambda step: tf.gather(table, tf.minimum(step // stride, len(table) - 1))


def _checked(value: Any, step: int, subject: str) -> float:
    try:
        number = math.nan if isinstance(value, str) or np.ndim(value) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(
            f"{subject} gives {value} for step={step}. It must give one finite number, at least 0."
        )
    return number
