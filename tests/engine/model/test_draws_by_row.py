"""The generator's statistics, and that a row's numbers do not depend on how the batch is cut."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import stats

from tests.support import largest_difference, toy
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.base import random_bits
from trainer.base.random_bits import Window

SHAPE = 512, 256


def centred_mask(key, stream, rate=0.5, signed=False):
    """With mean 0 and variance 1."""
    keys = random_bits.keys_of(SHAPE, key, stream)._replace(signed=signed)
    kept = keys.dropout(tf.ones(SHAPE), rate).numpy() > 0
    return (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))


def assert_standard_normal(scores):
    scores = np.ravel(scores)
    assert abs(scores.mean()) < 4.5 / np.sqrt(len(scores))
    assert abs(scores.std() - 1) < 4.5 / np.sqrt(2 * len(scores))
    assert np.abs(scores).max() < stats.norm.isf(1e-4 / len(scores)) + 1


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_a_mask_has_its_rate_and_no_pattern(rate):
    mask = centred_mask(7 << 32, 1, rate)
    for matrix in (mask, mask.T):
        assert_standard_normal(matrix.sum(1) / np.sqrt(matrix.shape[1]))
        # The variance of these is a test of all rectangles' corners, which two keys alone fail.
        products = matrix @ matrix.T / np.sqrt(matrix.shape[1])
        assert abs(products[np.triu_indices(len(matrix), 1)].std() - 1) < 0.02
    assert np.linalg.norm(mask, 2) < 1.03 * np.sqrt(SHAPE).sum()  # as a random matrix has it
    assert np.array_equal(mask, centred_mask(7 << 32, 1, rate, signed=True))


def test_masks_of_other_steps_layers_and_seeds_are_unrelated():
    places = itertools.product((0, 1, 2), range(4), (1, 2, 3))
    masks = np.array([centred_mask((seed << 32) + step, layer) for seed, step, layer in places])
    flat = masks.reshape(len(masks), -1)
    for shift in (0, 1, SHAPE[1]):  # also against the next column, and the next row
        products = flat @ np.roll(flat, shift, 1).T / np.sqrt(flat.shape[1])
        assert_standard_normal(products[np.triu_indices(len(masks), 1)])
    assert_standard_normal(masks[:, :64].sum(0) / 6)  # each unit over the draws


def test_neighbours_are_uniform_together():
    unit = random_bits.keys_of(SHAPE, 5, 1).unit(tf.float32).numpy()
    for pairs in (unit.reshape(-1, 2), unit.T.reshape(-1, 2)):
        cells, *_ = np.histogram2d(*pairs.T, 32, [(0, 1)] * 2)
        assert stats.chisquare(cells.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("axis", range(3))
def test_a_window_has_the_numbers_of_its_part_of_the_whole(axis):
    whole = random_bits.keys_of((5, 5, 5), 3, 4).bits().numpy()
    shape = [2 if each == axis else 5 for each in range(3)]
    part = random_bits.keys_of(shape, 3, 4, Window(axis, tf.constant(3, tf.int64), 5)).bits()
    assert np.array_equal(part, whole.take([3, 4], axis))


def normal(shape):
    return keras.random.normal(shape)


def in_a_loop(x):
    return tf.map_fn(lambda row: row + normal((6,)), x)


NOISES = {  # each takes rows of six numbers
    "dropout": lambda x: keras.random.dropout(x, 0.3),
    "one mask for the batch": lambda x: keras.random.dropout(x, 0.3, (1, None)),
    "as wide as a micro-batch is long": lambda x: x @ normal((6, 6)),
    "rows last": lambda x: x + ops.transpose(normal((6, x.shape[0]))),
    "rows folded": lambda x: x + ops.reshape(normal((x.shape[0] * 6,)), (-1, 6)),
    "rows folded inward": lambda x: (
        ops.transpose(ops.reshape(normal((6 * x.shape[0],)), (6, -1))) + x
    ),
    "a loop over rows": in_a_loop,
    "a Python loop": lambda x: ops.stack([row + normal((6,)) for row in ops.unstack(x)]),
    "TensorFlow's sampler": lambda x: x + keras.random.gamma(x.shape, 2.0),
    "a shuffle": lambda x: x + 0.5 * keras.random.shuffle(x),
}


def trained(noise, **flags):
    def build(spec):
        made = [layers.Lambda(noise, (6,)), layers.Dense(3, name="logits")]
        return keras.Sequential([keras.Input((6,)), *made], name="noisy")

    own = toy(data="plain_data", batch_size=12, steps=3, xla="off") | {"model": build}
    with open_experiment(Config(**own | flags)) as experiment:
        experiment.advance(3)
        return experiment.weights(), experiment.why_micro_batches_matter()


@pytest.mark.parametrize("name", NOISES)
def test_the_weights_do_not_depend_on_the_number_of_micro_batches(name):
    (one, told_of_one), (two, told) = trained(NOISES[name]), trained(NOISES[name], towers=2)
    assert largest_difference(one, two) < 1e-6
    assert told == told_of_one == []


@pytest.mark.parametrize("way", [{"grad_accum": 5, "xla": "on"}, {"towers": 5, "eager": True}])
def test_nor_on_micro_batches_of_two_sizes(way):
    noise = NOISES["dropout"]
    assert largest_difference(trained(noise)[0], trained(noise, **way)[0]) < 1e-6


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("name", ["a loop over rows", "TensorFlow's sampler"])
def test_no_two_rows_share_their_numbers(name, per_example):
    noise = NOISES[name]
    seen = []

    def noting(x):
        drawn = noise(x * 0) if x.shape[0] else x
        with tf.control_dependencies(
            [tf.py_function(lambda d: seen.extend(d.numpy()), [drawn], [])]
        ):
            return x + tf.identity(drawn)

    own = toy(data="plain_data", batch_size=12, steps=1, xla="off", towers=2)
    made = [keras.Input((6,)), layers.Lambda(noting, (6,)), layers.Dense(3)]
    made[1].per_example = per_example
    with open_experiment(Config(**own | {"model": lambda spec: keras.Sequential(made)})) as run:
        seen.clear()
        run.advance(1)
        assert len(np.unique(seen, axis=0)) == len(seen) == 12
        assert bool(run.why_micro_batches_matter()) == per_example
