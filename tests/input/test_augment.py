import numpy as np
import tensorflow as tf

from tests.support import largest_difference, toy, trained_weights
from trainer import augmentation


def test_a_window_is_a_reflect_padded_crop():
    random = np.random.default_rng(0)
    images = random.random((40, 6, 7, 2)).astype("float32")
    corners, mirrored = random.integers(-3, 5, (40, 2)), random.random(40) < 0.5
    padded = np.pad(images, [(0, 0), (3, 3), (3, 3), (0, 0)], "reflect")
    expected = [
        image[top + 3 : top + 7, left + 3 : left + 8][:, :: -1 if flip else 1]
        for image, (top, left), flip in zip(padded, corners, mirrored, strict=True)
    ]
    assert np.array_equal(
        augmentation.window(
            tf.constant(images), tf.constant(corners), (4, 5), tf.constant(mirrored)
        ),
        expected,
    )


def test_augmentation_by_flag_acts_and_does_not_depend_on_the_shards():
    flags = toy("plain", "image_data", steps=4, xla="off")
    both = trained_weights(**flags, augment="flip,shift")
    assert largest_difference(both, trained_weights(**flags, augment="flip,shift", towers=3)) < 1e-6
    flipped = trained_weights(**flags, augment="flip")
    assert (
        min(largest_difference(flipped, other) for other in (both, trained_weights(**flags))) > 1e-3
    )
