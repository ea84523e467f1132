"""Every public optimizer and schedule of Keras, given to compile(), against plain Keras."""

import inspect
import random

import keras
import pytest
from keras import optimizers as o
from keras.optimizers import schedules as s

from tests.engine.beside_keras import assert_close, compiled, ours, stock
from trainer import UsageError


def by_layer():
    return o.OptimizerMap(o.Adam(0.02), {".*logits.*": o.SGD(0.1, momentum=0.5)})


MATCHING = {
    "Adadelta": lambda: o.Adadelta(1.0),
    "Adafactor": lambda: o.Adafactor(0.6),
    "Adagrad": lambda: o.Adagrad(0.1),
    "Adam": lambda: o.Adam(0.02, beta_1=0.8, beta_2=0.9, epsilon=0.01),
    "AdamW": lambda: o.AdamW(0.02, weight_decay=0.5),
    "Adamax": lambda: o.Adamax(0.02),
    "Ftrl": lambda: o.Ftrl(0.1, l1_regularization_strength=0.01, beta=0.1),
    "Lamb": lambda: o.Lamb(0.02, weight_decay=0.1),
    "Lion": lambda: o.Lion(0.02),
    "LossScaleOptimizer": lambda: o.LossScaleOptimizer(o.RMSprop(0.02)),
    "MultiOptimizer": lambda: o.MultiOptimizer(
        lambda v, a=o.Lion(0.01), b=o.SGD(s.InverseTimeDecay(0.2, 1, 1)): a if v.ndim == 1 else b  # noqa: B008
    ),
    "Muon": lambda: o.Muon(0.05, weight_decay=0.3, exclude_layers=["logits"]),
    "Nadam": lambda: o.Nadam(0.02),
    "OptimizerMap": lambda: o.MultiOptimizer(by_layer()),
    "RMSprop": lambda: o.RMSprop(0.02, momentum=0.5, centered=True),
    "SGD": lambda: o.SGD(0.1, momentum=0.9, nesterov=True),
    "ScheduleFreeAdamW": lambda: o.ScheduleFreeAdamW(0.05, warmup_steps=2, weight_decay=0.1),
    "CosineDecay": lambda: o.SGD(s.CosineDecay(0.0, 3, warmup_target=0.2, warmup_steps=2), 0.9),
    "CosineDecayRestarts": lambda: o.SGD(s.CosineDecayRestarts(0.2, 2)),
    "ExponentialDecay": lambda: o.Adam(s.ExponentialDecay(0.05, 2, 0.5, staircase=True)),
    "InverseTimeDecay": lambda: o.AdamW(s.InverseTimeDecay(0.05, 1, 0.5), weight_decay=0.5),
    "PiecewiseConstantDecay": lambda: o.RMSprop(s.PiecewiseConstantDecay([1], [0.05, 0.01])),
    "PolynomialDecay": lambda: o.SGD(s.PolynomialDecay(0.2, 3, power=2.0)),
}
# Subclasses of these are tried in tests/engine/optim/test_compiled_optimizer.py.
ABSTRACT = {"Optimizer", "LearningRateSchedule"}
# Options of every optimizer that are refused, with the flag that the refusal names.
REFUSED = {
    "use_ema": (True, "--ema"),  # the step keeps the one average that evaluation and export use
    "gradient_accumulation_steps": (2, "--grad_accum"),  # a step is one update
    "loss_scale_factor": (8.0, "--precision=mixed_float16"),  # the step scales the loss
}
SAMPLE = random.Random(0).sample(sorted(MATCHING), 2)


def test_every_public_class_is_placed():
    modules = keras.optimizers, keras.optimizers.schedules
    public = {n for m in modules for n, _ in inspect.getmembers(m, inspect.isclass) if n[0] != "_"}
    assert public == MATCHING.keys() | ABSTRACT


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in MATCHING]
)
def test_it_matches_keras_on_one_tower_and_on_three(name):
    build = compiled(lambda model: MATCHING[name]())
    want = stock(build)
    assert_close(ours(build)[0], want, build)
    assert_close(ours(build, towers=3, strategy="replicated")[0], want, build)


@pytest.mark.parametrize("option", REFUSED)
def test_an_option_that_the_step_has_taken_over_is_refused(option):
    value, flag = REFUSED[option]
    with pytest.raises(UsageError, match=f"`{option}`.*{flag}"):
        ours(compiled(lambda model: o.Adam(**{option: value})))
