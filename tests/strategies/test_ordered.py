"""`--reduce=ordered`: the same bits, wherever the micro-batches run."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.engine import keras_models
from tests.support import as_argv, records, saved_weights, start, toy
from trainer import Config, UsageError, train
from trainer.assembly.experiment import open_experiment
from trainer.strategies import summation_tree

UPDATE = {"clip_norm": 0.5, "weight_decay": 0.01, "optimizer": "adam", "ema": 0.9, "batch_size": 40}


def pairwise(values):
    """The tree, level by level."""
    while len(values) > 1:
        values = [sum(values[i + 1 : i + 2], values[i]) for i in range(0, len(values), 2)]
    return values[0]


def test_any_division_of_the_micro_batches_makes_the_same_additions():
    random, differed = np.random.default_rng(0), 0
    for replicas, accum in random.integers(1, 12, (40, 2)).tolist():
        values = list(random.normal(size=(replicas * accum, 8)).astype("float32"))
        sums = {}
        for numbers in (range(r * accum, (r + 1) * accum) for r in range(replicas)):
            stack = []
            for number, merges in zip(numbers, summation_tree.merges(numbers), strict=True):
                stack.append(values[number])
                for _ in range(merges):
                    stack[-2:] = [stack[-2] + stack[-1]]
            sums |= dict(
                zip(summation_tree.subtrees(numbers), map(tf.constant, stack), strict=True)
            )
        total = summation_tree.total(sums, range(len(values)))
        assert np.array_equal(total, pairwise(values))
        differed += not np.array_equal(total, sum(values))
    assert differed > 20


def bits(**flags):
    """All of the state after ten steps, and the evaluation."""
    with open_experiment(Config(**toy(**UPDATE | {"reduce": "ordered"} | flags))) as experiment:
        experiment.advance(10)
        state = {key: value.tobytes() for key, value in experiment.state.values().items()}
        return state, experiment.evaluate()


@functools.cache
def on_one_device(micro_batches, **flags):
    return bits(grad_accum=micro_batches, **flags)


@pytest.mark.parametrize(
    ("same", "way"),
    [
        ({"xla": "off"}, {"towers": 6}),
        ({"xla": "off"}, {"towers": 2, "grad_accum": 3, "strategy": "mirrored", "input": "feed"}),
        ({"xla": "off"}, {"towers": 3, "grad_accum": 2, "variable_device": "balanced"}),
        ({"xla": "on"}, {"towers": 2, "grad_accum": 3, "strategy": "replicated"}),
        ({"xla": "on"}, {"towers": 3, "grad_accum": 2, "input": "stream"}),
        ({"place": "table=CPU:7,norm=CPU:8"}, {"towers": 2, "grad_accum": 3}),
        ({"optimizer": "lazy_adam", "precision": "mixed_float16"}, {"towers": 3, "grad_accum": 2}),
    ],
    ids=str,
)
@pytest.mark.stock_xla
def test_weights_state_and_metrics_have_the_same_bits(same, way):
    assert bits(**same, **way) == on_one_device(6, **same)


@pytest.mark.slow
def test_the_default_sum_does_not():
    one, two = (bits(reduce="auto", xla="off", towers=n, grad_accum=6 // n)[0] for n in (1, 2))
    assert one != two


@pytest.mark.slow
def test_workers_have_the_same_bits(tmp_path):
    flags = toy(**UPDATE | {"optimizer": "lazy_adam"}, reduce="ordered", xla="off", log_every=5)
    train(Config(**flags, grad_accum=6, run_dir=tmp_path / "one"))
    cluster = {"strategy": "multi_worker", "local_workers": 2, "towers": 3}
    process = start(*as_argv(flags | cluster | {"run_dir": tmp_path / "two"}))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "summed by ordered" in output, output
    one, two = (
        (
            {path: value.tobytes() for path, value in saved_weights(run).items()},
            [(record["loss"], record.get("eval")) for record in records(run)],
        )
        for run in (tmp_path / "one", tmp_path / "two")
    )
    assert one == two


@pytest.mark.parametrize("flag", [{"reduce_dtype": "float16"}, {"resident_split": True}])
def test_a_flag_that_would_undo_it_is_refused(flag):
    with pytest.raises(UsageError, match="depend on the replicas"):
        Config(strategy="replicated", reduce="ordered", **flag)


def test_a_layer_may_branch():
    class Branch(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight((4,), "ones")

        def call(self, x):
            is_on = tf.reduce_sum(self.gain) > 0
            return tf.cond(is_on, lambda: tf.tanh(x * self.gain), lambda: 2 * x)

        def compute_output_shape(self, shape):
            return shape

    def build():
        return keras_models.stack(keras.layers.Dense(4), Branch(), keras.layers.Dense(3))

    got = keras_models.ours(build, grad_accum=2, reduce="ordered", xla="off")
    keras_models.assert_close(got, keras_models.stock(build))


@pytest.mark.slow
def test_a_deep_model_that_branches_is_optimised_once_for_eight_towers():
    class Branch(keras.layers.Dense):
        def call(self, x):
            y = super().call(x)
            return x + keras.ops.cond(keras.ops.sum(self.kernel) > 0, lambda: y, lambda: -y) / 8

    def build():
        return keras_models.stack(*(Branch(4, "tanh") for _ in range(60)), keras.layers.Dense(3))

    with keras_models.opened(build, towers=8, batch_size=8) as experiment:
        assert experiment.xla.optimized_once
        experiment.advance(3)
        got = list(experiment.weights().values())
    keras_models.assert_close(got, keras_models.ours(build, batch_size=8, eager=True))
