import random

import keras
import numpy as np
import pytest
from PIL import Image
from trainer.input import crops
from trainer.input.loading import open_data
from trainer.input.sources import Request, open_inputs

import trainer
from tests.support import as_argv, largest_difference, saved_weights, start, trained_weights
from trainer import Config
from trainer.base.errors import UsageError
from trainer.cli.main import main

SIDE = 8


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pictures(tmp_path):
    """Noise of many sizes, in the order of their rows. The last is stored on its side."""
    draws, made, turned = np.random.default_rng(0), [], Image.Exif()
    turned[0x0112] = 6
    for row in range(12):
        made.append(draws.integers(0, 256, (*draws.integers(30, 60, 2), 3), np.uint8))
        path = tmp_path / "pets" / ("cat", "dog")[row // 6] / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(made[-1]).save(path)
    Image.fromarray(np.rot90(made[-1])).save(path, exif=turned)
    return made


@pytest.fixture
def flags(pictures, tmp_path):
    data = {"dataset": tmp_path / "pets", "image_size": SIDE, "augment": "crop"}
    return data | {
        "model": "mlp",
        "model_args": "hidden=4",
        "batch_size": 5,
        "steps": 7,
        "xla": "off",
    }


def resized(pixels, left, top, right, bottom):
    """A box of an image through a triangle filter that is as wide as the step, in float64."""

    def weights(start, stop, length):
        step = (stop - start) / SIDE
        centres = start + (np.arange(SIDE)[:, None] + 0.5) * step
        near = np.maximum(1 - np.abs(np.arange(length) + 0.5 - centres) / max(step, 1), 0)
        return near / near.sum(1, keepdims=True)

    down, across = weights(top, bottom, len(pixels)), weights(left, right, pixels.shape[1])
    return np.einsum("yh,hwc,xw->yxc", down, pixels, across)


def test_a_crop_is_cut_from_the_full_size_picture(pictures, flags):
    data = open_data(Config(**flags, seed=3, crop_area=0.2))[1]
    ids, epochs = np.tile(np.arange(12), 2), np.repeat([0, 5], 12)
    inputs, labels = data.crops.take(ids, epochs)
    assert np.array_equal(labels, ids // 6)
    for image, row, epoch in zip(inputs, ids, epochs, strict=True):
        draws = random.Random(f"3 {epoch} {row}")
        left, top, right, bottom = crops.box(draws, 0.2, 1, *pictures[row].shape[1::-1])
        part = pictures[row][top:bottom, left:right]
        assert np.abs(image - resized(part, 0, 0, right - left, bottom - top)).max() <= 1.01


def test_the_boxes_follow_the_imagenet_recipe():
    boxes = np.array([crops.box(random.Random(n), 0.08, 1, 500, 375) for n in range(4000)])
    across, down = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() == 0 and boxes[:, 2:].max(0).tolist() == [500, 375]
    draws = np.random.default_rng(0)
    area, ratio = draws.uniform(0.08, 1, 10**5), np.exp(draws.uniform(-1, 1, 10**5) * np.log(4 / 3))
    fits = (area * ratio <= 500 / 375) & (area / ratio <= 375 / 500)
    shares = np.linspace(0, 1, 11)
    for own, wanted in ((across * down / (500 * 375), area), (across / down, ratio)):
        assert np.quantile(own, shares) == pytest.approx(
            np.quantile(wanted[fits], shares), abs=0.02
        )
    assert (boxes[:, 0] / np.maximum(500 - across, 1)).mean() == pytest.approx(0.5, abs=0.02)
    assert (boxes[:, 1] / np.maximum(375 - down, 1)).mean() == pytest.approx(0.5, abs=0.02)


def test_the_draws_are_part_of_a_run_s_format_and_any_shape_gets_a_box():
    assert crops.box(random.Random("0 0 0"), 0.08, 1, 500, 375) == (202, 129, 472, 360)
    assert crops.box(random.Random(0), 0.08, 1, 3000, 30) == (1480, 0, 1520, 30)
    assert crops.box(random.Random(0), 0.08, 1, 1, 1) == (0, 0, 1, 1)


def test_held_out_and_new_pictures_get_the_centre_crop(pictures, flags, tmp_path):
    data = open_data(Config(**flags, test_split=0.25, validation_split=0.25))[1]
    every = open_inputs(Request(str(tmp_path / "pets")), data.layout).take(np.arange(12)).inputs
    for image, pixels in zip(every, pictures, strict=True):
        (y, x), half = np.divide(pixels.shape[:2], 2), min(pixels.shape[:2]) * 224 / 256 / 2
        assert np.abs(image - resized(pixels, x - half, y - half, x + half, y + half)).max() <= 1.01
    test = data.dataset.test
    assert np.array_equal(test.take(np.arange(3)).inputs, every[test.rows])


def test_held_out_pictures_are_never_cropped_for_training(flags, tmp_path):
    for row, path in enumerate(sorted((tmp_path / "pets").glob("*/*"))):
        Image.new("RGB", (40, 30), (row, 0, 0)).save(path)
    data = open_data(Config(**flags, test_split=0.25, validation_split=0.25))[1]
    ids = np.arange(data.examples)
    for cropped, plain in zip(data.crops.take(ids, ids), data.dataset.train.take(ids), strict=True):
        assert np.array_equal(cropped, plain)


def test_the_step_gets_the_same_crops_wherever_it_runs(flags):
    weights = trained_weights(**flags)
    assert largest_difference(weights, trained_weights(**flags, input="feed", towers=3)) < 1e-6
    assert largest_difference(weights, trained_weights(**flags, crop_area=0.9)) > 1e-4


def test_what_cannot_crop_is_refused(flags):
    class Encoding(trainer.Task):
        def encode(self, inputs):
            return inputs

    def encoding(spec):
        layers = [keras.Input(spec.input_shape), keras.layers.Flatten(), keras.layers.Dense(2)]
        return Encoding(keras.Sequential(layers))

    for other, words in (
        ({"input": "resident"}, "cannot be resident"),
        ({"dataset": "fashion_sample", "image_size": None}, "cuts from image files"),
        ({"augment": "flip", "crop_area": 0.5}, "--augment=crop"),
        ({"model": encoding, "model_args": None}, "`encode` sees it only once"),
    ):
        with pytest.raises(UsageError, match=words):
            trained_weights(**flags | other)


@pytest.mark.slow
def test_every_strategy_and_a_resume_give_the_same_bits(flags, tmp_path, capsys):
    flags |= {"augment": "crop,flip", "reduce": "ordered"}
    weights = trained_weights(**flags, grad_accum=2)
    for strategy in ("towers", "replicated", "mirrored"):
        assert not largest_difference(
            weights, trained_weights(**flags, strategy=strategy, towers=2)
        )
    argv = [*as_argv(flags), f"--run_dir={tmp_path}/run"]
    assert main([*argv, "--towers=2", "--stop_after=3"]) == 0
    assert "classes  2: cat, dog" in capsys.readouterr().out
    assert main([*argv, "--crop_area=0.5"]) == 2
    assert main([*argv, "--input=feed"]) == 0
    assert not largest_difference(weights, saved_weights(tmp_path / "run"))
    workers = ["--strategy=multi_worker", "--local_workers=2", f"--run_dir={tmp_path}/two"]
    process = start(*as_argv(flags), *workers)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert not largest_difference(weights, saved_weights(tmp_path / "two"))
