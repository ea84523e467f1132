"""All that a step reads or writes. No strategy changes its names."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base import device_names, internals, variable_internals
from trainer.engine.whole_state import WholeState
from trainer.run_folder import checkpoint_keys

# One variable, or one for each replica, and then all of them hold the same value.
Copies: TypeAlias = list[tf.Variable]
OWN_COUNT = "count"  # the slot of a Keras optimizer that counts its own updates


class Clock(NamedTuple):
    """The counters that a step needs, as it begins."""

    done: tf.Tensor  # steps
    runs: tf.Tensor  # of this update: the steps, unless it is a phase with a frequency of its own
    skipped: tf.Tensor | None  # those of them that made no update; None without loss scaling
    loss_scale: tf.Tensor | None
    data_sums: tf.Tensor | None = None  # for the replicas; see `global_sums.Adder`
    peak: tf.Tensor | None = None  # the learning rate, if callbacks may set it

    @property
    def updates(self) -> tf.Tensor:
        """The one count that the built-in optimizers have."""
        return self.runs if self.skipped is None else self.runs - self.skipped


class Counters(NamedTuple):
    """Three exist under loss scaling only, and the last only in a run with callbacks."""

    step: tf.Variable
    rate: tf.Variable  # the last step's learning rate
    metrics: tf.Variable  # the sum of each since the last record, and then the number of steps
    fault: tf.Variable  # the first step that was not finite, or 0; its loss; its sizes; its checks
    loss_scale: tf.Variable | None = None
    finite_streak: tf.Variable | None = None
    skipped_steps: tf.Variable | None = None
    peak: tf.Variable | None = None  # the learning rate, before any warm-up

    @classmethod
    def new(cls, device: str, metrics: int, faults: int, loss_scale: float | None) -> "Counters":
        first: dict[str, Any] = {"step": np.int64(0), "rate": np.float64(0)}
        first |= {"metrics": np.zeros(metrics + 1), "fault": np.zeros(faults + 2)}
        if loss_scale:
            first |= {"loss_scale": np.float32(loss_scale)}
            first |= {"finite_streak": np.int64(0), "skipped_steps": np.int64(0)}
        return cls(**{name: new_variable(value, device, name) for name, value in first.items()})

    def with_peak(self, peak: float | None) -> "Counters":
        if peak is None:
            return self
        return self._replace(peak=new_variable(np.float64(peak), self.step.device, "peak"))

    def read(self, done: tf.Tensor | None = None) -> Clock:
        """A phase counts its own runs in `step`, and is told how many steps are `done`."""
        wanted = self.step, self.skipped_steps, self.loss_scale
        runs, *rest = (None if counter is None else counter.read_value() for counter in wanted)
        clock = Clock(runs if done is None else done, runs, *rest)
        return clock if self.peak is None else clock._replace(peak=self.peak.read_value())

    def existing(self) -> dict[str, tf.Variable]:
        return {name: counter for name, counter in self._asdict().items() if counter is not None}


@dataclass(frozen=True)
class TrainState:
    weights: dict[str, Copies]  # by variable path, trainable or not
    slots: dict[str, dict[str, Copies]]  # the optimizer's state, by variable path and by name
    average: dict[str, tf.Variable]  # of the trainable weights, beside their first copies
    rows: dict[str, tf.Variable]  # the task's state for each row of the global batch
    counters: Counters
    # Each phase of a task that has some, with its own slots and counters, and these weights.
    phases: dict[str, "TrainState"] = field(default_factory=dict)
    # Under `sharded`, the variables above are this worker's shards, and the methods that deal in a
    # checkpoint's values are for all workers to call together.
    whole: WholeState | None = None

    @property
    def updates(self) -> list["TrainState"]:
        """The state of each update of a step."""
        return list(self.phases.values()) or [self]

    @property
    def trained(self) -> set[str]:
        return {path for update in self.updates for path in update.slots}

    def variables(self) -> dict[str, Copies]:
        """By their keys in a checkpoint."""
        return {key: copies for key, copies in self._flat().items() if copies}

    def values(self, in_pieces: bool = False) -> dict[str, Any]:
        """What a checkpoint holds. It repeats the one count of updates for every weight.

        With `in_pieces`, what is split over a mesh stays there, and is good until the next step.
        """
        updates = self.counters.read().updates.numpy()
        if self.whole:
            self.whole.hand_back(self.weights)
        read = _where_it_is if in_pieces else internals.view
        own = {key: read(copies[0]) if copies else updates for key, copies in self._flat().items()}
        return self.whole.joined(own) if self.whole else own

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of `values`."""
        return self.whole.shapes(self._shapes()) if self.whole else self._shapes()

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model has all its weights."""
        whole = self.whole
        return whole.gathered(self.weights, self.average) if whole else contextlib.nullcontext()

    def averages(self) -> dict[str, np.ndarray]:
        """By the path of their weight. Call it inside `gathered`."""
        own = {name: variable.numpy() for name, variable in self.average.items()}
        return self.whole.with_others_averages(own) if self.whole else own

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        flat = self._flat()
        values = self.whole.own_part(values, self._shapes()) if self.whole else values
        for key, value in values.items():
            for variable in flat[key]:
                with tf.device(variable.device):
                    variable.assign(value)

    def spread_first_copies(self) -> None:
        """Gives every copy of a weight the value of the first, which the model holds."""
        for first, *others in (copies for copies in self.weights.values() if copies[1:]):
            value = first.read_value()
            for copy in others:
                with tf.device(copy.device):
                    copy.assign(value, read_value=False)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {k: tuple(copies[0].shape) if copies else () for k, copies in self._flat().items()}

    def _flat(self) -> dict[str, Copies]:
        """A built-in optimizer has no variable for its count."""
        counters = {name: v for name, v in self.counters.existing().items() if name != "fault"}
        average, rows, counters = (
            {name: [variable] for name, variable in part.items()}
            for part in (self.average, self.rows, counters)
        )
        slots = {path: list(({OWN_COUNT: []} | own).values()) for path, own in self.slots.items()}
        for name, phase in self.phases.items():
            slots |= {f"{name}/{path}": list(own.values()) for path, own in phase.slots.items()}
            counted = phase.counters.existing().items()
            counters |= {f"{name}/{kind}": [v] for kind, v in counted if kind != "fault"}
        return checkpoint_keys.flatten(self.weights, slots, average, rows, counters)


def _where_it_is(variable: tf.Variable) -> Any:
    held = variable_internals.keeper_of(variable_internals.handle_of(variable))
    return held if held and held.is_written_in_pieces else internals.view(variable)


def new_variable(value: Any, device: str, name: str) -> tf.Variable:
    with tf.device(device):
        return tf.Variable(value, trainable=False, name=name)


def homes(copies: Copies) -> tuple[str, ...]:
    return tuple(device_names.short(variable.device) for variable in copies)
