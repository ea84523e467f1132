"""The outer loop. It asks for some steps, and then records, evaluates and saves as is due."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.base import console
from trainer.base.errors import RunError
from trainer.base.signals import StopRequest
from trainer.run_folder.progress import Goals, Progress
from trainer.training import failures, snapshot
from trainer.training.callbacks.runner import Callbacks
from trainer.training.display import ProgressDisplay
from trainer.training.observers.observer import Observer
from trainer.training.pace import CallTimer, Intervals, due
from trainer.training.summary import Figures, Summarizer
from trainer.training.watchdog import Watchdog
from trainer.training.writer import RunWriter

_UNSAVED_SECONDS = 600  # with no --checkpoint_every, the most work that a kill can cost


class _EvaluationCut(Exception):
    """A signal came during an evaluation, which a resume will do again."""


class Trainable(Protocol):
    """What the outer loop drives: it asks for steps, and gets numbers back."""

    step: int  # steps done

    @property
    def compiled(self) -> bool: ...
    def compile(self) -> None: ...
    def steps_at_hand(self, timeout: float) -> int: ...
    def advance(self, steps: int) -> None: ...
    def take_metrics(self) -> dict[str, float]: ...
    def evaluate(self, on_batch: Callable[[], None], hooks: Any = None) -> Figures: ...
    def gathered(self) -> contextlib.AbstractContextManager[None]: ...
    def values(self) -> dict[str, Any]: ...


class RecordHook(Protocol):
    """A task's `on_record`, which may read and set weights if it `is_used`."""

    is_used: bool

    def __call__(self, record: dict[str, Any]) -> None: ...
    def values(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Agenda:
    last: int  # the schedule's last step
    stop_after: int | None
    every: Intervals
    goals: Goals
    steps_per_loop: int | None
    saves_together: bool = False  # whether the other workers have some of the state


@dataclass
class Controller:
    model: Trainable
    agenda: Agenda
    workers: int
    exchange: Callable[[bytes], list[bytes]]  # gives every worker's message
    progress: Progress
    summarizer: Summarizer
    on_record: RecordHook  # the task's, which may add to the record
    writer: RunWriter | None
    observers: Sequence[Observer]
    display: ProgressDisplay
    watchdog: Watchdog
    stop: StopRequest
    callbacks: Callbacks | None = None

    def __post_init__(self) -> None:
        self._last, self._every = self.agenda.last, self.agenda.every
        self._pace = CallTimer(self.agenda.steps_per_loop)
        self._saved_step, self._saved_at = self.model.step, time.monotonic()
        self._unsaved = self._mid_step = False
        self._figures: Figures | None = None  # of the weights as they are now

    def run(self) -> dict[str, Any]:
        """Trains to the end, or until it is stopped. Returns the summary."""
        with contextlib.ExitStack() as whole:
            with self._saved_on_failure():
                finished = self.train_until(min(self.agenda.stop_after or self._last, self._last))
                whole.enter_context(self.model.gathered())
                figures = self._save_at_end(interrupted=not finished)
            return self._finish(figures, interrupted=not finished)

    def kept_step(self) -> int:
        """After a failure: that of the last whole checkpoint, once any save has ended."""
        if not self.writer:
            return self._saved_step
        with contextlib.suppress(RunError):
            self.writer.wait()
        return self.writer.saved_step

    def begin_after(self, records: Sequence[dict[str, Any]]) -> None:
        """For a fork: takes over its parent's records, and saves, so as not to need it again."""
        if self.writer:
            for record in records:
                self.writer.records.append(record)
        self._unsaved = True
        self._save()

    def train_until(self, end: int) -> bool:
        """False if a signal stopped it."""
        try:
            if self.model.step > self.progress.recorded_step:  # an evaluation may have been cut
                self._do_what_is_due()
            while self.model.step < end and not self._why_stop():
                if not self._train(end):
                    return False
                self._do_what_is_due()
        except _EvaluationCut:
            return False
        return True

    @contextlib.contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """A failure between steps, on any worker, ends all workers once the chief has saved."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._mid_step:  # the state may be half updated, and the others in a collective
                raise
            elsewhere = self._meet(error)
            self._save_despite(error)
            self._meet(None)  # or a launcher might end the chief in its save
            if not elsewhere:
                raise
        else:
            if elsewhere := failures.of_another(self.exchange):
                self._save_despite(RunError(elsewhere))
                self._meet(None)
        if elsewhere:
            raise RunError(f"{elsewhere.rstrip('.')}.")

    def _meet(self, error: BaseException | None) -> str | None:
        with contextlib.suppress(Exception):  # a peer is gone, which must not keep the save back
            return failures.of_another(self.exchange, error)
        return None

    def _save_despite(self, error: BaseException) -> None:
        where = self.watchdog.where
        try:
            self._save()
            if self.writer:
                self.writer.wait()
        except Exception as second:
            if str(second) != str(error):
                console.warn(f"Step {self.model.step:,} could not be saved. {second}")
        self.watchdog.at(where)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._mid_step = True
        yield
        self._mid_step = False  # and not after a failure

    def _undone_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """So that a resume makes the step's record again, and ends its epoch."""
        sums = [each.metrics for each in self.summarizer.counters]
        of_epoch = vars(self.callbacks.metrics) if self.callbacks else {}
        return snapshot.undone_on_failure(vars(self.progress), sums, of_epoch)

    def _why_stop(self) -> str:
        """The reason to stop before the schedule's end; empty if there is none."""
        if self.progress.out_of_patience(self.agenda.goals):
            count = console.plural(self.progress.evaluations_since_best, "evaluation")
            return f"no new best in {count}"
        return "a callback asked for it" if self.callbacks and self.callbacks.stopped else ""

    def _do_what_is_due(self) -> None:
        step, callbacks = self.model.step, self.callbacks
        evaluate = step == self._last or due(self._every.evaluate, step)
        if callbacks and callbacks.epoch_has_ended(step):
            with self.model.gathered(), self._undone_on_failure():
                self._record(evaluate or callbacks.evaluates, ends_epoch=True)
        elif evaluate or due(self._every.log, step):
            whole = self.model.gathered if evaluate or self.on_record.is_used else None
            with (whole or contextlib.nullcontext)(), self._undone_on_failure():
                self._record(evaluate)
        if self._checkpoint_is_due():
            self._save()

    def _between_evaluation_batches(self) -> None:
        self.watchdog.at()
        if self.stop.signal and self.workers == 1:  # workers stop together
            raise _EvaluationCut

    def _train(self, end: int) -> bool:
        """One call of the loop. False if a signal came first, to any worker."""
        step = self.model.step
        with self._on_the_clock() as elapsed:
            self.watchdog.at(f"waiting for the batch of step {step + 1}")
            at_hand = 0
            while not self.stop.signal and not at_hand:
                at_hand = self.model.steps_at_hand(timeout=0.1)
            count = 0 if self.stop.signal else self._steps_to_run(min(end - step, at_hand))
            self.watchdog.at(
                f"running step {step + 1}"
                + (f" or one of the next {count - 1}" if count > 1 else "")
            )
            count = self._agreed(count)
            if not count:
                return False
            waited = elapsed()
            if self.callbacks:
                self.callbacks.before_steps(step)
                count = min(count, self.callbacks.most_steps(step))
            if not self.model.compiled:
                with self._stepping():
                    self._compile()
            with contextlib.ExitStack() as stack:
                with self._stepping():
                    slowed = [stack.enter_context(o.around_call(step)) for o in self.observers]
                    started = elapsed()
                    self.model.advance(count)
                self._figures, self._unsaved = None, True
                self._pace.note(count, waited + elapsed() - started, any(slowed))
        self.watchdog.at()
        self.display.advance(count)
        if self.callbacks:
            self.callbacks.after_steps(self.model.step)
        return True

    def _compile(self) -> None:
        self.watchdog.building("tracing the step, and placing and optimising its graph")
        self.model.compile()
        self.watchdog.building(f"running step {self.model.step + 1}, with any compiling")

    def _steps_to_run(self, most: int) -> int:
        step = self.model.step
        limits = [most, self._pace.steps, self._every.until_next(step)]
        return min(
            limits + [limit for observer in self.observers if (limit := observer.limit(step))]
        )

    def _agreed(self, count: int) -> int:
        messages = self.exchange(f"{count} {self.stop.signal}".encode())
        counts, signals = zip(*(map(int, message.split()) for message in messages), strict=True)
        self.stop.signal = self.stop.signal or max(signals)
        return min(counts)

    @contextlib.contextmanager
    def _on_the_clock(self) -> Iterator[Any]:
        started = time.perf_counter()
        yield lambda: time.perf_counter() - started
        self.progress.train_seconds += time.perf_counter() - started

    def _evaluated(self, on_batch: Callable[[], None], is_watched: bool = True) -> Figures:
        if self._figures is None:
            self.watchdog.at(f"evaluating after step {self.model.step}")
            evaluate = functools.partial(self.model.evaluate, on_batch)
            callbacks = self.callbacks if is_watched else None
            self._figures = callbacks.evaluated(evaluate) if callbacks else evaluate()
        return self._figures

    def _record(self, evaluate: bool, ends_epoch: bool = False) -> None:
        figures = self._evaluated(self._between_evaluation_batches) if evaluate else {}
        if figures.keys() & {"validation", "test"}:
            self.progress.note_evaluation(figures, self.model.step, self.agenda.goals)
        self._publish(figures, ends_epoch)
        self.progress.recorded_step, self._unsaved = self.model.step, True

    def _publish(self, figures: Figures, ends_epoch: bool = False) -> None:
        if self.callbacks:
            self.callbacks.metrics.carry()
        record = self.summarizer.record(
            self.model.step, self.model.take_metrics(), self._pace.take_recent_ms(), figures
        )
        self.on_record(record)
        if self.callbacks and ends_epoch:
            self.watchdog.at(f"running the callbacks after step {self.model.step}")
            if self.callbacks.end_epoch(self.model.step, self._figures or {}):
                self._figures = None
            record |= {name: v for name, v in self.callbacks.added.items() if name not in record}
        if self.writer:
            self.writer.records.append(record)
        self.display.record(record)
        for observer in self.observers:
            observer.on_record(record)

    def _checkpoint_is_due(self) -> bool:
        step, overdue = self.model.step, time.monotonic() - self._saved_at > _UNSAVED_SECONDS
        is_best = step == self.progress.best_step
        return (
            is_best
            or due(self._every.checkpoint, step)
            or (self._every.checkpoint_by_time and self._as_on_the_chief(overdue))
        )

    def _as_on_the_chief(self, decision: bool) -> bool:
        if not self.agenda.saves_together:
            return decision
        chief_s, *_ = map(int, self.exchange(b"%d" % decision))  # fails on a notice of failure
        return bool(chief_s)

    def _save(self) -> None:
        self.progress.step_ms = self._pace.steady_ms() or self.progress.step_ms
        if (self.writer or self.agenda.saves_together) and self._as_on_the_chief(self._unsaved):
            self.watchdog.at(f"saving step {self.model.step}")
            if self.writer:
                self.writer.wait()  # or the host would hold two checkpoints
            values = self.model.values()
            if self.writer:
                of_callbacks = self.callbacks.values() if self.callbacks else {}
                self.writer.checkpoint(
                    values, self.progress, of_callbacks | self.on_record.values()
                )
        self._saved_step, self._saved_at = self.model.step, time.monotonic()
        self._unsaved = False

    def _after_callbacks(self, figures: Figures) -> Figures:
        """Ends the callbacks' training. Gives the figures of the weights that they leave."""
        self.watchdog.at("running the callbacks at the end")
        if self.callbacks and self.callbacks.end(self.model.step, figures):
            self._figures, self._unsaved = None, self.model.step > 0
        return self._evaluated(self.watchdog.at, is_watched=False)

    def _save_at_end(self, interrupted: bool) -> Figures:
        figures = (self._figures or {}) if interrupted else self._evaluated(self.watchdog.at)
        recorded = figures
        if not interrupted and (self.model.step == self._last or self._why_stop()):
            figures = self._after_callbacks(figures)
        self._save()
        if self.model.step > self.progress.recorded_step:
            self._publish(recorded)  # after the save, so that a resume takes it back
        if self.callbacks and self.writer and self.callbacks.added_at == self.model.step:
            self.writer.records.add_to_last(self.callbacks.added)  # of an epoch that was cut short
        return figures

    def _finish(self, figures: Figures, interrupted: bool) -> dict[str, Any]:
        self.display.close()
        status = "finished" if self.model.step == self._last else "stopped"
        if interrupted:
            status = "interrupted"
        elif status == "stopped" and (why := self._why_stop()):
            status = "stopped_early"
            console.say(f"Stopped early: {why}.")
        result = self.summarizer.summary(self.model.step, figures, status)
        self.watchdog.at("writing the results")
        if self.writer:
            self.writer.results(result)
        for observer in self.observers:
            observer.finish(result)
            if observer.on_every_worker:  # the chief's report shows what the others wrote
                self.exchange(b"")
        return result
