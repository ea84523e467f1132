"""Trains one model twice, with all of its data as the global batch: here, and in plain Keras."""

from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer import Config, Task
from trainer.assembly.experiment import open_experiment

STEPS = 3


class Run(NamedTuple):
    start: list[np.ndarray]
    end: list[np.ndarray]
    last_step: dict[str, float]
    evaluation: dict[str, float]
    spec: Any = None
    model: Any = None


def rows_in(split):
    return len(keras.tree.flatten(split[0])[0])


def ours(build, data, **flags):
    """`data` is a training split and a test split."""
    usual = {"dataset": data, "batch_size": rows_in(data[0]), "steps": STEPS, "xla": "off"}
    with open_experiment(Config(model=build, **usual | flags)) as experiment:
        start = _weights(experiment)
        experiment.advance(experiment.schedule.steps - 1)
        experiment.take_metrics()
        experiment.advance(1)
        figures = experiment.take_metrics(), experiment.evaluate()["test"]
        return Run(start, _weights(experiment), *figures, experiment.data.spec)


def _weights(experiment):
    with experiment.gathered():
        return experiment.task.model.get_weights()


def by_keras(build, data, like, steps=STEPS, class_weight=None, eval_batch_size=None):
    """From the first weights of the run `like`."""
    model = build(like.spec)
    model = model.model if isinstance(model, Task) else model
    train, test = (keras.tree.map_structure(_as_tensor, split) for split in data)
    model.run_eagerly, model.jit_compile = True, False
    if not model.built:
        model(train[0])
    model.set_weights(like.start)
    # Keras's optimizers go wrong on a table's row that is looked up twice, unless it is dense.
    apply = model.optimizer.apply_gradients
    model.optimizer.apply_gradients = lambda pairs: apply(
        [(tf.convert_to_tensor(gradient), weight) for gradient, weight in pairs]
    )
    for _ in range(steps):
        model.reset_metrics()
        logs = model.train_on_batch(*train, class_weight=class_weight, return_dict=True)
    size = eval_batch_size or rows_in(test)
    figures = model.evaluate(*test[:2], size, 0, *test[2:], return_dict=True)
    return Run(like.start, model.get_weights(), logs, figures, like.spec, model)


def distance(left, right):
    pairs = zip(left, right, strict=True)
    return max(float(np.abs(a - b).max()) for a, b in pairs)


def assert_same_weights(got, want, share=1e-3):
    """Within a share of how far the weights moved."""
    moved = distance(want.start, want.end)
    apart = distance(got.end, want.end)
    assert moved > 1e-4 and apart < share * moved, (apart, moved)


def assert_same_figures(got, want, share=2e-4):
    """`got` may have more of them."""
    want = {name: float(value) for name, value in want.items()}
    got = {name: got.get(name) for name in want}
    assert got == pytest.approx(want, rel=share, abs=1e-6), (got, want)


def assert_same(got, want):
    assert_same_weights(got, want)
    assert_same_figures(got.last_step, want.last_step)
    assert_same_figures(got.evaluation, want.evaluation)


def assert_as_keras(build, data, *ways, **keras_options):
    """Each way is a dict of flags. It returns the last run."""
    runs = [ours(build, data, **way) for way in ways]
    want = by_keras(build, data, runs[0], **keras_options)
    for run in runs:
        assert_same(run, want)
    return runs[-1]


def _as_tensor(array):
    is_text = array.dtype.kind in "OU"
    return keras.ops.convert_to_tensor(array, "string") if is_text else array
