"""Ragged and sparse tensors come back from their flat arrays as they were."""

import numpy as np
import pytest
import tensorflow as tf

from trainer import structures


def again(tensor, declared=None):
    form, parts = structures.parts_of(tensor, declared or tensor.shape)
    flat = structures.with_parts_apart(structures.Parts(form, parts))
    shapes = structures.nested_shapes({name: tuple(part.shape[1:]) for name, part in flat.items()})
    return tf.function(structures.nested, autograph=False)(flat), shapes


@pytest.mark.parametrize("seed", range(6))
def test_a_ragged_tensor(seed):
    random, depth, inner = np.random.default_rng(seed), 1 + seed % 3, (2,) * (seed % 2)
    lengths = [random.integers(0, 6, 4)]
    while len(lengths) < depth:
        lengths.append(random.integers(0, 4, lengths[-1].sum()))
    values = random.normal(size=(lengths[-1].sum(), *inner))
    given = tf.RaggedTensor.from_nested_row_lengths(values, lengths)
    found, shape = again(given)
    assert found.to_list() == given.to_list() and shape == (*[None] * depth, *inner)


@pytest.mark.parametrize("seed", range(4))
def test_a_sparse_tensor(seed):
    random, sizes = np.random.default_rng(seed), (5, 3, 7)[: 2 + seed % 2]
    dense = random.normal(size=sizes) * (random.random(sizes) < seed / 6)
    declared = tf.TensorShape([None] * (len(sizes) - 1) + [sizes[-1]])
    found, shape = again(tf.sparse.from_dense(dense), declared)
    assert np.array_equal(tf.sparse.to_dense(found), dense) and shape == tuple(declared[1:])


def test_lists_come_back_as_tuples_and_dicts_stay():
    flat = structures.by_position(list("abcdefghijk"))
    assert structures.nested(dict(sorted(flat.items()))) == tuple("abcdefghijk")
    assert structures.nested({"0": 1, "item": 2}) == {"0": 1, "item": 2}
    assert structures.nested(structures.as_one_row(np.arange(3))).tolist() == [0, 1, 2]
