"""The learning rate that the flags ask for, in plain Python."""

import math
from typing import Any

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from trainer.base import user_code
from trainer.config import rules
from trainer.config.schema import Config


def users_object(config: Config, flag: str) -> Any:
    """What a flag of the form FILE.py:NAME stands for. None if it names a built-in."""
    value, passed = getattr(config, flag), rules.passed_object(config, flag)
    return user_code.load(value, flag) if passed is None and ":" in value else passed


class Rates:
    def __init__(self, config: Config, examples: int | None) -> None:
        self.done = 0  # steps
        self.updates = 0  # those of them that loss scaling did not skip
        self._config, self._steps = config, config.steps or 1
        self._own = users_object(config, "lr_schedule")
        self._warmup = config.warmup_steps or round((config.warmup_fraction or 0) * self._steps)
        self._interval = config.lr_decay_steps or math.ceil(self._steps / 3)
        if config.lr_decay_epochs and examples:
            steps = config.lr_decay_epochs * examples / config.batch_size
            self._interval = max(math.ceil(round(steps, 6)), 1)

    @property
    def is_steady(self) -> bool:
        return self._config.lr_schedule == "constant" and not self._warmup

    def now(self, compiled: float | LearningRateSchedule | None = None) -> float:
        """`compiled` is the rate of a compiled optimizer, which holds unless a flag is set."""
        peak = self._config.learning_rate
        if isinstance(self._own, LearningRateSchedule):
            peak = self._own
        elif compiled is not None and not rules.stated(self._config, "learning_rate"):
            peak = compiled
        warmed = min((self.done + 1) / self._warmup, 1) if self._warmup else 1
        if isinstance(peak, LearningRateSchedule):
            return float(peak(tf.constant(self.updates, tf.int64))) * warmed
        if self._own:
            return peak * float(self._own(step=self.done, steps=self._steps)) * warmed
        return peak * (warmed if self.done < self._warmup else self._share())

    def _share(self) -> float:
        config = self._config
        if config.lr_schedule == "step":
            return config.lr_decay_factor ** (self.done // self._interval)
        gone = (self.done - self._warmup) / (self._steps - self._warmup)
        left = {"constant": 1, "linear": 1 - gone, "cosine": math.cos(gone * math.pi / 2) ** 2}
        decay = max(round(config.lr_decay_fraction * self._steps), 1)
        left["wsd"] = 1 - max(self.done - (self._steps - decay), 0) / decay
        return config.lr_final + (1 - config.lr_final) * left[config.lr_schedule]
