"""Finds the cause of a step that is not finite, by going back and running that step op by op.

The bad update has been applied by the time that the host learns of it. Steps are deterministic, so
the state before it is reached again from the last checkpoint. Nothing here writes a file.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from trainer.assembly import model_loading
from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.device_names import HOST
from trainer.base.signals import StopRequest
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import Generated
from trainer.devices.layout import Layout
from trainer.engine.debug.non_finite import Tracker
from trainer.engine.optim.guard import NotFinite
from trainer.input.modes.feed import Feed
from trainer.run_folder import checkpoint_keys
from trainer.run_folder.checkpoints import Checkpoints
from trainer.strategies.strategy import Options
from trainer.strategies.towers import Towers
from trainer.training import agreement, diagnosis, resume
from trainer.training.pace import CallTimer
from trainer.training.watchdog import Watchdog

SECONDS = 120.0  # for the way back to the step, and as long again for the step itself
_SECONDS_TO_TELL_THE_PACE = 3.0
_MOST_KEPT = 1 << 25  # trained numbers, for the first state to be kept beside the present one
_MOST_OFF_A_MESH = 1 << 28  # the same, for the host to take a mesh's state
Values = Mapping[str, np.ndarray]


class _GivenUp(Exception):
    """Its message says why."""


class Replay:
    """Make it before the first step. It leaves the experiment fit for nothing but closing."""

    def __init__(
        self, experiment: Experiment, folder: Path, watchdog: Watchdog, stop: StopRequest
    ) -> None:
        self._experiment, self._folder = experiment, folder
        self._watchdog, self._stop = watchdog, stop
        network = experiment.network
        size = sum(math.prod(network.variables[path].shape) for path in network.trainable)
        on_mesh, is_cluster = bool(experiment.strategy.store), experiment.strategy.workers > 1
        self._is_spread = is_cluster and (on_mesh or bool(experiment.pipelining))
        self._is_spread |= on_mesh and size > _MOST_OFF_A_MESH
        is_kept = not experiment.step and size <= _MOST_KEPT and not self._is_spread
        self._first = _without_zeros(experiment.state.values()) if is_kept else None

    def explained(self, error: NotFinite) -> str:
        """The error's message with its cause or, failing that, as it is. All workers call it."""
        console.say(f"{error.symptom} Replaying the step to find the cause; Ctrl-C skips that.")
        self._watchdog.at(f"replaying step {error.step}")
        try:
            with _muted():
                return f"{error.symptom} {self._cause(error)}"
        except _GivenUp as reason:
            return f"{error} The replay found no cause: {reason}."
        except TimeoutError:
            return f"{error} The replay found no cause: op by op, the step takes too long."
        except (Exception, KeyboardInterrupt) as other:  # which must not hide the first
            first_line = str(other).partition("\n")[0].rstrip(".")
            return f"{error} The replay failed: {type(other).__name__}: {first_line}."

    def _cause(self, error: NotFinite) -> str:
        experiment = self._experiment
        if self._is_spread:
            raise _GivenUp(
                "op by op, a model does not run on several workers or on a large mesh. Resume the "
                "run in one process under `towers`, with as many micro-batches, to replay it there"
            )
        self._go_back(error.step)
        spoilt_by = self._spoilt(None if experiment.step else 0)
        for end, blamed in ((error.step - 2, None), (error.step - 1, error.step - 1)):
            self._advance_to(end, error.step)
            spoilt_by = self._spoilt(blamed) | spoilt_by
        values = {**experiment.state.values(), **checkpoint_keys.of_adapted(experiment.adapted)}
        experiment.close()

        with self._eager_twin(values) as twin:
            alone = twin.strategy.workers == 1
            tracker = Tracker(twin.network, error.phase, time.monotonic() + SECONDS, alone)
            try:
                with tracker.tracking():
                    twin.advance(1)
            except NotFinite:
                pass
            else:
                raise _GivenUp(self._why_it_differs())
        words, cause = "", tracker.cause
        if cause:
            numbered = bool(experiment.data.examples)
            setting = diagnosis.Setting(error.step, numbered, spoilt_by)
            words = diagnosis.in_words(cause, setting)
        if found := next(filter(None, experiment.strategy.exchange(words.encode())), None):
            return found.decode()
        raise _GivenUp("no op was seen to fail, so the norm of the gradient may overflow")

    def _spoilt(self, step: int | None) -> dict[str, int | None]:
        values = self._experiment.weights()
        return {path: step for path, value in values.items() if not _is_finite(value)}

    def _go_back(self, failed: int) -> None:
        experiment = self._experiment
        checkpoint = agreement.from_chief(
            experiment.strategy,
            lambda: agreement.Opened(self._folder, checkpoint=Checkpoints(self._folder).newest()),
        ).checkpoint
        # No callback runs again. One that sets the rate mostly does so right after a checkpoint.
        peaks = (update.counters.peak for update in experiment.state.updates)
        rates = [(peak, peak.numpy()) for peak in peaks if peak is not None]
        if checkpoint and checkpoint.step < failed:
            experiment.restore(resume.fitted(checkpoint, experiment.state.shapes()))
        elif self._first:
            experiment.restore({key: np.array(value) for key, value in self._first.items()})
        else:
            raise _GivenUp("there is no checkpoint to start from. Set a lower --checkpoint_every")
        for peak, rate in rates:
            peak.assign(rate)
        for update in experiment.state.updates:
            update.counters.fault.assign(np.zeros(update.counters.fault.shape))
        if isinstance(inputs := experiment.inputs, Feed):  # which only goes forward
            inputs.close()
            experiment.inputs = type(inputs)(inputs.plan)
        self._started, self._pace = time.monotonic(), CallTimer(None)

    def _advance_to(self, end: int, failed: int) -> None:
        experiment = self._experiment
        while experiment.step < end:
            count = min(end - experiment.step, self._pace.steps)
            needed = (end - experiment.step) * (self._pace.steady_ms() or 0) / 1e3
            spent = time.monotonic() - self._started
            is_late = spent + needed * (spent > _SECONDS_TO_TELL_THE_PACE) > SECONDS
            count = 0 if is_late or self._stop.signal else count
            if not (count := min(map(int, experiment.strategy.exchange(b"%d" % count)))):
                raise _GivenUp(
                    f"it was stopped, or needs more than {SECONDS:g} s to reach the step. Resume "
                    f"with --stop_after={failed - 1}, and then without it, to replay from there"
                )
            started = time.perf_counter()
            try:
                experiment.advance(count)
            except NotFinite:
                raise _GivenUp(self._why_it_differs()) from None
            self._pace.note(count, time.perf_counter() - started, slowed=False)
            self._watchdog.at()

    @contextlib.contextmanager
    def _eager_twin(self, values: Values) -> Iterator[Experiment]:
        """The same experiment in this state, built anew to run op by op."""
        first = self._experiment
        runtime = first.runtime._replace(config=_eager(first))
        if first.pipelining or first.strategy.store:  # whose global batch may not fit on any card
            layout = Layout((HOST,) * len(first.strategy.devices), 1, (), "")
            strategy = Towers(Options(first.strategy.reduce), layout)
            runtime = runtime._replace(layout=layout, strategy=strategy)
        with model_loading.precision(first.config.precision):  # which has layers numbered as before
            twin = Experiment(
                runtime,
                first.data,
                values,
                pixels=first.pixels.rules,
                callbacks=first.callbacks,
                offset=first.inputs.plan.offset,
            )
            with contextlib.closing(twin):
                loose = checkpoint_keys.of_loose(checkpoint_keys.loose_in(values))
                twin.restore({key: values[key] for key in twin.state.shapes()} | loose)
                yield twin

    def _why_it_differs(self) -> str:
        if unseeded := self._experiment.unseeded:
            return f"the step did not fail again, as {unseeded[0]} draws other numbers each time"
        return (
            "the step did not fail again. It may depend on rounding, on draws inside a loop, or on "
            "data or callbacks that do not repeat"
        )


def _eager(experiment: Experiment) -> Config:
    """It feeds its one batch, where it can, so that no device holds the data twice."""
    config = experiment.config
    is_bound = config.resident_split or isinstance(experiment.data.dataset.train, Generated)
    mode = config.input if is_bound else "feed"
    return rules.with_values(config, eager=True, input=mode)


def _without_zeros(values: Values) -> dict[str, np.ndarray]:
    """An optimizer's first state is mostly zeros, which take no memory as a view of one."""

    def small(array: np.ndarray) -> np.ndarray:
        is_zero = array.dtype.kind == "f" and not array.any()
        return np.broadcast_to(np.zeros((), array.dtype), array.shape) if is_zero else array

    return {key: small(np.asarray(value)) for key, value in values.items()}


def _is_finite(value: np.ndarray) -> bool:
    array = np.asarray(value)
    return array.dtype.kind not in "fV" or bool(np.isfinite(array).all())


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """The run has given its warnings once."""
    before, console.muted = console.muted, True
    try:
        yield
    finally:
        console.muted = before
