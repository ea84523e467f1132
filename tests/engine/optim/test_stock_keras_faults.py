"""Five results that stock Keras gets wrong in silence, with the right value under each strategy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.toys import OutputIsLoss, Weighted
from trainer import Config, Dataset, Generated, RunError
from trainer.assembly.experiment import open_experiment

pytestmark = pytest.mark.parametrize(
    "strategy",
    [
        {"towers": 2},
        {"towers": 2, "strategy": "replicated", "reduce": "ring"},
        {"towers": 2, "strategy": "mirrored"},
        {"grad_accum": 2},
    ],
    ids=["towers", "replicated", "mirrored", "grad_accum"],
)


def opened(layers, *batches, task=OutputIsLoss, **flags):
    """The batches come as given, so that the first half of each is the first shard's."""
    batches = [np.array(batch, "float32") for batch in batches]

    def model(spec):
        return task(keras.Sequential([keras.Input(spec.input_shape), *layers()], name="s"))

    flags = {"optimizer": "sgd", "learning_rate": 1.0, "xla": "off"} | flags
    dataset = Dataset(Generated(lambda: iter(batches)))
    return open_experiment(
        Config(
            model=model, dataset=dataset, batch_size=len(batches[0]), steps=len(batches), **flags
        )
    )


def copies(experiment, key):
    return np.array([variable.numpy() for variable in experiment.state.variables()[key]])


@pytest.mark.parametrize("optimizer", ["adam", "lazy_adam", "keras.optimizers:Adam"])
def test_a_row_looked_up_four_times_moves_once(strategy, optimizer):
    def layers():
        return [keras.layers.Embedding(3, 1, embeddings_initializer="zeros", name="table")]

    with opened(
        layers, [[1]] * 4, optimizer=optimizer, learning_rate=0.1, **strategy
    ) as experiment:
        experiment.advance(1)
        assert (
            np.abs(copies(experiment, "weights/s/table/embeddings")[..., 0] - [0, -0.1, 0]).max()
            < 1e-5
        )


def test_the_gradient_is_clipped_after_it_is_summed(strategy):
    with opened(
        lambda: [Weighted(name="w")], [[6, 0], [-6, 2]], clip_norm=1, **strategy
    ) as experiment:
        experiment.advance(1)  # the shards' gradients are (3, 0) and (-3, 1)
        assert np.abs(copies(experiment, "weights/s/w/w") - [0, -1]).max() < 1e-6


def test_infinity_on_one_replica_skips_the_step_everywhere(strategy):
    batches = [[1, 0], [60000, 1]], [[2, 0], [0, 4]]  # times the scale, 60000 overflows float16
    flags = {"precision": "mixed_float16", "loss_scale": 1024}
    with opened(lambda: [Weighted(name="w")], *batches, **flags, **strategy) as experiment:
        experiment.advance(1)
        assert not copies(experiment, "weights/s/w/w").any()
        assert copies(experiment, "loop/loss_scale") == 512
        experiment.advance(1)
        assert (copies(experiment, "weights/s/w/w") == [-1, -2]).all()
        assert copies(experiment, "loop/skipped_steps") == 1


def test_a_fault_that_no_loss_scale_cures_ends_the_run(strategy):
    flags = {"precision": "mixed_float16", "loss_scale": 2}
    with (
        opened(
            lambda: [Weighted(name="w")], *[[[1], [np.nan]]] * 3, **flags, **strategy
        ) as experiment,
        pytest.raises(RunError, match=r"Step 2: .* s/w/w"),
    ):
        experiment.advance(3)


def test_dropout_masks_differ_by_shard_and_by_step(strategy):
    class KeepsMasks(OutputIsLoss):
        def row_state(self, batch_size):
            return {"mask": np.zeros((batch_size, 64), "float32")}

        def forward(self, batch):
            batch.state["mask"] = self.model.layers[0](batch.inputs, training=True)
            return self.model.layers[1](tf.identity(batch.state["mask"]))

    masks = []
    with opened(
        lambda: [keras.layers.Dropout(0.5), Weighted()],
        *[np.ones((2, 64))] * 2,
        task=KeepsMasks,
        **strategy,
    ) as experiment:
        for _ in range(2):
            experiment.advance(1)
            masks += list(copies(experiment, "rows/mask")[0])
    assert len({mask.tobytes() for mask in masks}) == 4
    assert set(np.ravel(masks)) == {0, 2}


@pytest.mark.parametrize(("batch", "mean"), [([0, 0, 10, 10], 2.5), ([0, 0, 0, 10, 10], 2.0)])
def test_batch_norm_statistics_are_averaged_by_rows(strategy, batch, mean):
    with opened(
        lambda: [keras.layers.BatchNormalization(momentum=0.5, name="n")], np.c_[batch], **strategy
    ) as experiment:
        experiment.advance(1)
        assert np.abs(copies(experiment, "weights/s/n/moving_mean") - mean).max() < 1e-6
