"""Reads a task's Keras callbacks, and refuses those whose work the trainer does itself."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from trainer.base.errors import UsageError
from trainer.task import Task

SUPPORTED = (
    *("Callback", "CSVLogger", "EarlyStopping", "History", "LambdaCallback"),
    *("LearningRateScheduler", "ReduceLROnPlateau", "RemoteMonitor", "TerminateOnNaN"),
)
_INSTEAD = {
    "BackupAndRestore": "Train again with the same --run_dir, which resumes the run.",
    "CallbackList": "Give its callbacks in a plain list.",
    "ModelCheckpoint": "Use --checkpoint_every, --keep_checkpoints and --best_metric.",
    "OrbaxCheckpoint": "Use --checkpoint_every, --keep_checkpoints and --best_metric.",
    "ProgbarLogger": "Drop it: a run shows its progress, and --log_every sets how often.",
    "SwapEMAWeights": "Use --ema, whose average is what evaluations see.",
    "TensorBoard": "Use --tensorboard, and --trace_steps for a profile.",
}
_OF_BATCHES = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_OF_EVALUATION = ("on_test_begin", "on_test_end", "on_test_batch_begin", "on_test_batch_end")


def declared(task: Task, given: Sequence[Callback] = ()) -> list[Callback]:
    """The task's callbacks, and then those that were `given` to `train`."""
    hook: Any = task.callbacks
    if not callable(hook):  # an attribute of the task's own, unless it holds what the hook would
        hook = [each for each in keras.tree.flatten(hook) if isinstance(each, Callback)].copy
    found = [*_listed(hook(), "The task's `callbacks`"), *_listed(given, "`callbacks`")]
    for callback in found:
        _check(callback)
    # The step ends a run at the first loss that is not finite, with no call for each step.
    return [each for each in found if type(each) is not keras.callbacks.TerminateOnNaN]


def has_hook(callback: Callback, *names: str) -> bool:
    """Whether it overrides any of these methods."""
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
        for name in names
    )


def has_batch_hook(callback: Callback) -> bool:
    """Whether it has a hook that is called for each training batch."""
    return has_hook(callback, *_OF_BATCHES)


def _listed(callbacks: Any, subject: str) -> Sequence[Callback]:
    is_list = isinstance(callbacks, list | tuple)
    if not is_list or not all(isinstance(each, Callback) for each in callbacks):
        raise UsageError(
            f"{subject} gave {callbacks!r}. Give a list of instances of keras.callbacks.Callback."
        )
    return callbacks


def _check(callback: Callback) -> None:
    for kind in type(callback).__mro__:
        name = kind.__name__
        if kind is getattr(keras.callbacks, name, None) and name not in SUPPORTED:
            instead = _INSTEAD.get(name, "Write a subclass of keras.callbacks.Callback.")
            raise UsageError(f"keras.callbacks.{name} does not work here. {instead}")
    for hook in _OF_EVALUATION:
        if has_hook(callback, hook):
            raise UsageError(
                f"The callback {type(callback).__name__} has `{hook}`, which an evaluation never "
                "calls. Read the val_ entries of `logs` in `on_epoch_end`, or use `Task.summarize`."
            )
