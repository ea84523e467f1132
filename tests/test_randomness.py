import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from trainer.randomness import ExampleDraws, LayerDraws

COUNT = 20_000
SEEDS = keras.random.SeedGenerator(1)


def layer_draws(key):
    with LayerDraws(lambda: key).installed():
        return {
            "uniform": keras.random.uniform((COUNT,), -1, 3, seed=SEEDS),
            "again": keras.random.uniform((COUNT,), -1, 3, seed=SEEDS),
            "normal": keras.random.normal((COUNT,), 1, 2),
            "truncated": keras.random.truncated_normal((COUNT,), 1, 2),
            "randint": keras.random.randint((COUNT,), 2, 7),
            "categorical": keras.random.categorical(
                np.log([[0.2, 0.3, 0.5]], dtype="float32"), COUNT
            )[0],
            "dropout": keras.random.dropout(tf.ones(COUNT), 0.2),
            "shuffle": keras.random.shuffle(tf.range(50)),
            "fixed": keras.random.uniform((5,), seed=7),
            "seed": SEEDS.next(),
        }


@pytest.fixture(scope="module")
def drawn():
    return {name: np.array(value) for name, value in layer_draws(tf.constant(5, tf.int64)).items()}


def test_layer_draws_have_their_distributions(drawn):
    for name, law in [
        ("uniform", stats.uniform(-1, 4)),
        ("normal", stats.norm(1, 2)),
        ("truncated", stats.truncnorm(-2, 2, 1, 2)),
    ]:
        assert stats.kstest(drawn[name], law.cdf).pvalue > 0.001
    assert stats.chisquare(np.bincount(drawn["randint"])[2:]).pvalue > 0.001
    assert (
        stats.chisquare(np.bincount(drawn["categorical"]), COUNT * np.array([0.2, 0.3, 0.5])).pvalue
        > 0.001
    )
    assert set(drawn["dropout"]) == {0, 1.25} and drawn["dropout"].mean() == pytest.approx(
        1, abs=0.02
    )
    assert sorted(drawn["shuffle"]) == list(range(50)) != list(drawn["shuffle"])
    assert abs(np.corrcoef(drawn["uniform"], drawn["again"])[0, 1]) < 0.03


def test_xla_gives_the_same_draws(drawn):
    for name, value in tf.function(layer_draws, jit_compile=True, autograph=False)(
        tf.constant(5, tf.int64)
    ).items():
        np.testing.assert_allclose(value, drawn[name], atol=2e-5, err_msg=name)


def test_another_key_changes_all_but_an_integer_seed(drawn):
    other = layer_draws(tf.constant(6, tf.int64))
    assert [name for name in drawn if np.array_equal(other[name], drawn[name])] == ["fixed"]


def example_draws(seed, epoch, ids):
    ids = tf.constant(ids, tf.int64)
    return ExampleDraws(seed, tf.zeros_like(ids) + epoch, ids)


def test_an_example_draws_the_same_in_any_batch():
    whole = example_draws(1, 2, range(10)).uniform((3,)).numpy()
    assert np.array_equal(example_draws(1, 2, [7, 4]).uniform((3,)), whole[[7, 4]])
    for seed, epoch in [(2, 2), (1, 3), (2, 1)]:
        assert not np.isin(example_draws(seed, epoch, range(10)).uniform((3,)), whole).any()


def test_example_draws_are_uniform_and_unrelated():
    draws = example_draws(0, 0, range(4000))
    first, second = draws.uniform((5,)).numpy(), draws.normal((5,)).numpy()
    assert stats.kstest(first.ravel(), "uniform").pvalue > 0.001
    assert stats.kstest(second.ravel(), "norm").pvalue > 0.001
    columns = np.c_[first, second, np.roll(first, 1, axis=0)]
    assert np.abs(np.corrcoef(columns.T) - np.eye(15)).max() < 0.07


def noise(_=None):
    return keras.random.uniform((4,), seed=SEEDS)


def in_while_loop():
    def body(index, rows):
        return index + 1, rows.write(index, noise())

    rows = tf.TensorArray(tf.float32, 3)
    return tf.while_loop(lambda index, _: index < 3, body, (0, rows))[1].stack()


LOOPS = {
    "while_loop": in_while_loop,
    "scan": lambda: keras.ops.scan(lambda c, _: (c, noise()), tf.zeros(4), tf.zeros(3))[1],
    "vectorized_map": lambda: keras.ops.vectorized_map(noise, tf.zeros(3)),
    "nested": lambda: keras.ops.map(lambda _: in_while_loop(), tf.zeros(3)),
    "branch": lambda: tf.map_fn(lambda x: tf.cond(x < 1, noise, noise), tf.zeros(3)),
}


def traced(function, xla=False):
    """The result, and the draws that made it."""
    made = []

    def run(key):
        made.append(LayerDraws(lambda: key))
        with made[0].installed():
            return function()

    return tf.function(run, jit_compile=xla, autograph=False)(tf.constant(5, tf.int64)), made[0]


def test_each_iteration_of_a_loop_draws_anew_with_and_without_xla():
    def loops():
        return {name: loop() for name, loop in LOOPS.items()}

    (plain, _), (compiled, _) = traced(loops), traced(loops, xla=True)
    numbers = np.concatenate([np.ravel(each) for each in plain.values()])
    assert len(set(numbers)) == len(numbers) == 84
    for name, value in plain.items():
        np.testing.assert_array_equal(compiled[name], value, name)


def test_a_recurrent_layer_s_own_mask_is_constant_over_time():
    layer = keras.layers.SimpleRNN(
        32,
        None,
        kernel_initializer="identity",
        recurrent_initializer="zeros",
        dropout=0.5,
        return_sequences=True,
    )
    layer.build((1, 3, 32))
    (masks,), _ = traced(lambda: layer(tf.ones((1, 3, 32)), training=True))
    assert set(np.ravel(masks)) == {0, 2} and np.all(masks == masks[0])


def test_generators_with_one_seed_agree_call_for_call():
    left, right, other = (keras.random.SeedGenerator(seed) for seed in (7, 7, 8))
    order = left, left, other, right, right, right
    rows, _ = traced(lambda: [keras.random.uniform((), seed=each) for each in order])
    rows = list(map(float, rows))
    assert list(map(rows.index, rows)) == [0, 1, 2, 0, 1, 5]
