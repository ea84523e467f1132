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
