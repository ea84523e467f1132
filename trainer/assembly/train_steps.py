"""Sets up a run whose step is the model's own `train_step`, with that step's own optimizers."""

import contextlib
from collections.abc import Sequence

import keras
import tensorflow as tf

from trainer.assembly.optimizing import Optimization
from trainer.base import patches
from trainer.base.errors import UsageError
from trainer.config import rules, values
from trainer.config.flag import Trait, having
from trainer.config.rules import COMPILED
from trainer.config.schema import FLAGS, Config
from trainer.data import DataSpec, Examples
from trainer.engine.loss import model_steps, task_batch
from trainer.engine.model import eager_mode, pure_optimizers
from trainer.engine.optim import compiled_optimizer
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.task import Task

_OF_COMPILE = having(FLAGS, Trait.COMPILE)
_OF_OUR_UPDATE = (
    *_OF_COMPILE,
    *("adam_beta_1", "adam_beta_2", "adam_epsilon", "warmup_steps", "warmup_fraction"),
    *("ema", "label_smoothing", "loss_scale", "norms_by_layer"),
)


def build(task: Task, spec: DataSpec, sample: Examples, eagerly: bool) -> list[keras.Optimizer]:
    """Makes the variables that a first `train_step` would, and gives the optimizers that it uses.

    No variable changes.
    """

    rows = task_batch.numbered(sample)

    def step() -> None:
        batch = task_batch.to_batch(task, spec, rows, seed=0, training=True).batch
        model_steps.call(task, model_steps.data_of(task, spec, batch, {}), training=True)

    with pure_optimizers.only_built() as used, contextlib.ExitStack() as stack:
        if eagerly:
            stack.enter_context(eager_mode.untraced())
            stack.enter_context(patches.VARIABLE_ASSIGN.replaced(lambda variable, value: None))
            step()
        else:
            tf.function(step, autograph=False).get_concrete_function()
    return used


def optimization(
    config: Config, optimizers: Sequence[keras.Optimizer], schedule: RateSchedule
) -> Optimization:
    """It has no rules, and refuses the flags that would make some."""
    for name in _OF_OUR_UPDATE:
        value = getattr(config, name)
        # A run's own flags.cfg has the defaults of some.
        is_set = rules.stated(config, name) if name in _OF_COMPILE else value != FLAGS[name].default
        if is_set and value != COMPILED:
            raise UsageError(
                f"--{name}={values.spell(value)} ({rules.origin(config, name)}) would have no "
                "effect: the model's `train_step` makes the update, with its own optimizers. Set "
                "it there, or in `compile`."
            )
    settings = " and ".join(map(compiled_optimizer.in_words, optimizers)) or "no optimizer"
    flags = dict.fromkeys(_OF_COMPILE) | {"optimizer": COMPILED}
    words = f"the model's train_step, with {settings}"
    return Optimization({}, schedule, 0.0, words, flags, compiled=settings)
