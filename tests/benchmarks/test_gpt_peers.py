"""The peers of `gpt` in the step race take the steps that we take."""

import json

import numpy as np
import pytest
from trainer.input import order

from benchmarks.peers import gpt_recipe
from tests.benchmarks.peers import run_in_peers, skip_without
from tests.language import written
from trainer import Config
from trainer.assembly.experiment import open_experiment

pytestmark = pytest.mark.slow
STEPS = 4
LOSSES = """
import sys, numpy as np
from benchmarks.peers import gpt_{framework} as peer
first = dict(np.load(sys.argv[1]))
batches = first.pop("batches")
training = peer.Training(first)
print([float(training.step(windows)) for windows in batches])
"""


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    ids = np.random.default_rng(0).zipf(1.3, 5000) % gpt_recipe.VOCABULARY
    text = written(folder / "a.txt", "".join(map(chr, ids + 48)))
    config = Config(
        config="shakespeare", dataset=text, lr_schedule="constant", warmup_steps=0, xla="off"
    )
    with open_experiment(config) as experiment:
        first, losses = experiment.network.values(), []
        for _ in range(STEPS):
            experiment.advance(1)
            losses.append(experiment.take_metrics()["loss"])
        positions = np.arange(STEPS * gpt_recipe.BATCH).reshape(STEPS, -1)
        starts, _ = order.examples_at(positions, len(experiment.data.dataset.train), config.seed)
    batches = ids[starts[..., None] + np.arange(gpt_recipe.CONTEXT + 1)]
    np.savez(folder / "first.npz", batches=batches, **first)
    return config, first, losses, folder / "first.npz"


def test_the_sizes_and_settings_are_the_presets(ours):
    (c, first, *_), r = ours, gpt_recipe
    assert {p: w.shape for p, w in r.first_weights().items()} == {
        p: w.shape for p, w in first.items()
    }
    assert (c.model_args["heads"], c.batch_size, c.learning_rate) == (r.HEADS, r.BATCH, r.RATE)
    assert (c.adam_beta_1, c.adam_beta_2, c.adam_epsilon) == (*r.BETAS, r.EPSILON)
    assert (c.weight_decay, c.clip_norm) == (r.DECAY, r.CLIP_NORM)


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_the_losses_are_ours(ours, framework):
    skip_without(framework)
    *_, losses, path = ours
    done = run_in_peers(LOSSES.format(framework=framework), path)
    assert done.returncode == 0, done.stderr
    assert losses[-1] < losses[0] - 0.3
    # PyTorch adds Adam's epsilon after the correction of its bias, and Keras before.
    assert json.loads(done.stdout) == pytest.approx(losses, rel=1e-4)
