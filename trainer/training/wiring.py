"""Makes the outer loop's parts, and hands each the values that it needs of the experiment."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.audit import flops
from trainer.base.errors import UsageError
from trainer.base.signals import StopRequest
from trainer.config import flagfile
from trainer.run_folder import directions
from trainer.run_folder.progress import Goals, Progress
from trainer.serving import sampling
from trainer.timeline.stages import Stage
from trainer.training.callbacks.runner import Callbacks
from trainer.training.controller import Agenda, Controller
from trainer.training.display import ProgressDisplay
from trainer.training.observers.auditor import Auditor
from trainer.training.observers.observer import Observer
from trainer.training.observers.reporter import Reporter
from trainer.training.observers.tensorboard import TensorBoard
from trainer.training.observers.tracing import Tracer
from trainer.training.pace import Intervals
from trainer.training.record_hook import RecordHook
from trainer.training.summary import Summarizer
from trainer.training.watchdog import Watchdog
from trainer.training.writer import RunWriter


def goals_of(experiment: Experiment) -> Goals:
    config, mode = experiment.config, experiment.config.best_mode
    if mode == "auto":
        mode = directions.mode_of(config.best_metric or "loss", experiment.metric_modes) or ""
    if not mode:
        raise UsageError(
            f"--best_metric={config.best_metric} does not say whether more of it is better. Give "
            "--best_mode=max or --best_mode=min."
        )
    return Goals(config.best_metric, mode, config.patience, config.target_accuracy)


@contextlib.contextmanager
def open_controller(
    experiment: Experiment,
    progress: Progress,
    path: Path,
    description: dict[str, Any],
    watchdog: Watchdog,
    stop: StopRequest,
    on_record: RecordHook,
    observed: bool = True,
    callbacks: Callbacks | None = None,
) -> Iterator[Controller]:
    config, strategy, agenda = experiment.config, experiment.strategy, _agenda(experiment)
    with contextlib.ExitStack() as stack:

        def opened(part: Any) -> Any:
            return stack.enter_context(contextlib.closing(part))

        writer = None
        if strategy.worker == 0:
            flags = flagfile.text(config, experiment.optimization.flags)
            flags, keep = flagfile.without_credentials(flags), config.keep_checkpoints
            model = experiment.network, experiment.step
            writer = opened(
                RunWriter(
                    path,
                    description,
                    flags,
                    *model,
                    progress,
                    keep,
                    experiment.adapted,
                    experiment.base,
                    all(map(experiment.runtime.is_gpu, experiment.layout.devices)),
                )
            )
        observers = list(map(opened, _observers(experiment, agenda, path))) if observed else []
        if callbacks and config.eval_every is None:  # the ends of epochs take the default's place
            every = dataclasses.replace(agenda.every, evaluate=0)
            agenda = dataclasses.replace(agenda, every=every)
        metrics = experiment.metric_names
        yield Controller(
            experiment,
            agenda,
            strategy.workers,
            strategy.exchange,
            progress,
            _summarizer(experiment, progress),
            on_record,
            writer,
            observers,
            opened(ProgressDisplay(metrics, experiment.step, agenda.last, bool(config.log_every))),
            watchdog,
            stop,
            callbacks,
        )


def _agenda(experiment: Experiment) -> Agenda:
    config, last, examples = (
        experiment.config,
        experiment.schedule.steps,
        experiment.data.epoch_size,
    )
    per_epoch = examples / config.batch_size if examples else None
    every = Intervals.of(
        last, per_epoch, config.log_every, config.eval_every, config.checkpoint_every
    )
    return Agenda(
        last,
        config.stop_after,
        every,
        goals_of(experiment),
        config.steps_per_loop,
        saves_together=experiment.strategy.is_sharded and experiment.strategy.workers > 1,
    )


def _summarizer(experiment: Experiment, progress: Progress) -> Summarizer:
    config, data, examples = experiment.config, experiment.data, experiment.data.examples
    choices = {
        "steps": experiment.schedule.steps,
        "model": config.model,
        "dataset": config.dataset,
        "strategy": config.strategy,
        "devices": experiment.all_devices,
        "micro_batches": experiment.split.micro_batches,
        "input": experiment.inputs.name,
        "xla": experiment.xla.level,
        "stands_in_for": experiment.data.stands_in_for,
    }
    if modes := experiment.metric_modes:
        choices["metric_modes"] = modes
    if experiment.layout.stages > 1:
        choices["stages"] = experiment.layout.stages
    return Summarizer(
        choices,
        config.batch_size * (examples / data.epoch_size if examples and data.epoch_size else 1),
        examples,
        experiment.layout.devices,
        [update.counters for update in experiment.state.updates],
        progress,
        has_target=bool(config.target_accuracy),
        take_norms=experiment.norms.take,
        tokens_per_example=experiment.data.context,
        step_flops=flops.in_a_step(experiment),
        peak_flops=flops.peak(experiment),
        offset=experiment.inputs.plan.offset,
    )


def _observers(experiment: Experiment, agenda: Agenda, path: Path) -> Iterator[Observer]:
    config, strategy, last = experiment.config, experiment.strategy, agenda.last
    if config.trace_steps:
        parts = experiment, experiment.inputs, strategy
        periods = [each.update.phase.every for each in experiment.updates if each.update.phase]
        cut = (
            experiment.pipelining.cut.stages
            if strategy.stages[1:] and experiment.pipelining
            else ()
        )
        stages = [Stage(strategy.stages[n], stage.in_words) for n, stage in enumerate(cut)]
        yield Tracer(path, config.trace_steps, experiment.step, last, *parts, periods, stages)
    if strategy.worker:
        return
    if not config.eager:
        yield Auditor(experiment, path)
    yield Reporter(path, experiment.pictures, lambda: sampling.for_report(experiment))
    if config.tensorboard:
        network = experiment.network
        weights = {name: network.variables[name] for name in network.trainable}
        flags = flagfile.all_shown(flagfile.applicable(config, experiment.optimization.flags))
        yield TensorBoard(path, flags, weights, agenda.every.evaluate, last)
