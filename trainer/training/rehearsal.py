"""Tries a user's hooks before the first step, so that a slip in one does not show hours later.

`on_record` and callbacks are not called: what they write or send could not be taken back.
"""

import contextlib
import inspect
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from keras.callbacks import Callback

from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.errors import RunError, UsageError
from trainer.batching import Batched
from trainer.config import layers
from trainer.data import Examples, Split
from trainer.engine.loss.task_checks import overrides
from trainer.task import Task
from trainer.training import failures
from trainer.training.snapshot import Snapshot

_FIRST_ROWS = 12  # of a split, which every sample has
_BATCHES, _MOST_ROWS = 8, 1024  # as in evaluation's largest batch, so that its trace serves again
_OF_CALLBACKS = {
    **dict.fromkeys(("on_train_begin", "on_train_end"), ("logs",)),
    **dict.fromkeys(("on_epoch_begin", "on_epoch_end"), ("epoch", "logs")),
    **dict.fromkeys(("on_train_batch_begin", "on_train_batch_end"), ("batch", "logs")),
    **dict.fromkeys(("on_test_begin", "on_test_end"), ("logs",)),
    **dict.fromkeys(("on_test_batch_begin", "on_test_batch_end"), ("batch", "logs")),
}


def check_signatures(experiment: Experiment) -> None:
    _check_signature(experiment.task, "on_record", ("record",))
    for callback in experiment.callbacks:
        for hook, arguments in _OF_CALLBACKS.items():
            _check_signature(callback, hook, arguments)


def try_evaluation(experiment: Experiment) -> None:
    """Raises an error that any later evaluation would meet too, and warns of any other."""
    config, strategy, whole = experiment.config, experiment.strategy, experiment.held_out
    is_over = experiment.step == experiment.schedule.steps
    if not whole or is_over or config.eager or layers.is_ours(config.model):
        return
    rows = max(
        min(_BATCHES * config.batch_size, _MOST_ROWS),
        config.batch_size,
        config.eval_batch_size or 0,
        _FIRST_ROWS,
    )
    large = [name for name, s in whole.items() if len(s) > rows and not isinstance(s, Batched)]
    sample = whole | {name: _Sample(whole[name], rows) for name in large}
    if overrides(experiment.task, "summarize"):
        console.say("check    `summarize` is tried on a sample first; that result is dropped")
    # A sample may lack a class or an example that the hook counts on.
    for splits in (sample, whole) if large else (whole,):
        error, is_certain = _failure(experiment, splits)
        elsewhere = failures.of_another(strategy.exchange, error)
        if not error and not elsewhere:
            return
    if any(strategy.exchange(b"!" if is_certain and not elsewhere else b"")):
        raise error if error and not elsewhere else RunError(elsewhere or repr(error))
    told = elsewhere or "".join(traceback.format_exception(error)).rstrip()
    console.warn(
        f"An evaluation of the weights at the start fails:\n{told}\nTrained weights may pass, so "
        "the run goes on. If a later evaluation fails too, the run is saved first."
    )


def _failure(experiment: Experiment, splits: Mapping[str, Split]) -> tuple[Exception | None, bool]:
    """What an evaluation raised, and whether other weights would have it raise that too."""
    has_run = False
    with experiment.gathered(), _no_trace_left(experiment) as keep:

        def on_batch() -> None:
            nonlocal has_run
            if not has_run:
                keep()  # what tracing has set, as no later evaluation traces again
            has_run = True

        try:
            for name, split in splits.items():
                experiment.evaluator.evaluate(split, name, on_batch)
        except Exception as error:
            in_tracing = not has_run and not isinstance(error, tf.errors.OpError)
            is_too_large = isinstance(error, tf.errors.ResourceExhaustedError)
            return error, in_tracing or is_too_large or _is_a_slip(error, experiment)
    return None, False


def _is_a_slip(error: Exception, experiment: Experiment) -> bool:
    """A wrong name, as against a failure on such values as an untrained model gives."""
    may_be_set_later = bool(experiment.callbacks) or overrides(experiment.task, "on_record")
    if isinstance(error, AttributeError):
        is_of_module = inspect.ismodule(error.obj)
        return is_of_module or (error.obj is not None and not may_be_set_later)
    if isinstance(error, KeyError):
        return all(isinstance(key, str) for key in error.args) and not may_be_set_later
    return type(error) is NameError or isinstance(error, ImportError | UsageError)


@contextlib.contextmanager
def _no_trace_left(experiment: Experiment) -> Iterator[Callable[[], None]]:
    """Takes back what `summarize` does inside. Gives a function that keeps the changes so far."""
    task, roots, names = experiment.task, list[Any](), dict[str, Any]()
    function = getattr(task.summarize, "__func__", task.summarize)
    if overrides(task, "summarize"):
        roots = [vars(task), dict(experiment.network.variables), dict(experiment.loose.variables)]
        if inspect.isfunction(function):
            with contextlib.suppress(ValueError):  # a variable of an outer function is still unset
                outer = inspect.getclosurevars(function)
                names = dict(outer.globals)
                roots += [outer.nonlocals, outer.globals]
    python_state, numpy_state, before = random.getstate(), np.random.get_state(), Snapshot(*roots)

    def keep() -> None:
        nonlocal before
        before = Snapshot(*roots)

    try:
        yield keep
    finally:
        before.restore()
        getattr(function, "__globals__", {}).update(names)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _check_signature(owner: Task | Callback, hook: str, arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(getattr(owner, hook)).bind(*arguments)
    except ValueError:  # a built-in function may have no signature
        pass
    except TypeError as error:
        raise UsageError(
            f"{type(owner).__name__}.{hook} is called with ({', '.join(arguments)}), and cannot "
            f"take that: {error}. Give it these arguments."
        ) from None


class _Sample(Split):
    """The first rows, by which evaluation learns about the loss, and others spread evenly."""

    def __init__(self, split: Split, size: int) -> None:
        spread = np.linspace(_FIRST_ROWS, len(split) - 1, size - _FIRST_ROWS).astype(np.int64)
        self._split, self._rows = split, np.concatenate([np.arange(_FIRST_ROWS), spread])

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: np.ndarray) -> Examples:
        return self._split.take(self._rows[rows])
