import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

import trainer
from tests import toys
from tests.support import records, saved_weights, toy
from trainer.training.observers.tensorboard import histogram

FLAGS = toy("plain", "plain_data", steps=12, log_every=2, eval_every=4, xla="off")


def train(path, **flags):
    fixed = {"model_args": "width=4", "validation_split": 0.2, "tensorboard": True}
    trainer.train(trainer.Config(**FLAGS | fixed | flags, run_dir=str(path)))


def reader(path):
    return EventAccumulator(str(path / "tensorboard"), {"tensors": 0}).Reload()


def series(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]


def assert_agrees_with_the_records(events, path):
    for tag, section, name in (
        ("train/loss", None, "loss"),
        ("train/learning_rate", None, "learning_rate"),
        ("machine/train_seconds", None, "train_seconds"),
        ("test/accuracy", "eval", "accuracy"),
        ("validation/loss", "validation", "loss"),
    ):
        holders = [(r["step"], r.get(section) if section else r) for r in records(path)]
        assert series(events, tag) == [(step, np.float32(h[name])) for step, h in holders if h]
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"


def test_tensorboard_reads_the_run_through_resumes(tmp_path):
    train(tmp_path, stop_after=4, tensorboard=False)
    train(tmp_path, stop_after=9)  # the resume takes back the record of step 9
    already_open = reader(tmp_path)
    assert [step for step, _ in series(already_open, "train/loss")] == [2, 4, 6, 8, 9]
    (file,) = (tmp_path / "tensorboard").iterdir()
    with file.open("ab") as torn:
        torn.write(b"\x40\0\0")  # as a kill in mid-write leaves it
    train(tmp_path)

    events = reader(tmp_path)
    assert_agrees_with_the_records(events, tmp_path)
    assert_agrees_with_the_records(already_open.Reload(), tmp_path)

    for path, weights in saved_weights(tmp_path).items():
        tag = f"weights/{path}"
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "histograms"
        (earlier, _), (last, buckets) = series(events, tag)
        assert (earlier, last) == (8, 12)
        assert (buckets[0, 0], buckets[-1, 1]) == (weights.min(), weights.max())
        below = [(weights < edge).sum() for edge in buckets[:-1, 1]]
        assert np.cumsum(buckets[:, 2]).tolist() == [*below, weights.size]

    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    flags = metadata.parse_session_start_info_plugin_data(content).hparams
    assert flags["learning_rate"].number_value == 0.05
    assert flags["model_args.width"].number_value == 4
    assert flags["optimizer"].string_value == "momentum"


def test_a_run_that_starts_over_leaves_no_old_events(tmp_path):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "weights.npz").unlink()
    train(tmp_path, steps=4, learning_rate=0.01)
    assert_agrees_with_the_records(reader(tmp_path), tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("weights", "count"),
    [([0, 0], 2), ([3, 3, 3], 3), ([1, np.inf, np.nan, -2], 2), ([], 0), (7, 1)],
)
def test_a_histogram_counts_every_finite_weight(weights, count, dtype):
    buckets = make_ndarray(histogram("w", np.array(weights, dtype)).tensor)
    assert buckets[:, 2].sum() == count
    assert (buckets[:, 0] < buckets[:, 1]).all()


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(trainer.UsageError, match=r"tf-towers\[tensorboard\]"):
        train(tmp_path)


def test_a_task_s_figure_is_an_image_at_the_last_step(tmp_path):
    picture = np.arange(18, dtype="uint8").reshape(2, 3, 3)

    class Drawing(trainer.Task):
        def figures(self):
            return {"Six pixels": picture}

    train(tmp_path, model=lambda spec: Drawing(toys.plain(spec)), model_args="")
    events = reader(tmp_path)
    (event,) = events.Tensors("figures/Six pixels")
    assert event.step == 12
    assert events.SummaryMetadata("figures/Six pixels").plugin_data.plugin_name == "images"
    np.testing.assert_array_equal(tf.io.decode_png(event.tensor_proto.string_val[-1]), picture)
