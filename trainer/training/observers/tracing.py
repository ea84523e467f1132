"""`--trace_steps`: profiles single steps of the same compiled loop, and writes their timelines."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from trainer.base import console, files, internals
from trainer.base.errors import RunError, UsageError
from trainer.config import values
from trainer.engine.loop import Loop
from trainer.input.modes.mode import InputMode
from trainer.input.waits import InputWatch
from trainer.strategies.strategy import Strategy
from trainer.timeline import breakdown, chrome, profile, spans, trace_files, words
from trainer.timeline.placed import Placed
from trainer.timeline.programs import Programs
from trainer.timeline.stages import Stage
from trainer.training.observers.observer import Observer

_MOST_PRINTED = 5  # with more traced steps than this, the end of the run prints a typical one
_LARGE_BYTES = 1e9
_LINGER_SECONDS = 0.002  # for other threads to close their last events, which would be lost
_NO_GPU_EVENTS = (
    "The profiler saw no GPU kernels, so a GPU's times here are those of launching them. "
    "Check that CUPTI (libcupti) is installed and that this user may profile."
)


class Loops(Protocol):
    def at(self, done: int) -> tuple[int | None, Loop]:
        """The length bucket of the step after `done`, if there are such, and the loop for it."""


class Tracer(Observer):
    on_every_worker = True

    def __init__(
        self,
        folder: Path,
        spelled: str,
        done: int,
        last: int,
        loop: Loops,
        inputs: InputMode,
        strategy: Strategy,
        periods: Sequence[int],
        pipeline: Sequence[Stage] = (),
    ) -> None:
        """`spelled` is the flag's value. The run has `done` steps, and ends at step `last`.

        `periods` has the `every` of each phase.
        """
        self._periods, self._pipeline = periods, pipeline
        self.folder, self._last = folder, last
        self._loop, self._inputs, self._strategy = loop, inputs, strategy
        self._wanted = [range(1, last + 1)] if spelled == "all" else values.ranges(spelled)
        if (beyond := max(steps[-1] for steps in self._wanted)) > last:
            raise UsageError(
                f"--trace_steps={spelled} names step {beyond:,}, and the run ends at step "
                f"{last:,}. Trace an earlier step, or make the run longer."
            )
        self._worker, self._started_at = strategy.worker, done
        self._planned = self._count(range(done + 1, last + 1))
        self._written = 0
        self._watch = InputWatch(inputs.name, inputs.clock)
        self._programs = Programs()
        self._placed: dict[Loop, Placed] = {}
        had = trace_files.traced_steps(folder).get(self._worker, [])
        kept = sum(step <= done and self._is_wanted(step) for step in had)
        if missed := self._count(range(1, done + 1)) - kept:
            console.warn(
                f"--trace_steps={spelled}: the run resumes after step {done:,}, too "
                f"late to trace {missed:,} of these."
            )

    def limit(self, done: int) -> int | None:
        step = done + 1
        gaps = [max(steps.start - step, 1) for steps in self._wanted if step < steps.stop]
        return min(gaps, default=None)

    @contextlib.contextmanager
    def around_call(self, done: int) -> Iterator[bool]:
        step = done + 1
        self._watch.note_call(step - 1, self._inputs.waited)
        if not self._is_wanted(step):
            yield False
            return
        own = trace_files.folder_of(self.folder, self._worker)
        scratch = own / f"profile{files.PARTIAL}"
        shutil.rmtree(scratch, ignore_errors=True)  # a kill may have left one
        try:
            with (_profiling_mesh if self._strategy.store else _profiling)(scratch, step):
                yield True
            with self._watch.aside():
                self._write(
                    step, _keep(scratch, own / "xprof/plugins/profile" / f"step_{step:06d}")
                )
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def finish(self, summary: dict[str, Any]) -> None:
        unreached = self._count(range(summary["step"] + 1, self._last + 1))
        if unreached and summary["status"] == "stopped_early":
            console.warn(f"--trace_steps: the run stopped before {unreached:,} of these steps.")
        if self._worker or not self._written or self._planned <= _MOST_PRINTED:
            return
        steps = [
            s for s in trace_files.traced_steps(self.folder).get(0, []) if s > self._started_at
        ]
        if found := trace_files.summaries(self.folder, 0, steps):
            middle = trace_files.typical(found)
            place = trace_files.folder_of(self.folder, 0)
            console.say(
                f"{console.plural(self._written, 'timeline')} in {place}"
                f". Step {middle['step']:,} is typical:\n{words.describe(middle)}"
            )

    def _sets_up(self, step: int) -> bool:
        """Whether it is this process's first step of some phase, or of its length bucket."""
        start, loop = self._started_at, self._loop.at(step - 1)[1]
        is_new_phase = any(step % n == 0 and step - n <= start for n in self._periods)
        return is_new_phase or all(self._loop.at(d)[1] is not loop for d in range(start, step - 1))

    def _is_wanted(self, step: int) -> bool:
        return any(step in steps for steps in self._wanted)

    def _count(self, among: range) -> int:
        """The wanted steps among these. The ranges may overlap."""
        count, done = 0, among.start
        for steps in sorted(self._wanted, key=lambda steps: steps.start):
            count += len(range(max(steps.start, done), min(steps.stop, among.stop)))
            done = max(done, steps.stop)
        return count

    def _write(self, step: int, raw: bytes) -> None:
        strategy = self._strategy
        length, loop = self._loop.at(step - 1)
        read, devices = profile.read(internals.parse_profile(raw)), strategy.devices
        if strategy.store:
            names = strategy.store.mesh.names()
            devices = tuple(names[: len(names) // strategy.workers])
            found = spans.on_mesh(read, self._programs)
        else:
            if loop not in self._placed:
                self._placed[loop] = Placed(loop.placed, strategy.home)
            found = spans.of_step(read, self._placed[loop], self._programs)
        if not found:
            console.warn(f"The profiler saw no op of step {step:,}, so it has no timeline.")
            return
        first = self._sets_up(step)
        summary = {"step": step, "worker": self._worker} | ({"length": length} if length else {})
        summary |= breakdown.summarize(
            found, self._watch.speed(), devices, first, self._pipeline, bool(strategy.store)
        )
        blind = any(d.startswith("GPU") for d in devices) and not any(read.gpus.values())
        whole = summary | {"notes": [_NO_GPU_EVENTS] * blind}
        path = trace_files.path_of(self.folder, self._worker, step)
        text = json.dumps(chrome.trace(found, whole), separators=(",", ":"))
        files.write_text(path, text)
        self._written += 1
        if self._planned <= _MOST_PRINTED:
            console.say(f"Timeline of step {step:,}: {path}\n{words.describe(whole)}")
        # The second, as the first step's profile also holds the compiler's work.
        if self._written == 2 and (total := (len(text) + len(raw)) * self._planned) > _LARGE_BYTES:
            console.warn(
                f"Timelines of {self._planned:,} steps will take about {console.size(total)} of "
                "disk. A range such as --trace_steps=10-20 usually shows as much."
            )


@contextlib.contextmanager
def _profiling(folder: Path, step: int) -> Iterator[None]:
    profiler = tf.profiler.experimental
    with files.write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        profiler.start(str(folder), profiler.ProfilerOptions(python_tracer_level=0))
    except tf.errors.AlreadyExistsError:
        raise RunError(
            "--trace_steps needs TensorFlow's profiler, which is already running in this process. "
            "Stop it, or drop --trace_steps."
        ) from None
    try:
        with profiler.Trace(profile.MARKER, step_num=step, _r=1):
            yield
        time.sleep(_LINGER_SECONDS)
    except BaseException:
        profiler.stop(save=False)
        raise
    try:
        profiler.stop()
    except tf.errors.OpError as error:
        raise files.cannot_write(folder, error.message) from None


@contextlib.contextmanager
def _profiling_mesh(folder: Path, step: int) -> Iterator[None]:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with files.write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with jax.profiler.trace(folder, profiler_options=options):
        with jax.profiler.StepTraceAnnotation(profile.MARKER, step_num=step):
            yield
        time.sleep(_LINGER_SECONDS)


def _keep(scratch: Path, home: Path) -> bytes:
    """Moves the raw profile to a folder named for its step, as two steps may share a second."""
    written = next(scratch.rglob("*.xplane.pb"), None)
    if written is None:
        return b""
    with files.write_errors(home):
        home.mkdir(parents=True, exist_ok=True)
        return written.replace(home / written.name).read_bytes()
