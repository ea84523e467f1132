"""Which bucket and examples each step has, and sequences that come as lists."""

import numpy as np
import pytest
import tensorflow as tf
from trainer.input import sequences, sources
from trainer.input.length_buckets import LengthBuckets, sorted_into
from trainer.input.loading import open_data

from trainer import Config, UsageError
from trainer.assembly.lengths import in_words


def drawn(case):
    """Random lengths, limits and a batch size, with some buckets tiny or empty."""
    random = np.random.default_rng(case)
    limits = sorted({*random.integers(1, 40, random.integers(5)).tolist(), 40})
    lengths = np.minimum(random.geometric(random.uniform(0.03, 0.3), random.integers(1, 300)), 40)
    return limits, lengths - random.integers(2), int(random.integers(1, 20))


def order_of(limits, lengths, batch, seed=0):
    return LengthBuckets(sorted_into(limits, lengths, batch), ["inputs"], 40, batch, seed)


@pytest.mark.parametrize("case", range(40))
def test_every_example_fits_its_step_and_comes_once_an_epoch(case):
    limits, lengths, batch = drawn(case)
    order, steps = order_of(limits, lengths, batch, case), 5 * len(lengths) // batch + 8
    assert sorted(np.concatenate([ids for _, ids in order.buckets])) == list(range(len(lengths)))
    assert all(len(ids) >= min(batch, len(lengths)) for _, ids in order.buckets)

    ids, epochs = order.examples_at(0, steps, range(batch))
    at = np.array(order.lengths_at(0, steps))
    assert (lengths[ids] <= at[:, None]).all()
    for length, own in order.buckets:
        seen, whole = ids[at == length].ravel(), (at == length).sum() * batch // len(own)
        for epoch in range(whole):
            assert sorted(seen[epoch * len(own) :][: len(own)]) == list(own)
        assert list(epochs[at == length].ravel()) == [n // len(own) for n in range(len(seen))]
    for epoch in range(1, 5):  # by an epoch's end, each bucket has given all the batches it can
        filled = {length: epoch * len(own) // batch for length, own in order.buckets}
        assert {n: (at[: sum(filled.values())] == n).sum() for n in filled} == filled

    # Any steps and rows can be had alone, as a resume and a worker ask for them.
    start, rows = steps // 2, range(batch // 2, batch)
    again = order_of(limits, lengths, batch, case)
    assert np.array_equal(again.examples_at(start, 3, rows)[0], ids[start:][:3, rows.start :])
    assert again.lengths_at(start, 3) == list(at[start:][:3])


def test_buckets_are_interleaved_at_random_by_the_seed_and_the_epoch():
    lengths = np.repeat([5, 30], [600, 200])
    epochs = np.array([order_of([8, 40], lengths, 4, seed).lengths_at(0, 2000) for seed in (0, 1)])
    is_long = epochs.reshape(20, 200) == 40
    assert len({row.tobytes() for row in is_long}) == 20
    np.testing.assert_allclose(is_long.reshape(20, 4, 50).mean((0, 2)), 0.25, atol=0.04)
    assert (is_long[:, 1:] & is_long[:, :-1]).mean() == pytest.approx(0.25**2, abs=0.015)
    assert len(order_of([8, 40], lengths, 4).lengths_at(10**12, 3)) == 3


@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [
        ([1, 2, 2, 3, 4, 4, 5, 8, 6], {2: [0, 1, 2], 4: [3, 4, 5], 8: [6, 7, 8]}),
        ([1, 1, 1, 7, 7, 7], {2: [0, 1, 2], 8: [3, 4, 5]}),
        ([2, 1, 1, 1, 4, 8], {2: [1, 2, 3], 8: [0, 4, 5]}),
        ([1, 3, 3, 3], {4: [0, 1, 2, 3]}),
        ([1, 3], {4: [0, 1]}),
    ],
)
def test_a_bucket_with_less_than_a_batch_takes_from_below_or_joins_the_next(lengths, wanted):
    assert {n: list(ids) for n, ids in sorted_into([2, 4, 8], np.array(lengths), 3)} == wanted


def test_the_opening_line_names_a_bucket_that_is_not_used():
    order = order_of([2, 10, 40], np.array([1, 9, 9, 30, 30]), 2)
    assert in_words(order, [2, 10, 64]) == (
        "3 at 10, 2 at 40: 45% fewer positions than at 40, in inputs; too few examples for a "
        "bucket at 2"
    )


def test_only_the_end_of_a_row_is_padding():
    rows = np.array([[0, 3, 0, 0], [0, 0, 0, 0], [1, 0, 0, 2], [1, -1, -1, 0]])
    assert list(sequences.lengths("inputs", rows)) == [2, 0, 4, 3]
    assert list(sequences.lengths("labels (tags)", rows)) == [2, 0, 4, 1]
    assert list(sequences.lengths("labels", np.stack([rows * 0.0, rows], -1))) == [2, 0, 4, 3]


ROWS, PADDED = [[1, 2], [], [3, 4, 5]], [[1, 2, 0, 0], [0, 0, 0, 0], [3, 4, 5, 0]]


def opened(dataset, **flags):
    return open_data(Config(model="mlp", dataset=dataset, **{"length_buckets": "2,4"} | flags))[1]


@pytest.mark.parametrize(
    "form",
    [list, lambda rows: np.array(rows, object), lambda rows: tf.ragged.constant(rows, tf.int64)],
)
def test_lists_of_inputs_labels_and_weights_are_padded_to_the_last_bucket(form):
    train = {"words": form(ROWS), "age": np.ones((3, 7))}, form(ROWS), form(ROWS)
    test = {"words": [[6]], "age": np.ones((1, 7))}, [[7]], [[0.5]]
    data = opened((train, test))
    inputs, labels, weights = data.dataset.train.take(np.arange(3))
    assert inputs["words"].tolist() == labels.tolist() == weights.tolist() == PADDED
    assert inputs["words"].dtype.kind == labels.dtype.kind == "i"
    assert data.spec.input_shape == {"words": (None,), "age": (7,)}
    held = [array.tolist() for array in data.dataset.test.take(np.arange(1)).arrays()]
    assert held[1:] == [[[6, 0, 0, 0]], [[7, 0, 0, 0]], [[0.5, 0, 0, 0]]]


def test_new_sequences_are_padded_as_the_training_set_was(in_tmp):
    layout = opened((ROWS, [0, 1, 0])).layout
    (in_tmp / "new.py").write_text("def rows():\n    return [[1], [2, 3]]\n")
    np.save("narrow.npy", [[1, 0], [2, 3]])
    for name in ("new.py:rows", "narrow.npy"):
        split = sources.open_inputs(sources.Request(name), layout)
        assert split.take(np.arange(2)).inputs.tolist() == [[1, 0, 0, 0], [2, 3, 0, 0]]


@pytest.mark.parametrize(
    ("inputs", "flags", "words"),
    [
        (ROWS, {"length_buckets": "2"}, r"x_train\[2\] has length 3.*Add a longer bucket"),
        (ROWS, {"length_buckets": None}, "or pass --length_buckets"),
        (np.array(ROWS, object), {"length_buckets": None}, "or pass --length_buckets"),
        (ROWS, {"length_buckets": "4,2"}, "greater than the one before"),
        ([["a"], ["b", "c"], []], {}, "not a sequence of numbers"),
        ([np.ones((1, 2)), np.ones((2, 3)), []], {}, "Only the first axis"),
    ],
)
def test_refusals(inputs, flags, words):
    with pytest.raises(UsageError, match=words):
        opened((inputs, [0, 1, 0]), **flags)
