"""What the walks through Keras's layers, losses and metrics share."""

import inspect
import random
from typing import NamedTuple

import keras
import numpy as np
import pytest

from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.data import ArraySplit, Examples

BATCH, STEPS, RATE = 13, 2, 0.1
CUTS = {1: [slice(0, 13)], 3: [slice(0, 5), slice(5, 9), slice(9, 13)]}  # by towers
TEST_ROWS, EVAL_BATCH = 17, 5


class Run(NamedTuple):
    first: list[np.ndarray]  # the model's weights, in their order
    last: list[np.ndarray]
    record: dict[str, float]
    evaluation: dict[str, float] | None
    meetings: tuple


def public_classes(module):
    """By their own names, so that an alias such as `MaxPool2D` adds none."""
    members = inspect.getmembers(module, inspect.isclass)
    return {kind.__name__ for name, kind in members if not name.startswith("_")}


def classes_of(cases):
    """A case is named for its class, with `_` and some words if it is a variant."""
    return {name.partition("_")[0] for name in cases}


def groups(cases, size, quick):
    """Parameters of names and --xla. Cases share a model, as tracing one costs less than many.

    The first group is a seeded sample of `quick` cases. The others are slow, and every fifth of
    them, from the first on, is compiled where it can be.
    """
    names = random.Random(0).sample(sorted(cases), len(cases))
    parts = [names[start : start + size] for start in range(quick, len(names), size)]
    slow = [
        pytest.param(part, "off" if n % 5 else "auto", id="-".join(part), marks=pytest.mark.slow)
        for n, part in enumerate(parts)
    ]
    return [pytest.param(names[:quick], "off", id="-".join(names[:quick]))] * bool(quick) + slow


def towers_for(xla):
    """Three towers trace the whole batch too, so one is tried only where XLA compiles it whole."""
    return (3,) if xla == "off" else tuple(CUTS)


def experiment_of(build, **flags):
    usual = {"batch_size": BATCH, "steps": STEPS, "xla": "off", "eval_batch_size": EVAL_BATCH}
    return open_experiment(Config(model=lambda spec: build(), **usual | flags))


def evaluated(experiment, test):
    return experiment.evaluator.evaluate(ArraySplit(Examples(*test)), "test")


def run(build, test, **flags):
    """It evaluates on the examples `test`, unless that is None."""
    with experiment_of(build, **flags) as experiment:
        first = experiment.task.model.get_weights()
        experiment.advance(STEPS)
        record, evaluation = experiment.take_metrics(), test and evaluated(experiment, test)
        meetings = experiment.facts[0].meetings
        return Run(first, experiment.task.model.get_weights(), record, evaluation, meetings)


def unexplained(run, is_weighted):
    """The meetings but for a mean's divisor, and a hinge's asking if all labels are 0 or 1."""
    known = {("All", 4), *[("Sum", 4)] * is_weighted}
    return [each for each in run.meetings if (each.op, each.size) not in known]


def compiled(model, **arguments):
    """Plain Keras runs it eagerly."""
    model.compile(keras.optimizers.SGD(RATE), run_eagerly=True, jit_compile=False, **arguments)
    return model


def rows(data, which):
    return keras.tree.map_structure(lambda array: array[which], data)


def by_path(model, values):
    """The number parts weights that have one path."""
    pairs = enumerate(zip(model.weights, values, strict=True))
    return {f"{weight.path} ({number})": value for number, (weight, value) in pairs}


def assert_same(got, want):
    """Up to float32's rounding. It names all that differ, and so the cases at fault."""
    wrong = {
        name: f"{np.ravel(got.get(name))[:3]} is not {np.ravel(value)[:3]}"
        for name, value in want.items()
        if name not in got or not np.allclose(got[name], value, rtol=1e-4, atol=2e-6)
    }
    assert want and not wrong, "\n".join(f"{name}: {how}" for name, how in wrong.items())
