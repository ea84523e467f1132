"""Calls the callbacks' hooks. They run on the chief, which tells the others what they changed."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from trainer.assembly.callbacks import has_hook
from trainer.base import console, internals
from trainer.engine.evaluation_programs import BatchHooks
from trainer.engine.model.live_optimizer import LiveOptimizer
from trainer.run_folder import checkpoint_keys
from trainer.training import snapshot
from trainer.training.callbacks import csv_files, encoding, monitors
from trainer.training.callbacks.attributes import Attributes
from trainer.training.callbacks.epochs import EpochMetrics, Epochs
from trainer.training.callbacks.layer_settings import LayerSettings
from trainer.training.callbacks.model_view import ModelView, RunRate, check_rate
from trainer.training.callbacks.variables import Values, Variables
from trainer.training.summary import Figures, numbers_in

_OF_TESTING = ("on_test_begin", "on_test_end", "on_test_batch_begin", "on_test_batch_end")


@dataclass
class Callbacks:
    """Every worker calls these methods at the same steps."""

    callbacks: Sequence[Callback]
    model: ModelView
    rate: RunRate
    variables: Variables
    epochs: Epochs
    metrics: EpochMetrics
    last: int  # the schedule's last step
    has_held_out: bool
    evaluates: bool  # at the end of each epoch
    each_step: bool  # whether any has a hook for batches
    worker: int
    workers: int
    exchange: Callable[[bytes], list[bytes]]
    gathered: Callable[[], contextlib.AbstractContextManager[None]]  # in which weights are whole
    settings: LayerSettings
    is_eager: bool
    awaits_writer: bool  # whether the step calls `tf.summary`, and was traced with no writer
    live: LiveOptimizer | None = None  # which a callback may hold, and set the rate of

    def __post_init__(self) -> None:
        self._here = () if self.worker else self.callbacks
        self._attributes: list[Attributes] = []
        self._logs: dict[str, Any] = {}  # of the last epoch
        self._before_end: dict[str, np.ndarray] | None = None
        self._begins_epochs = any(has_hook(each, "on_epoch_begin") for each in self.callbacks)
        self._has_stepped = False
        self.added: dict[str, float] = {}  # to the last epoch's logs, by the callbacks
        self.added_at: int | None = None  # the step with which that ended
        self._was_cut = False  # whether a hook failed, and what it had done was not taken back

    @property
    def stopped(self) -> bool:
        return bool(self.model.stop_training)

    def begin(self, saved: Mapping[str, Any] | None) -> None:
        """`saved` is what `values` gave. It takes the place of all that `on_train_begin` sets."""
        epochs, steps = self.epochs.ended_by(self.last - 1) + 1, math.ceil(self.epochs.steps)
        marks = saved["files"] if saved else [None] * len(self.callbacks)
        kept = (
            self.model.weights,
            *self.variables.weights.values(),
            self.live.parts if self.live else (),
        )
        of_run = {id(each) for own in kept for each in own}
        self._attributes = [Attributes(callback, of_run) for callback in self._here]
        with self._shared():
            weights = self.variables.values() if saved else {}
            for callback, mark in zip(self._here, marks, strict=False):
                callback.set_model(self.model)
                callback.set_params({"verbose": 0, "epochs": epochs, "steps": steps})
                with csv_files.continued(callback, mark):
                    callback.on_train_begin({})
            if saved:
                for attributes, own in zip(self._attributes, saved["attributes"], strict=False):
                    attributes.restore(own)
                loose = saved["variables"].items()
                fitting = {n: v for n, v in loose if n in weights and v.shape == weights[n].shape}
                self.variables.assign(weights | fitting)
                self.metrics.restore(saved["metrics"])
                self.model.optimizer.learning_rate = self.rate.read()
                self.model.stop_training, self._logs = saved["stopped"], saved["logs"]
        if saved:
            self._has_stepped = True
            traced, changed = saved.get("layers", ({}, {}))
            self.settings.assign(traced, is_traced=True)
            if traced != self.settings.traced:
                self.settings.remake()
            self.settings.assign(changed, is_traced=False)
        if saved and saved.get("cut"):
            console.warn(
                "This run was saved after a callback's hook for batches had failed. That one "
                "batch's hooks ran in part, so the run may not match an unbroken one."
            )

    def most_steps(self, done: int) -> int:
        """That the call of the loop after `done` steps may run."""
        return 1 if self.each_step or self.stopped else self.epochs.steps_left(done)

    def before_steps(self, done: int) -> None:
        batch = self.epochs.steps_into(done)
        if not batch:
            with self._shared(compared=self._begins_epochs):
                for callback in self._here:
                    callback.on_epoch_begin(self.epochs.ended_by(done), {})
        if self.each_step:
            with self._shared():
                for callback in self._here:
                    callback.on_train_batch_begin(batch, {})
        is_stale = self.settings.changed != self.settings.traced
        is_new = self.model.wants_new_step or (
            is_stale and (self.is_eager or not self._has_stepped)
        )
        if self.awaits_writer and not self.worker and internals.summary_defaults()[0]:
            is_new, self.awaits_writer = True, False
        self._has_stepped = True
        self._remake_if(is_new)

    def after_steps(self, done: int) -> None:
        if self.each_step:
            with self._shared():
                logs = self.metrics.so_far()
                for callback in self._here:
                    callback.on_train_batch_end(self.epochs.steps_into(done - 1), logs)

    def evaluated(self, evaluate: Callable[[BatchHooks | None], Figures]) -> Figures:
        """Has `evaluate` run between the hooks for testing."""
        if not self.has_held_out or not any(
            has_hook(each, *_OF_TESTING) for each in self.callbacks
        ):
            return evaluate(None)
        with self.gathered():
            with self._followed(compared=True):
                for callback in self._here:
                    callback.on_test_begin({})
            watching = [each for each in self._here if has_hook(each, *_OF_TESTING[2:])]
            figures = evaluate(_TestBatches(watching) if watching else None)
            logs = {name.removeprefix("val_"): v for name, v in logs_of({}, figures).items()}
            with self._followed(compared=True):
                for callback in self._here:
                    callback.on_test_end(logs)
        return figures

    def epoch_has_ended(self, done: int) -> bool:
        return not self.epochs.steps_into(done)

    def end_epoch(self, done: int, figures: Figures) -> bool:
        """It follows the step's record. True if the callbacks changed a variable."""
        with self._shared(compared=True) as changed:
            self._end_epoch(done, figures)
        self.metrics.reset()
        return bool(changed)

    def end(self, done: int, figures: Figures) -> bool:
        """Ends training, and an epoch that it cuts short. True if that changed a variable.

        The checkpoint keeps what came before, from which a run that is made longer goes on.
        """
        state, before, stopped = self.values(), self.variables.values(), self.stopped
        with self._shared(compared=True) as changed:
            if not self.epoch_has_ended(done):
                self._end_epoch(done, figures)
            for callback in self._here:
                callback.on_train_end(self._logs)
            self.model.optimizer.learning_rate = self.rate.read()
            self.model.stop_training = stopped
        replaced = {path: before[path] for path in changed if path not in self.variables.loose}
        self._before_end = state | checkpoint_keys.of_replaced(replaced)
        return bool(changed)

    def values(self) -> dict[str, np.ndarray]:
        """What a checkpoint holds of the callbacks, by its keys."""
        if self._before_end is not None:
            return self._before_end
        loose = Variables(dict, self.variables.loose)
        state = identity(self.callbacks, self.epochs) | {
            "attributes": [each.saved() for each in self._attributes],
            "files": list(map(csv_files.mark, self._here)),
            "variables": loose.values(),
            "metrics": self.metrics.carried,
            "stopped": self.stopped,
            "cut": self._was_cut,
            "layers": [
                self.settings.changed if self.model.wants_new_step else self.settings.traced,
                self.settings.changed,
            ],
            "logs": {n: float(v) for n, v in self._logs.items() if isinstance(v, float | int)},
        }
        return checkpoint_keys.of_callbacks(encoding.to_arrays(state))

    def close(self) -> None:
        for callback in self._here:
            csv_files.close(callback)

    def _end_epoch(self, done: int, figures: Figures) -> None:
        self._logs = logs_of(self.metrics.so_far(), figures if self.evaluates else {})
        self._logs["learning_rate"] = self.rate.read()
        own = set(self._logs)
        for callback in self._here:
            monitors.check(callback, self._logs)  # now, as an earlier callback may add to them
            callback.on_epoch_end(self.epochs.ended_by(done - 1), self._logs)
        self.added = numbers_in({name: v for name, v in self._logs.items() if name not in own})
        self.added_at = done

    def _remake_if(self, is_wanted: bool) -> None:
        """As the chief decides."""
        if self.workers > 1:
            told = json.dumps(self.settings.changed if is_wanted else None).encode()
            changed = json.loads(self.exchange(told)[0])
            if is_wanted := changed is not None:
                self.settings.assign(changed, is_traced=True)
        if is_wanted:
            self.model.wants_new_step = False
            self.settings.remake()

    @contextlib.contextmanager
    def _shared(self, compared: bool = False) -> Iterator[Values]:
        """The rate, the stop and the weights that are set inside reach every copy and worker.

        Gives the variables that changed, if they are `compared` or have other copies. If they are
        `compared`, a failure takes back all that was done inside. That is too slow for every step.
        """
        with self.gathered(), self._followed(compared) as changed:
            yield changed

    @contextlib.contextmanager
    def _followed(self, compared: bool) -> Iterator[Values]:
        is_undone = compared
        compared = (compared or self.variables.has_copies or self.workers > 1) and not self.worker
        before = self.variables.values() if compared else {}
        changed: Values = {}
        old = self.model.optimizer.learning_rate = self.rate.read()
        try:
            with self._own_state_undone_on_failure() if is_undone else contextlib.nullcontext():
                with self._compiled_rate_followed(old), self.settings.followed():
                    yield changed
                rate = float(self.model.optimizer.learning_rate.numpy())
                if rate != old:
                    self.rate.check_settable("A callback")
                    check_rate(rate)
        except BaseException:
            self.variables.assign(before)
            self._was_cut = not is_undone
            raise
        changed |= self.variables.changed_since(before) if compared else {}
        if self.workers > 1:
            rate = self._from_chief(rate, changed)
        self.variables.assign(changed)
        if rate != old:
            self.rate.set(rate)
            self._show_rate(rate)

    @contextlib.contextmanager
    def _compiled_rate_followed(self, rate: float) -> Iterator[None]:
        """What is set on the optimizer that the model was compiled with is set on the run's."""
        shown = self._show_rate(rate)
        yield
        if self.live and self.live.rate is not None and self.live.rate.numpy() != shown:
            self.model.optimizer.learning_rate = self.live.rate.numpy()

    def _show_rate(self, rate: float) -> Any:
        """Returns it as the compiled optimizer holds it, if that has a plain rate."""
        if not self.live or self.live.rate is None:
            return None
        self.live.rate.assign(rate)
        return self.live.rate.numpy()

    @contextlib.contextmanager
    def _own_state_undone_on_failure(self) -> Iterator[None]:
        held = (value for callback in self._here for value in vars(callback).values())
        clones = [m.weights for m in held if isinstance(m, keras.Layer) and m is not self.model]
        with (
            snapshot.undone_on_failure(*map(vars, (self, self.model, *self._here)), clones),
            csv_files.undone_on_failure(self._here),
        ):
            yield

    def _from_chief(self, rate: float, changed: Values) -> float:
        decisions = json.dumps([rate, self.stopped, bool(changed)]).encode()
        rate, self.model.stop_training, any_changed = json.loads(self.exchange(decisions)[0])
        if any_changed:
            changed |= self.variables.from_chief(changed, self.exchange)
        return rate


class _TestBatches:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks, self._number = callbacks, 0

    def before(self) -> None:
        for callback in self._callbacks:
            callback.on_test_batch_begin(self._number, {})

    def after(self, so_far: dict[str, float]) -> None:
        for callback in self._callbacks:
            callback.on_test_batch_end(self._number, so_far)
        self._number += 1


def identity(callbacks: Sequence[Callback], epochs: Epochs | None) -> dict[str, Any]:
    """What a resume must keep."""
    names = ", ".join(type(each).__name__ for each in callbacks)
    return {"callbacks": names, "steps an epoch": str(epochs.steps) if epochs else ""}


def logs_of(training: Mapping[str, float], figures: Figures) -> dict[str, Any]:
    """By Keras's names. The validation data is the test data where there is no other."""
    held_out = figures.get("validation") or figures.get("test") or {}
    return dict(training) | {f"val_{name}": v for name, v in held_out.items() if name != "examples"}
