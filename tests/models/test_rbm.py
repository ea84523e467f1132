"""The RBM, against a machine small enough to enumerate in NumPy."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from scipy.special import expit, logsumexp

import trainer
from tests.support import largest_difference, saved_weights, trained_weights
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment

VISIBLE, HIDDEN = 6, 4
NAMES = ("rbm/kernel", "rbm/visible_bias", "rbm/hidden_bias")


def states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def noisy_patterns(rows=200):
    random = np.random.default_rng(0)
    patterns = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]], bool)
    flips = random.random((rows, VISIBLE)) < 0.05
    return (patterns[random.integers(3, size=rows)] ^ flips).astype("float32")


DATA = noisy_patterns()


def flags(args=None, data=DATA, **more):
    defaults = {"batch_size": 20, "steps": 12, "xla": "off", "precision": "float64"}
    model_args = {"hidden": HIDDEN, **(args or {})}
    dataset = ((data, None), (data, None))
    return {"model": "rbm", "model_args": model_args, "dataset": dataset, **defaults, **more}


def log_weight(weights, visible):
    """The logarithm of the sum of exp(-energy) over every hidden state."""
    kernel, visible_bias, hidden_bias = (weights[name] for name in NAMES)
    hidden = states(len(hidden_bias))
    return logsumexp((visible @ kernel + hidden_bias) @ hidden.T, 1) + visible @ visible_bias


def log_likelihood(weights):
    return log_weight(weights, DATA).mean() - logsumexp(log_weight(weights, states(VISIBLE)))


def exact_gradient(weights):
    """Of the log-likelihood, by central differences."""
    gradient = {name: np.zeros_like(value) for name, value in weights.items()}
    for name, value in weights.items():
        for index in np.ndindex(value.shape):
            nudge = np.zeros_like(value)
            nudge[index] = 1e-5
            up, down = (log_likelihood(weights | {name: value + s * nudge}) for s in (1, -1))
            gradient[name][index] = (up - down) / 2e-5
    return gradient


def pseudo_likelihood(weights, data):
    own, flips = log_weight(weights, data), np.eye(data.shape[1])
    return np.mean(sum(own - np.logaddexp(own, log_weight(weights, abs(data - f))) for f in flips))


@contextlib.contextmanager
def at_random_weights(**given):
    with open_experiment(Config(**given)) as experiment:
        random = np.random.default_rng(1)
        weights = {k: random.normal(size=v.shape) for k, v in experiment.network.values().items()}
        experiment.network.assign(weights)
        yield experiment, weights


def estimate(args, steps):
    """The mean gradient that the step applies, at a rate too small to move the machine."""
    rate = 1e-8
    given = flags(args, batch_size=2000, steps=99, learning_rate=rate, lr_schedule="constant")
    with at_random_weights(**given) as (experiment, weights):
        experiment.advance(10)  # persistent chains settle
        before = experiment.network.values()
        experiment.advance(steps)
        after = experiment.network.values()
    return weights, {name: (after[name] - before[name]) / rate / steps for name in NAMES}


@pytest.mark.parametrize("args", [{}, {"persistent": False, "k": 2}], ids=["pcd", "cd"])
def test_training_raises_the_exact_likelihood(args):
    given = flags(args, steps=1500, learning_rate=0.3, precision="float32", xla="on")
    with open_experiment(Config(**given)) as experiment:
        first = log_likelihood(experiment.network.values())
        experiment.advance(1500)
        last = log_likelihood(experiment.network.values())
    shares = np.unique(DATA, axis=0, return_counts=True)[1] / len(DATA)
    ceiling = shares @ np.log(shares)
    assert last - first > 0.8 * (ceiling - first) > 1


@pytest.mark.parametrize("args", [{}, {"persistent": False, "k": 12}], ids=["pcd", "cd12"])
def test_the_gradient_estimate_agrees_with_the_exact_gradient(args):
    weights, found = estimate(args, steps=25)
    exact = exact_gradient(weights)
    assert np.abs(exact["rbm/kernel"]).max() > 0.3
    assert largest_difference(found, exact) < 0.012  # 50,000 samples: a deviation of 0.002


def test_cd1_has_the_bias_that_theory_gives_it():
    weights, found = estimate({"persistent": False}, steps=25)
    kernel, visible_bias, hidden_bias = (weights[name] for name in NAMES)

    def chance(of, logits):
        return np.exp(logits @ of.T - np.logaddexp(0, logits).sum(1, keepdims=True))

    visible, hidden = states(VISIBLE), states(HIDDEN)
    upward = chance(hidden, DATA @ kernel + hidden_bias).mean(0)
    after_one_sweep = upward @ chance(visible, hidden @ kernel.T + visible_bias)
    expected = DATA.T @ expit(DATA @ kernel + hidden_bias) / len(DATA)
    expected -= visible.T * after_one_sweep @ expit(visible @ kernel + hidden_bias)
    assert np.abs(found["rbm/kernel"] - expected).max() < 0.012
    assert np.abs(exact_gradient(weights)["rbm/kernel"] - expected).max() > 0.04


@pytest.mark.parametrize(("units", "tolerance"), [(VISIBLE, 1e-9), (37, 0.02)])
def test_the_reported_figures_match_numpy(units, tolerance):
    data = np.random.default_rng(0).integers(2, size=(2000, units)).astype("float32")
    given = flags(data=data, batch_size=2000, learning_rate=0)
    with at_random_weights(**given) as (experiment, weights):
        evaluated = experiment.evaluate()["test"]
        experiment.advance(12)
        trained = experiment.take_metrics()
    kernel, visible_bias, hidden_bias = (weights[name] for name in NAMES)
    rebuilt = expit(expit(data @ kernel + hidden_bias) @ kernel.T + visible_bias)
    error, score = np.mean((rebuilt - data) ** 2), pseudo_likelihood(weights, data)
    assert evaluated["pseudo_likelihood"] == pytest.approx(score, rel=tolerance)
    assert evaluated["loss"] == -evaluated["pseudo_likelihood"]
    assert evaluated["reconstruction_error"] == pytest.approx(error, rel=1e-9)
    assert trained["pseudo_likelihood"] == pytest.approx(score, rel=0.04)
    assert trained["reconstruction_error"] == pytest.approx(error, rel=0.04)


@functools.cache
def on_one_shard(precision):
    return trained_weights(**flags(precision=precision))


@pytest.mark.parametrize(
    ("precision", "way"),
    [
        ("float64", {"towers": 3}),
        ("float64", {"towers": 2, "strategy": "replicated", "reduce": "ring"}),
        ("float64", {"towers": 2, "strategy": "mirrored"}),
        ("float64", {"grad_accum": 2, "xla": "on"}),
        ("float32", {"towers": 2, "grad_accum": 2, "strategy": "mirrored"}),
    ],
)
def test_strategies_and_shards_change_nothing(precision, way):
    weights = trained_weights(**flags(precision=precision, **way))
    assert weights["rbm/kernel"].dtype == precision
    tolerance = 1e-10 if precision == "float64" else 1e-6
    assert largest_difference(weights, on_one_shard(precision)) < tolerance


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns(precision):
    weights = trained_weights(**flags(precision=precision, steps=400, learning_rate=0.5))
    assert log_likelihood(weights) > log_likelihood(on_one_shard("float32")) + 0.8


def test_a_resume_takes_up_the_chains(tmp_path):
    # Strong weights make the chains remember where they were.
    strong = {name: 3 * np.sign(value) for name, value in on_one_shard("float64").items()}
    np.savez(tmp_path / "strong.npz", **strong)
    given = flags(init_from=tmp_path / "strong.npz")
    trainer.train(Config(**given, run_dir=tmp_path / "run", stop_after=5))
    trainer.train(Config(**given, run_dir=tmp_path / "run"))
    resumed = saved_weights(tmp_path / "run")
    with open_experiment(Config(**given)) as experiment:
        experiment.advance(5)
        at_stop = experiment.state.values()
        experiment.advance(7)
        assert largest_difference(resumed, experiment.network.values()) == 0
        experiment.restore(at_stop | {"rows/chains": 0 * at_stop["rows/chains"]})
        experiment.advance(7)
        assert largest_difference(resumed, experiment.network.values()) > 1e-4


def test_grey_pixels_are_thresholded_or_sampled():
    images = np.tile(np.array([[51, 204], [0, 255]], "uint8"), (200, 1, 1))
    means = {}
    for way in ("threshold", "sample"):
        given = flags({"binarize": way}, images, batch_size=200, steps=50)
        means[way] = expit(trained_weights(**given)["rbm/visible_bias"])
    np.testing.assert_allclose(means["threshold"], [0, 1, 0, 1], atol=0.03)
    np.testing.assert_allclose(means["sample"], [0.2, 0.8, 0, 1], atol=0.03)


def test_the_figures_show_each_filter_and_what_the_machine_believes():
    images = np.random.default_rng(0).integers(256, size=(30, 3, 2, 1), dtype="uint8")
    with open_experiment(Config(**flags(data=images))) as experiment:
        kernel = np.zeros((6, HIDDEN))
        kernel[1, 2] = 0.5
        bias = np.array([30, 30, -30, -30, 30, -30.0])
        experiment.network.assign({"rbm/kernel": kernel, "rbm/visible_bias": bias})
        filters, samples = experiment.task.figures().values()
    assert (filters.shape, samples.shape) == ((5, 4 * HIDDEN), (40, 32))
    np.testing.assert_allclose(filters[1:4, 1:3], [[0.5, 1], [0.5, 0.5], [0.5, 0.5]])
    np.testing.assert_allclose(samples[6:9, 5:7], [[1, 1], [0, 0], [1, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("args", "data", "message"),
    [
        ({"k": 0}, DATA, "k=0 must be"),
        ({"hidden": 2.5}, DATA, "hidden=2.5 must be"),
        ({"binarize": "round"}, DATA, "threshold or sample"),
        ({}, DATA * 255, "full_scale=255"),
        ({}, DATA.astype("uint8"), "full_scale=1"),
        ({}, DATA - 1, "from -1 to 0. Rescale"),
        ({}, {"a": DATA, "b": DATA}, "one array of numbers"),
    ],
)
def test_what_it_cannot_model_is_refused(args, data, message):
    with pytest.raises(UsageError, match=message):
        trained_weights(**flags(args, data))
