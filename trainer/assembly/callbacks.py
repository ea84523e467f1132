"""Reads a task's Keras callbacks, and leaves out those whose work the run does itself."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from trainer.base import fit_internals
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.engine.loss import model_steps
from trainer.task import Task

_OF_BATCHES = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def declared(task: Task, given: Sequence[Callback], config: Config) -> list[Callback]:
    """The task's callbacks, and then those that were `given` to `train`."""
    hook: Any = task.callbacks
    if not callable(hook):  # an attribute of the task's own, unless it holds what the hook would
        hook = [each for each in keras.tree.flatten(hook) if isinstance(each, Callback)].copy
    found = [*_listed(hook(), "The task's `callbacks`"), *_listed(given, "`callbacks`")]
    return [each for each in found if _is_needed(each, task, config)]


def has_hook(callback: Callback, *names: str) -> bool:
    """Whether it overrides any of these methods."""
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
        for name in names
    )


def has_batch_hook(callback: Callback) -> bool:
    """Whether it has work to do for each training batch."""
    kinds = keras.callbacks
    if type(callback) in (kinds.ModelCheckpoint, kinds.BackupAndRestore):
        return callback.save_freq != "epoch"
    if type(callback) is kinds.TensorBoard:
        return callback.update_freq != "epoch" or fit_internals.profiles(callback)
    return has_hook(callback, *_OF_BATCHES)


def _listed(callbacks: Any, subject: str) -> list[Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    is_list = isinstance(callbacks, list | tuple)
    if not is_list or not all(isinstance(each, Callback) for each in callbacks):
        raise UsageError(
            f"{subject} gave {callbacks!r}. Give a list of instances of keras.callbacks.Callback."
        )
    is_nested = keras.callbacks.CallbackList
    return [
        each
        for given in callbacks
        for each in (_listed(given, subject) if isinstance(given, is_nested) else [given])
    ]


def _is_needed(callback: Callback, task: Task, config: Config) -> bool:
    """False where the run does its work itself."""
    kinds, name = keras.callbacks, type(callback).__name__
    if isinstance(callback, kinds.ModelCheckpoint) and not isinstance(task.model, keras.Model):
        raise UsageError(f"{name} saves a Keras model, and the task's is a layer. Use keras.Model.")
    if isinstance(callback, kinds.BackupAndRestore):
        if not config.run_dir or type(callback) is not kinds.BackupAndRestore:
            raise UsageError(
                f"{name} would restore the weights and not the run. Give --run_dir and the stock "
                "callback or none, as a run resumes from its own folder."
            )
        return False
    if isinstance(callback, kinds.SwapEMAWeights) and not model_steps.is_used(task, training=True):
        if not config.ema or callback.swap_on_epoch:
            raise UsageError(
                f"{name} needs the optimizer's average, which here is that of --ema. Give that "
                "flag, and no swap_on_epoch: evaluation and `export` use the average."
            )
        return False
    # The step ends a run at the first loss that is not finite, and the run shows its own progress.
    return type(callback) not in (kinds.TerminateOnNaN, kinds.ProgbarLogger)
