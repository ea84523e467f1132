"""Runs the steps of one epoch of `trainer.fit`, and calls the hooks for its batches."""

import collections
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.assembly.callbacks import has_batch_hook
from trainer.base import console, fit_internals
from trainer.in_place import batches, resident
from trainer.in_place.batches import Batch
from trainer.in_place.logs import LogReader
from trainer.in_place.saving import RunFolder
from trainer.in_place.stepper import Stepper
from trainer.input.fingerprint import digest
from trainer.input.modes import choice
from trainer.training.pace import CallTimer

_DEFAULT_BATCH = 32  # as in Keras
_RESIDENT_SHARE = 0.4  # of a device's free memory
# Takes at most so many steps. Gives their number, and the sum of their tallies with its reader.
Steps = Callable[[int], tuple[int, LogReader, np.ndarray]]


class Iterated:
    """Any data that `fit` takes. Keras's own iterator gives its batches, as they were written."""

    def __init__(self, stepper: Stepper, arguments: dict[str, Any]) -> None:
        self._stepper, self._epochs = stepper, fit_internals.epoch_iterator(**arguments)
        self._epochs.reset()
        self.steps: int | None = self._epochs.num_batches
        self.on_batch: Callable[[Batch], None] = lambda batch: None
        self.starts: list[str] = []  # a hash of the first batch of each epoch
        # Deleting one waits for its autotuner, which has gone to sleep an epoch later.
        self._iterators = collections.deque[Any](maxlen=2)

    def epoch(self) -> Iterator[Steps]:
        return map(self._step_on, self._batches())

    def resume(self, starts: list[str]) -> None:
        """Reads past the epochs that began so, as long as it finds them again."""
        for _ in starts:
            for _ in self._batches():
                if self.starts != starts[: len(self.starts)]:
                    console.warn(
                        f"Epoch {len(self.starts)} of the data does not begin as it did, so the "
                        "run goes on with other batches than an unbroken one. Seed its shuffles."
                    )
                    self._epochs.reset()
                    return

    def _batches(self) -> Iterator[Batch]:
        with self._epochs.catch_stop_iteration():
            for number, _, iterator in self._epochs:
                batch = batches.flattened(next(iterator))
                if not number:
                    self._iterators.append(iterator)
                    self.starts.append(digest(batch.examples, None))
                yield batch

    def _step_on(self, batch: Batch) -> Steps:
        def step(most: int) -> tuple[int, LogReader, np.ndarray]:
            self.on_batch(batch)
            variant, (tallies,) = self._stepper.train(batch)
            return 1, self._stepper.logs_of(variant), tallies

        return step


class Resident:
    """Arrays that stay on the devices, where many steps run in one call."""

    def __init__(self, stepper: Stepper, whole: Batch, batch_size: int, shuffle: bool) -> None:
        self._stepper, self._whole, self._shuffle = stepper, whole, shuffle
        self._size = min(batch_size, whole.rows)
        self._arrays = resident.resident_on(stepper.runtime.strategy.devices, whole.examples.inputs)
        self.steps: int | None = -(-whole.rows // self._size)
        self.starts: list[str] = []
        self.on_batch: Callable[[Batch], None] = lambda batch: None

    def epoch(self) -> Iterator[Steps]:
        stepper, rows, first = self._stepper, self._whole.rows, self._stepper.step
        random = np.random.default_rng([stepper.runtime.config.seed, first])
        order = random.permutation(rows) if self._shuffle else np.arange(rows)
        full, rest = np.split(order, [rows - rows % self._size])
        full, like = full.reshape(-1, self._size), self._rows(order[: self._size])
        windows: dict[int, Any] = {}

        def steps(most: int) -> tuple[int, LogReader, np.ndarray]:
            self.on_batch(like)
            variant, done = stepper.resident(like), stepper.step - first
            if id(variant) not in windows:
                windows[id(variant)] = variant, variant.inputs.of_epoch(self._arrays, full, first)
            window = windows[id(variant)][1]._replace(position=tf.constant(done))
            left, logs = len(full) - done, stepper.logs_of(variant)
            # An entry of the logs that is no tracker is that of the epoch's last step.
            is_last_apart = not len(rest) and left > 1 and logs.has_untracked
            count = min(most, left - is_last_apart)
            return count, logs, stepper.run(variant, like, window, count)[0]

        def short_step(most: int) -> tuple[int, LogReader, np.ndarray]:
            variant, (tallies,) = stepper.train(self._rows(rest))
            return 1, stepper.logs_of(variant), tallies

        while stepper.step - first < len(full):
            yield steps
        if len(rest):
            yield short_step

    def resume(self, starts: list[str]) -> None:
        """Its order follows from the seed and the step."""

    def _rows(self, ids: np.ndarray) -> Batch:
        return self._whole._replace(examples=self._whole.examples.map(lambda array: array[ids]))


def source_of(stepper: Stepper, **arguments: Any) -> Iterated | Resident:
    """It takes the data arguments of `fit`. Dense arrays are resident if they fit."""
    arrays = arguments["x"], arguments["y"], arguments["sample_weight"]
    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    is_dense = all(
        isinstance(each, np.ndarray | tf.Tensor) or hasattr(each, "iloc") for each in leaves
    )
    is_plain = arguments["shuffle"] in (True, False) and not arguments["steps_per_epoch"]
    if not (is_dense and is_plain and fit_internals.are_arrays(arrays) and _fits(stepper, leaves)):
        return Iterated(stepper, arguments)
    whole = batches.flattened(fit_internals.all_rows(*arrays, arguments["class_weight"]))
    return Resident(stepper, whole, arguments["batch_size"] or _DEFAULT_BATCH, arguments["shuffle"])


class EpochRunner:
    def __init__(
        self,
        stepper: Stepper,
        source: Iterated | Resident,
        callbacks: keras.callbacks.CallbackList,
        folder: RunFolder | None,
    ) -> None:
        self._stepper, self._source, self._callbacks = stepper, source, callbacks
        self._model, self._folder = stepper.task.model, folder
        config = stepper.runtime.config
        self._is_watched = any(map(_sees_batches, callbacks.callbacks))
        self._has_bar = any(_is_bar(each) and each.verbose == 1 for each in callbacks.callbacks)
        group = self._model.steps_per_execution if self._is_watched else config.steps_per_loop
        self._timer = CallTimer(1 if config.eager else group)

    def __call__(self) -> dict[str, Any]:
        """Runs an epoch, or as much of it as the callbacks allow, and returns its logs."""
        done, total, latest, logs = 0, np.zeros(1), np.zeros(1), None
        for steps in self._source.epoch():
            self._callbacks.on_train_batch_begin(done)
            most = self._folder.most_steps(self._timer.steps) if self._folder else self._timer.steps
            started = time.perf_counter()
            count, logs, latest = steps(most)
            self._timer.note(count, time.perf_counter() - started, slowed=False)
            done, total = done + count, total + latest
            if self._is_watched or self._has_bar:
                self._callbacks.on_train_batch_end(done - 1, logs.of_steps(total, latest))
            if self._model.stop_training:
                break
        if logs is None:
            return {}
        logs.show_in_metrics(total)
        return logs.of_steps(total, latest)


def _is_bar(callback: keras.callbacks.Callback) -> bool:
    return type(callback) is keras.callbacks.ProgbarLogger


def _sees_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether it needs its hooks called for every step, or every `steps_per_execution`."""
    return has_batch_hook(callback) and not _is_bar(callback)


def _fits(stepper: Stepper, arrays: list[Any]) -> bool:
    config, devices = stepper.runtime.config, stepper.runtime.strategy.devices
    limit = choice.CardLimit(config.gpu_memory_mb, config.gpu_memory_fraction)
    size = sum(np.asarray(each).nbytes for each in arrays)
    if store := stepper.runtime.strategy.store:
        room = store.mesh.room(choice.free_bytes("the host", limit) or 0)
        return 2 * size <= _RESIDENT_SHARE * (room or 0)
    cpus = {device for device in devices if not stepper.runtime.is_gpu(device)}
    needs = dict.fromkeys(set(devices) - cpus, 2 * size) | {"the host": (1 + len(cpus)) * size}
    return all(
        need <= _RESIDENT_SHARE * (choice.free_bytes(p, limit) or 0) for p, need in needs.items()
    )
