"""Hands the callbacks' runner what it needs of the experiment, and refuses what cannot work."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from trainer.assembly.callbacks import has_batch_hook
from trainer.assembly.experiment import Experiment
from trainer.base import console, internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.engine.optim import compiled_optimizer
from trainer.run_folder import checkpoint_keys
from trainer.training.callbacks import encoding, monitors, saved_optimizer
from trainer.training.callbacks.epochs import EpochMetrics, Epochs
from trainer.training.callbacks.layer_settings import LayerSettings
from trainer.training.callbacks.model_view import ModelView, OptimizerView, RunRate
from trainer.training.callbacks.runner import Callbacks, identity, logs_of
from trainer.training.callbacks.variables import Variables


def saved_state(experiment: Experiment, values: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
    """That of a checkpoint's callbacks. Refuses others than the experiment's."""
    arrays, callbacks = checkpoint_keys.callbacks_in(values), experiment.callbacks
    saved = encoding.from_arrays(arrays) if arrays else identity((), None)
    for what, now in identity(callbacks, _epochs(experiment) if callbacks else None).items():
        if saved[what] != now:
            raise UsageError(
                f"The run's {what} were {saved[what] or '(none)'} and are {now or '(none)'} now. "
                "To resume it, keep them as they were. Or start a new run with --init_from."
            )
    return saved if arrays else None


def runner_of(experiment: Experiment) -> Callbacks | None:
    if not (callbacks := experiment.callbacks):
        return None
    strategy, state = experiment.strategy, experiment.state
    counters = [update.counters for update in state.updates]
    network, compiled = experiment.network, compiled_optimizer.of(experiment.network)
    settings = (
        compiled_optimizer.unwrapped(compiled).get_config()
        if experiment.optimization.compiled and compiled
        else {}
    )
    optimizer = OptimizerView(
        lambda: max((each.read().updates for each in counters), key=int),
        settings or {"name": experiment.config.optimizer},
        compiled if experiment.facts[0].update else None,
    )
    runner = Callbacks(
        callbacks,
        ModelView(experiment.task.model, optimizer, lambda: saved_optimizer.with_state(experiment)),
        _rate(experiment),
        variables_of(experiment),
        _epochs(experiment),
        EpochMetrics([each.metrics for each in counters], experiment.metrics_of),
        experiment.schedule.steps,
        has_held_out=bool(experiment.held_out),
        evaluates=bool(experiment.held_out or experiment.data.named_sets)
        and experiment.config.eval_every != 0,
        each_step=any(map(has_batch_hook, callbacks)),
        worker=strategy.worker,
        workers=strategy.workers,
        exchange=strategy.exchange,
        gathered=experiment.gathered,
        settings=LayerSettings({**network.layers, **network.weights}, experiment.make_step_again),
        is_eager=experiment.config.eager,
        awaits_writer=network.has_summaries and not internals.summary_defaults()[0],
        live=network.live_optimizer,
    )
    _check(experiment, runner)
    return runner


def show(runner: Callbacks) -> None:
    console.say(
        f"control  {identity(runner.callbacks, None)['callbacks']}; "
        f"{float(runner.epochs.steps):.6g} steps an epoch"
        + ", each with an evaluation" * runner.evaluates
        + "; a hook for batches makes the host wait for every step" * runner.each_step
    )


def _epochs(experiment: Experiment) -> Epochs:
    config, examples = experiment.config, experiment.data.epoch_size
    if examples:
        return Epochs(Fraction(examples, config.batch_size))
    if steps := config.eval_every or config.log_every:
        return Epochs(Fraction(steps))
    raise UsageError(
        "Callbacks count epochs, and a generator has none. Give --eval_every or --log_every, whose "
        "steps then make one."
    )


def _rate(experiment: Experiment) -> RunRate:
    if experiment.facts[0].update:
        return _rate_in_train_step(experiment)
    main, why_fixed = experiment.schedule, ""
    schedules = [each.optimization.schedule for each in experiment.updates]
    peaks = [update.counters.peak for update in experiment.state.updates]
    compiled = compiled_optimizer.unwrapped(compiled_optimizer.of(experiment.network))
    if experiment.optimization.compiled and isinstance(compiled, keras.optimizers.MultiOptimizer):
        why_fixed = "a MultiOptimizer has several. Use one optimizer, with Task.groups"
    elif (kind := experiment.config.lr_schedule) != "constant":
        why_fixed = f"so does --lr_schedule={kind}. Use --lr_schedule=constant, or drop one"
    elif any(peak is None for peak in peaks):
        why_fixed = "the optimizer has a schedule of its own. Give it a plain rate"

    def scheduled() -> float:
        updates = experiment.state.counters.read().updates
        with tf.device(HOST):
            return float(main.rate(min(experiment.step, main.steps - 1), updates))

    if why_fixed:
        return RunRate(scheduled, why_fixed)
    shares = [each.peak / main.peak if main.peak else 1.0 for each in schedules]
    shown: Any = peaks[shares.index(1.0)]
    return RunRate(lambda: float(shown.numpy()), "", lambda: list(zip(peaks, shares, strict=True)))


def _rate_in_train_step(experiment: Experiment) -> RunRate:
    """That of the compiled optimizer, which the model's own step uses as it is."""
    optimizer = compiled_optimizer.of(experiment.network)
    rate = getattr(optimizer, "learning_rate", 0.0)

    def read() -> float:
        return float(np.asarray(getattr(optimizer, "learning_rate", 0.0)))

    if (path := experiment.network.path_of(rate)) is None:
        why = "`train_step` uses no `model.optimizer` with a plain rate. Set its own optimizers'"
        return RunRate(read, why)
    return RunRate(read, "", lambda: [(copy, 1.0) for copy in experiment.copies()[path]])


def variables_of(experiment: Experiment) -> Variables:
    loose = enumerate(experiment.loose.variables.values())
    return Variables(experiment.copies, {f"#{number}": [variable] for number, variable in loose})


def _check(experiment: Experiment, runner: Callbacks) -> None:
    """Now, and not at the end of the first epoch, which may be hours away."""
    training = dict.fromkeys([*experiment.metric_names, "learning_rate"], 0.0)
    watched = set(filter(None, map(monitors.watched_by, runner.callbacks)))
    is_evaluated = runner.evaluates and not watched <= training.keys()
    watches_held_out = any(name.startswith("val_") for name in watched)
    logged = logs_of(training, experiment.evaluate() if is_evaluated else {})
    may_have_grown = False
    for callback in runner.callbacks:
        if not may_have_grown:
            monitors.check(callback, logged)
        monitors.settle_mode(callback, experiment.metric_modes)
        is_stock = type(callback).__module__.startswith("keras.")
        may_have_grown |= not is_stock or "on_epoch_end" in vars(callback)
        if isinstance(callback, LearningRateScheduler | ReduceLROnPlateau):
            runner.rate.check_settable(type(callback).__name__)
        restores = isinstance(callback, EarlyStopping) and callback.restore_best_weights
        if restores and experiment.config.ema:
            raise UsageError(
                "`restore_best_weights` would restore the live weights, and under --ema it is "
                "their average that is scored and used. Drop it, and use --best_metric."
            )
    if watches_held_out and list(experiment.held_out) == ["test"]:
        console.warn(
            "A callback is judging by test data, which flatters the result. Set --validation_split."
        )
