"""The outer loop. It asks for some steps, and then records, evaluates and saves as is due."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.signals import StopRequest
from trainer.run_folder.progress import Progress
from trainer.training import summary
from trainer.training.display import ProgressDisplay
from trainer.training.observers.observer import Observer
from trainer.training.pace import Intervals, Pace, due
from trainer.training.watchdog import Watchdog
from trainer.training.writer import RunWriter

_UNSAVED_SECONDS = 600  # with no --checkpoint_every, the most work that a kill can cost


class _EvaluationCut(Exception):
    """A signal came during an evaluation, which a resume will do again."""


@dataclass
class Controller:
    experiment: Experiment
    progress: Progress
    writer: RunWriter | None
    observers: Sequence[Observer]
    display: ProgressDisplay
    watchdog: Watchdog
    stop: StopRequest

    def __post_init__(self) -> None:
        experiment = self.experiment
        self._config, self._last = experiment.config, experiment.schedule.steps
        self._every = Intervals.of(self._config, self._last, experiment.data.examples)
        self._pace = Pace(self._config.steps_per_loop)
        self.saved_step, self._saved_at = experiment.step, time.monotonic()
        self._unsaved = False
        self._figures: summary.Figures | None = None  # of the weights as they are now

    def run(self) -> dict[str, Any]:
        """Trains to the end, or until it is stopped. Returns the summary."""
        finished = self.train_until(min(self._config.stop_after or self._last, self._last))
        return self._finish(interrupted=not finished)

    def train_until(self, end: int) -> bool:
        """False if a signal stopped it."""
        experiment = self.experiment
        experiment.evaluator.on_batch = self._between_evaluation_batches
        try:
            if experiment.step > self.progress.recorded_step:  # an evaluation may have been cut
                self._do_what_is_due()
            while experiment.step < end and not self.progress.out_of_patience(self._config):
                if not self._train(end):
                    return False
                self._do_what_is_due()
        except _EvaluationCut:
            return False
        finally:
            experiment.evaluator.on_batch = self.watchdog.at
        return True

    def _do_what_is_due(self) -> None:
        step = self.experiment.step
        evaluate = step == self._last or due(self._every.evaluate, step)
        if evaluate or due(self._every.log, step):
            self._record(evaluate)
        if self._checkpoint_is_due():
            self._save()

    def _between_evaluation_batches(self) -> None:
        self.watchdog.at()
        if self.stop.signal and self.experiment.strategy.workers == 1:  # workers stop together
            raise _EvaluationCut

    def _train(self, end: int) -> bool:
        """One call of the loop. False if a signal came first, to any worker."""
        experiment, step = self.experiment, self.experiment.step
        with self._on_the_clock() as elapsed:
            self.watchdog.at(f"waiting for the batch of step {step + 1}")
            while not self.stop.signal and not experiment.inputs.ready(step, timeout=0.1):
                pass
            count = 0 if self.stop.signal else self._steps_to_run(end)
            self.watchdog.at(
                f"running step {step + 1}"
                + (f" or one of the next {count - 1}" if count > 1 else "")
            )
            count = self._agreed(count)
            if not count:
                return False
            waited = elapsed()
            if experiment.loop.function is None:
                self._compile()
            with contextlib.ExitStack() as stack:
                slowed = [
                    stack.enter_context(observer.around_call(step)) for observer in self.observers
                ]
                started = elapsed()
                experiment.advance(count)
                self._pace.note(count, waited + elapsed() - started, any(slowed))
        self.watchdog.at()
        self._figures, self._unsaved = None, True
        self.display.advance(count)
        return True

    def _compile(self) -> None:
        self.watchdog.building("tracing the step, and placing and optimising its graph")
        self.experiment.compile()
        doing = "compiling and running" if self.experiment.xla.level != "off" else "running"
        self.watchdog.building(f"{doing} step {self.experiment.step + 1}")

    def _steps_to_run(self, end: int) -> int:
        step = self.experiment.step
        limits = [
            self._pace.steps,
            end - step,
            self._every.until_next(step),
            self.experiment.inputs.window(step)[1],
        ]
        return min(
            limits + [limit for observer in self.observers if (limit := observer.limit(step))]
        )

    def _agreed(self, count: int) -> int:
        messages = self.experiment.strategy.exchange(f"{count} {self.stop.signal}".encode())
        counts, signals = zip(*(map(int, message.split()) for message in messages), strict=True)
        self.stop.signal = self.stop.signal or max(signals)
        return min(counts)

    @contextlib.contextmanager
    def _on_the_clock(self) -> Iterator[Any]:
        started = time.perf_counter()
        yield lambda: time.perf_counter() - started
        self.progress.train_seconds += time.perf_counter() - started

    def _evaluated(self) -> summary.Figures:
        if self._figures is None:
            self.watchdog.at(f"evaluating after step {self.experiment.step}")
            self._figures = self.experiment.evaluate()
        return self._figures

    def _record(self, evaluate: bool) -> None:
        if evaluate and self._evaluated():
            self.progress.note_evaluation(self._evaluated(), self.experiment.step, self._config)
        self._publish(self._evaluated() if evaluate else {})
        self.progress.recorded_step, self._unsaved = self.experiment.step, True

    def _publish(self, figures: summary.Figures) -> None:
        record = summary.record(
            self.experiment, self.progress, self._pace.take_recent_ms(), figures
        )
        if self.writer:
            self.experiment.task.on_record(record)
            self.writer.records.append(record)
        self.display.record(record)
        for observer in self.observers:
            observer.on_record(record)

    def _checkpoint_is_due(self) -> bool:
        step, overdue = self.experiment.step, time.monotonic() - self._saved_at > _UNSAVED_SECONDS
        is_best = step == self.progress.best_step
        return (
            is_best
            or due(self._every.checkpoint, step)
            or (overdue and self._config.checkpoint_every is None)
        )

    def _save(self) -> None:
        self.progress.step_ms = self._pace.steady_ms() or self.progress.step_ms
        if self.writer and self._unsaved:
            self.watchdog.at(f"saving step {self.experiment.step}")
            self.writer.checkpoint(self.progress)
        self.saved_step, self._saved_at = self.experiment.step, time.monotonic()
        self._unsaved = False

    def _finish(self, interrupted: bool) -> dict[str, Any]:
        experiment = self.experiment
        figures = (self._figures or {}) if interrupted else self._evaluated()
        self._save()
        if experiment.step > self.progress.recorded_step:
            self._publish(figures)  # after the save, so that a resume takes it back
        self.display.close()
        status = "finished" if experiment.step == self._last else "stopped"
        if interrupted:
            status = "interrupted"
        elif status == "stopped" and self.progress.out_of_patience(self._config):
            status = "stopped_early"
            console.say(
                "Stopped early: no new best in "
                f"{console.plural(self.progress.evaluations_since_best, 'evaluation')}."
            )
        result = summary.summary(experiment, self.progress, figures, status)
        self.watchdog.at("writing the results")
        if self.writer:
            self.writer.results(result)
        for observer in self.observers:
            observer.finish(result)
            if observer.on_every_worker:  # the chief's report shows what the others wrote
                experiment.strategy.exchange(b"")
        return result
