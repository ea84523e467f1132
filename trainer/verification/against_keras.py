"""Takes each step with the engine and with plain Keras, from the same weights and on the same rows.

As Keras starts every step from the engine's weights, rounding does not build up. Its optimizers
keep their own state.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.assembly import adapted, lengths, model_loading, phases, warm_start
from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.base.device_names import HOST
from trainer.base.errors import RunError, UsageError
from trainer.batching import Rows
from trainer.config.schema import Config
from trainer.data import Split
from trainer.engine import pixels
from trainer.engine.loss import example_weights, model_steps, task_batch, task_checks
from trainer.engine.model.network import Network
from trainer.engine.optim import muon
from trainer.input import generators, order, stored
from trainer.input.loading import Data
from trainer.randomness import ExampleDraws, seed_of_phase
from trainer.verification import held_draws, runs, step_difference
from trainer.verification.outcome import Outcome, in_one_line
from trainer.verification.reference.loop import Given, Reference, Update
from trainer.verification.reference.optimizers import Weight
from trainer.verification.runs import Weights
from trainer.verification.step_difference import Difference
from trainer.verification.ways import KERAS, micro_batches


class _Incomparable(Exception):
    """Says why, in one line."""


class _State(NamedTuple):
    weights: Weights
    rows: Weights
    loss_scales: Sequence[float] = ()  # of each phase
    skipped: Sequence[int] = ()  # each phase's updates so far

    def by_name(self) -> Weights:
        return self.weights | {f"the row state {name}": v for name, v in self.rows.items()}


@dataclass
class _EngineRun:
    raw_pixels: frozenset[str]
    states: list[_State]  # before the first step, and after each
    # Of each step and phase. None if it made no update.
    losses: list[list[float | None]] = field(default_factory=list)


def check(config: Config, data: Data, facts: runs.ModelFacts) -> Outcome:
    outcome = Outcome(KERAS)
    try:
        if facts.unseeded:
            raise _Incomparable("the model draws from TensorFlow's own generator")
        if facts.random:
            outcome.notes.append("random layers were held at one fixed draw on both sides")
        with held_draws.in_the_engine():
            if micro_batches(config) > 1 and _cut_matters(config, data, facts):
                config = config.replace(towers=1, grad_accum=1)
                outcome.notes.append("both sides took the whole batch as one micro-batch")
            _judge(outcome, config, data)
    except _Incomparable as reason:
        return Outcome(KERAS, skipped=str(reason))
    except tf.errors.ResourceExhaustedError:
        return Outcome(KERAS, skipped="the whole batch does not fit. Lower --batch_size")
    return outcome


def _cut_matters(config: Config, data: Data, facts: runs.ModelFacts) -> bool:
    """Whether it still does with the draws held."""
    if not facts.random:
        return bool(facts.why_micro_batches_matter)
    with runs.opened(config, data) as experiment:
        return bool(experiment.why_micro_batches_matter())


def _judge(outcome: Outcome, config: Config, data: Data) -> None:
    own = _differences(config, data)
    outcome.largest = max(each.largest for each in own.values())
    strict = _first({step: each.strict for step, each in own.items()})
    if not strict or config.precision == "float64":
        outcome.mismatch = strict
        return
    rough = _first({step: each.rough for step, each in own.items()})
    try:
        wide = _differences(config.replace(precision="float64", loss_scale=None), data)
    except Exception as error:  # a model may fail in any way in a type it never met
        reason = str(error) if isinstance(error, _Incomparable) else in_one_line(error)
        outcome.notes.append(
            f"only the loss and its fall in each step were judged, for want of float64 ({reason})"
        )
        outcome.mismatch = rough
        return
    outcome.largest_float64 = max(each.largest for each in wide.values())
    # Float64 has other kernels, no casts and no loss scale, so it cannot excuse a large difference.
    outcome.mismatch = _first({step: each.strict for step, each in wide.items()}) or rough


def _first(found: dict[int, str]) -> tuple[int, str] | None:
    return next(((step, what) for step, what in found.items() if what), None)


def _differences(config: Config, data: Data) -> dict[int, Difference]:
    run = _run_engine(config, data)
    if all(loss is None for step in run.losses for loss in step):
        raise _Incomparable("no step made an update. Raise --steps, or lower any --loss_scale")
    try:
        with open_runtime(config), tf.device(HOST):
            return dict(_follow(run, config, data))
    except tf.errors.ResourceExhaustedError:
        raise
    except Exception as error:  # the engine runs some models that Keras cannot
        raise _Incomparable(f"plain Keras cannot run it ({in_one_line(error)})") from error


def _run_engine(config: Config, data: Data) -> _EngineRun:
    def state_of(experiment: Experiment) -> _State:
        counters = [update.counters for update in experiment.state.updates]
        return _State(
            runs.numeric(experiment.network.values()),
            {name: variable.numpy() for name, variable in experiment.state.rows.items()},
            [1.0 if c.loss_scale is None else float(c.loss_scale.numpy()) for c in counters],
            [0 if c.skipped_steps is None else int(c.skipped_steps.numpy()) for c in counters],
        )

    try:
        with runs.opened(config, data) as experiment:
            run = _EngineRun(experiment.pixels.raw, [state_of(experiment)])
            if config.precision == "float64" and (
                narrow := runs.stays_narrow(run.states[0].weights)
            ):
                raise _Incomparable(narrow)
            names = [f"{name}_loss" for name in experiment.state.phases] or ["loss"]
            for _ in range(experiment.schedule.steps):
                experiment.advance(1)
                run.losses.append(list(map(experiment.take_metrics().get, names)))
                run.states.append(state_of(experiment))
    except (UsageError, RunError) as error:  # from a held draw or the one micro-batch
        raise _Incomparable(in_one_line(error)) from error
    return run


def _follow(run: _EngineRun, config: Config, data: Data) -> Iterator[tuple[int, Difference]]:
    with runs.quietly():
        network, storer = _second_build(config, data)
    if model_steps.is_used(network.task, training=True):
        yield from _follow_fit(run, config, data, network, storer)
        return
    matrices = muon.hidden_matrices(network) if config.optimizer == "muon" else {}
    weights = {
        path: Weight(
            network.variables[path],
            network.layer_of(path) or "",
            matrices[path].input_axes if path in matrices else None,
        )
        for path in network.trainable
    }
    pixels.leave_raw(network.task, run.raw_pixels)  # for a `prepare` that calls the default one
    reference = Reference(config, network.task, data.spec, data.epoch_size, weights, run.raw_pixels)
    steps = zip(
        run.losses, itertools.pairwise(run.states), _rows(config, data, storer), strict=True
    )
    seed_of = (
        functools.partial(seed_of_phase, config.seed) if phases.declared(network.task) else None
    )
    for done, (losses, (before, after), rows) in enumerate(steps):
        network.assign(before.weights)
        row_state = {name: tf.constant(value) for name, value in before.rows.items()}
        draws = functools.partial(_draws, rows, seed_of or (lambda *_: config.seed))
        skipped = np.subtract(after.skipped, before.skipped).tolist()
        with held_draws.installed():
            made = reference.step(done, Given(rows, draws, before.loss_scales, skipped), row_state)
        theirs = _State(
            runs.numeric(network.values()),
            {name: np.asarray(row_state[name], v.dtype) for name, v in before.rows.items()},
        )
        states = before.by_name(), after.by_name(), theirs.by_name()
        pairs, gradients = _paired(losses, made), _summed(made)
        yield done + 1, step_difference.between(*states, pairs, gradients, config.precision)


def _follow_fit(
    run: _EngineRun, config: Config, data: Data, network: Network, storer: stored.Storer
) -> Iterator[tuple[int, Difference]]:
    """For a model with its own `train_step`, Keras's `fit` itself takes each step."""
    task, spec, model = network.task, data.spec, network.task.model
    pixels.leave_raw(task, run.raw_pixels)
    model.run_eagerly, model.jit_compile = True, False
    class_weights = example_weights.by_class_number(config.class_weight, spec)
    steps = zip(itertools.pairwise(run.states), _rows(config, data, storer), strict=True)
    for step, ((before, after), rows) in enumerate(steps, 1):
        network.assign(before.weights)
        rows = rows.map(tf.convert_to_tensor)
        batch = task_batch.to_batch(task, spec, rows, config.seed, True, config.augment).batch
        given = tf.data.Dataset.from_tensors(model_steps.data_of(task, spec, batch, class_weights))
        with held_draws.installed():
            model.fit(given, verbose=0, shuffle=False)
        if task_checks.overrides(task, "after_update"):
            task.after_update(tf.constant(step, tf.int64))
        states = before.weights, after.weights, runs.numeric(network.values())
        yield step, step_difference.between(*states, [], {}, config.precision)


def _draws(rows: Rows, seed_of: Callable[..., Any], phase: int, count: int) -> ExampleDraws:
    seed = seed_of(phase, tf.constant(count, tf.int64))
    return ExampleDraws(seed, tf.constant(rows.epochs), tf.constant(rows.ids))


def _paired(losses: list[float | None], made: list[list[Update]]) -> list[tuple[float, float]]:
    """Each side's mean loss, for each phase that either ran."""
    theirs = [float(np.mean([u.loss for u in own])) if own else None for own in made]
    return [
        (np.nan if a is None else a, np.nan if b is None else b)
        for a, b in zip(losses, theirs, strict=True)
        if (a, b) != (None, None)
    ]


def _summed(made: list[list[Update]]) -> Weights:
    total: Weights = {}
    for update in itertools.chain(*made):
        total |= {path: total.get(path, 0) + each for path, each in update.gradients.items()}
    return total


def _second_build(config: Config, data: Data) -> tuple[Network, stored.Storer]:
    """The network only gives the weights the names that the first build's have."""
    task = model_loading.load_task(config, data.spec, data.reading)
    model_steps.adopt(task)
    storer, train = stored.Storer(task, config.precision), data.dataset.train
    sample = storer(data.sample)
    with adapted.stand_ins(task.model):
        phases.build(task, data.spec, sample, config)
    network = Network(task)
    first = storer.split(train) if isinstance(train, Split) else data.stored_start(storer)
    if task_checks.labels_become_floats(task, data.spec):
        first = stored.with_float_targets(first, config.precision)
    warm_start.initialize(network, first, config.init_from, None)
    return network, storer


def _rows(config: Config, data: Data, storer: stored.Storer) -> Iterator[Rows]:
    train, steps = data.dataset.train, config.steps or 1
    positions = np.arange(steps * config.batch_size, dtype=np.int64).reshape(steps, -1)
    if isinstance(train, Split) and (
        buckets := lengths.buckets_of(config, storer.split(train), storer(data.sample))
    ):
        every = buckets.examples_at(0, steps, range(config.batch_size))
        for length, ids, epochs in zip(buckets.lengths_at(0, steps), *every, strict=True):
            yield Rows(buckets.cut(storer(train.take(ids)), length), ids, epochs)
        return
    if isinstance(train, Split):
        for own in positions:
            ids, epochs = order.examples_at(own, len(train), config.seed)
            examples = data.crops.take(ids, epochs) if data.crops else train.take(ids)
            yield Rows(storer(examples), ids, epochs)
        return
    numbers = range(1, steps + 1)
    made = generators.rows(train, config.batch_size, config.seed, numbers, 0, lambda _: None)
    with contextlib.closing(made):
        yield from (rows._replace(examples=storer(rows.examples)) for rows in made)
