"""Turns the flags for a run's length and learning rate into numbers of steps."""

import math

from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.engine.schedule import Schedule


def schedule_of(config: Config, examples: int | None) -> Schedule:
    """`examples` is the size of the training split, or None for generated data."""

    def in_steps(epochs: float, instead: str) -> int:
        if examples is None:
            raise UsageError(f"A generator has no epochs. Give --{instead}.")
        return max(math.ceil(round(epochs * examples / config.batch_size, 6)), 1)

    steps = config.steps or in_steps(config.epochs or 1, "steps")
    warmup = config.warmup_steps or round((config.warmup_fraction or 0) * steps)
    decay_steps = config.lr_decay_steps or math.ceil(steps / 3)
    if config.lr_decay_epochs:
        decay_steps = in_steps(config.lr_decay_epochs, "lr_decay_steps")
    return Schedule(
        steps,
        config.lr_schedule,
        config.learning_rate,
        warmup,
        config.lr_final,
        decay_steps,
        config.lr_decay_factor,
    )
