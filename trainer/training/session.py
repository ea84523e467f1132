"""One start of a training run: finds its folder, resumes it, and runs the controller."""

import contextlib
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.assembly import description, out_of_memory, overview
from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import Runtime, open_runtime
from trainer.base import console, garbage, stores
from trainer.base.errors import RunError, UsageError
from trainer.base.signals import stop_requests
from trainer.config import no_effect, rules
from trainer.config.flag import Trait, having
from trainer.config.schema import FLAGS, Config
from trainer.devices.layout import Layout
from trainer.engine.optim.guard import NotFinite
from trainer.input.loading import Data
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.progress import Goals, Progress, check_metrics
from trainer.training import agreement, forks, rehearsal, resume, wiring
from trainer.training.agreement import Opened
from trainer.training.callbacks import setup as callback_setup
from trainer.training.callbacks.runner import Callbacks
from trainer.training.record_hook import RecordHook
from trainer.training.replay import Replay
from trainer.training.watchdog import Watchdog


@garbage.kept_cheap
def run(
    config: Config, data: Data, layout: Layout, callbacks: Sequence[Any] = ()
) -> tuple[dict[str, Any], int]:
    """The summary, with `run_dir`, and the number of the signal that stopped the run, or 0."""
    _check_evaluation_flags(config, data)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(contextlib.closing(Watchdog(config.stall_seconds)))
        runtime = stack.enter_context(open_runtime(config, layout))
        runtime.strategy.watch(lambda: watchdog.where)
        stack.enter_context(out_of_memory.explained(runtime.split, runtime.strategy.home))
        now = description.describe(runtime.config, data, runtime.all_devices)
        runtime, opened = _resolved(runtime, now, stack)
        path, before, checkpoint, _, parent = opened
        config = runtime.config

        started = time.perf_counter()
        fork = (before or {}).get(forks.KEY)
        if parent and checkpoint:
            fork = now[forks.KEY] = forks.facts(config, data, parent, now, checkpoint.step)
        earlier = before or parent
        saved, pixels = checkpoint.values if checkpoint else None, earlier and earlier["pixels"]
        experiment = Experiment(
            runtime,
            data,
            saved,
            watchdog.building,
            pixels,
            callbacks,
            True,
            fork["offset"] if fork else 0,
        )
        stack.callback(experiment.close)
        watchdog.building("hashing the data")
        recorded = before["data"]["fingerprint"] if before else {}
        now["data"]["fingerprint"] = data.fingerprint(recorded, thorough=True)
        watchdog.at("starting")
        now = description.completed(now, experiment)
        if before:
            description.refuse_another_experiment(before, now, path)
        progress = (
            Progress.restored(checkpoint.progress, wiring.goals_of(experiment))
            if checkpoint and before
            else Progress(recorded_step=checkpoint.step if checkpoint else 0)
        )
        if parent and checkpoint:
            resume.check_steps(checkpoint.step, experiment.schedule.steps, config.stop_after)
            experiment.restore(forks.values(experiment, checkpoint.values, parent, now))
            checkpoint = saved = None
        of_callbacks = callback_setup.saved_state(experiment, saved) if saved else None
        if checkpoint:
            resume.check_steps(checkpoint.step, experiment.schedule.steps, config.stop_after)
            resume.check_micro_batches(
                checkpoint,
                experiment.split,
                config.resident_split,
                config.reshard,
                experiment.why_micro_batches_matter,
            )
            experiment.restore(resume.fitted(checkpoint, experiment.state.shapes()))
        hook = RecordHook(experiment, saved or {})
        del checkpoint, saved, opened
        progress.micro_batches = experiment.split.micro_batches
        progress.replicas = experiment.split.replicas
        progress.train_seconds += time.perf_counter() - started

        _check_metric_flags(experiment)
        _warn_of_idle_flags(experiment)
        runner = callback_setup.runner_of(experiment)
        rehearsal.check_signatures(experiment)
        overview.show(experiment, path)
        watchdog.building("trying an evaluation")
        rehearsal.try_evaluation(experiment)
        watchdog.at("starting")
        if runner:
            callback_setup.show(runner)
            stack.callback(runner.close)
            runner.begin(of_callbacks)
        described = description.with_start(before, now, experiment.step)
        return _train(
            experiment, progress, path, described, watchdog, hook, runner, fork if parent else None
        )


def _resolved(
    runtime: Runtime, now: dict[str, Any], stack: contextlib.ExitStack
) -> tuple[Runtime, Opened]:
    """Opens the run folder, which has the last word on the flags."""
    config, strategy = runtime.config, runtime.strategy
    agreement.check(strategy, config, now)
    opened = agreement.from_chief(strategy, lambda: _open_folder(runtime.config, now, stack))
    if opened.description and opened.checkpoint:
        config = resume.keep_settings(config, opened.settings or {})
        config = resume.keep_micro_batches(config, opened.checkpoint, strategy.replicas)
        config = resume.keep_optimizer(config, opened.description, now)
    return runtime._replace(config=config), opened


def _train(
    experiment: Experiment,
    progress: Progress,
    path: Path,
    described: dict[str, Any],
    watchdog: Watchdog,
    hook: RecordHook,
    callbacks: Callbacks | None,
    fork: dict[str, Any] | None,
) -> tuple[dict[str, Any], int]:
    """Runs the controller with all that writes and watches. Nothing is written before this.

    `fork` is given at the first start of one.
    """
    with (
        stop_requests() as stop,
        wiring.open_controller(
            experiment, progress, path, described, watchdog, stop, hook, callbacks=callbacks
        ) as controller,
    ):
        if fork:
            controller.begin_after(forks.parent_s_records(fork))
        replay = Replay(experiment, path, watchdog, stop)
        try:
            summary = controller.run()
        except RunError as error:
            message = replay.explained(error) if isinstance(error, NotFinite) else error
            saved = controller.kept_step()
            kept = f" The checkpoint of step {saved} is kept." if saved else ""
            raise RunError(f"{message}{kept}") from None
        except (Exception, SystemExit):
            if saved := controller.kept_step():
                console.warn(
                    f"The run has failed, and its checkpoint of step {saved} is kept. Once the "
                    f"cause is mended, it resumes with --run_dir={shlex.quote(str(path))}."
                )
            raise
        signal = stop.signal if summary["status"] == "interrupted" else 0
        return summary | {"run_dir": stores.with_urls(str(path))}, signal


def _open_folder(config: Config, now: dict[str, Any], stack: contextlib.ExitStack) -> Opened:
    path = stores.local(config.run_dir) if config.run_dir else folder.new_folder(config.model)
    before = stack.enter_context(folder.claimed(path))
    if before is None:
        return _new(config, path)
    checkpoint = Checkpoints(path, lazily=True).newest()
    if (
        checkpoint is None
        and (path / folder.WEIGHTS).exists()
        and folder.read_json(path / folder.SUMMARY).get("step")
    ):
        raise UsageError(
            f"{path} has results but no checkpoint, and starting again would overwrite them. "
            "Use another --run_dir."
        )
    if checkpoint is None:  # nothing was saved, so there is nothing to differ from
        return _new(config, path)
    description.refuse_another_experiment(before, now, path)
    description.warn_of_edits(before, now, path)
    description.warn_of_other_draws(before, now)
    resume.warn_of_other_rounding(config, path)
    if checkpoint.notice:
        console.say(f"resume   {checkpoint.notice}")
    return Opened(path, before, checkpoint, resume.own_settings(config, path))


def _new(config: Config, path: Path) -> Opened:
    return forks.opened(path, config.fork_from) if config.fork_from else Opened(path)


def _warn_of_idle_flags(experiment: Experiment) -> None:
    config, schedule = experiment.config, experiment.schedule
    no_effect.warn_of_replicas(config, experiment.strategy.replicas)
    no_effect.warn_of_steps(config, experiment.step, schedule.steps, schedule.decay_steps)


def _check_metric_flags(experiment: Experiment) -> None:
    """A misspelt metric is told now, and not at the first evaluation, which may be hours away."""
    config = experiment.config
    named = {config.best_metric, config.target_accuracy and "accuracy"} - {None}
    if experiment.held_out and not named <= set(experiment.metric_names):
        figures = experiment.evaluate()
        goals = Goals(config.best_metric, target_accuracy=config.target_accuracy)
        check_metrics(figures.get("validation") or figures["test"], goals)
    wiring.goals_of(experiment)


def _check_evaluation_flags(config: Config, data: Data) -> None:
    if not data.held_out():
        for name in sorted(
            set(having(FLAGS, Trait.HELD_OUT))
            - ({"eval_every", "eval_batch_size"} if data.named_sets else set())
        ):
            rules.refuse_if_given(
                config,
                name,
                "there is no test or validation data. Set --validation_split or --test_dataset",
            )
    elif config.patience and "validation" not in data.held_out():
        console.warn(
            "--patience is judging by test data, which flatters the result. Set --validation_split."
        )
