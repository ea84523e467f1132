"""A patch acts in the context that asked for it, and leaves nothing behind."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer.base import patches
from trainer.randomness import LayerDraws

EVERY = {
    f"{name}.{key}".rstrip("."): patch
    for name, held in vars(patches).items()
    for key, patch in (held.items() if isinstance(held, dict) and name.isupper() else [("", held)])
    if isinstance(patch, patches.Patch)
}


@pytest.mark.parametrize("name", EVERY)
def test_each_names_a_function_and_gives_it_back(name):
    places = EVERY[name].places
    before = [(getattr(owner, key), key in vars(owner)) for owner, key in places]
    with EVERY[name].replaced(lambda *_: "ours"):
        assert all(getattr(owner, key)() == "ours" for owner, key in places)
    assert [(getattr(owner, key), key in vars(owner)) for owner, key in places] == before


def test_an_inner_stand_in_is_given_the_outer():
    with (
        patches.GELU.replaced(lambda x: x + 1),
        patches.GELU.wrapped(lambda outer, x: 2 * outer(x)),
    ):
        assert tf.nn.gelu(3) == 8


def test_a_generator_s_thread_takes_none_of_the_model_s_draws():
    def noise():
        return keras.layers.GaussianNoise(1.0, seed=1)(tf.zeros(4), training=True).numpy()

    draws, wanted = LayerDraws(lambda: tf.constant(0, tf.int64)), noise()
    with draws.installed(), concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert np.array_equal(thread.submit(noise).result(), wanted) and not draws.calls
        assert not np.array_equal(noise(), wanted) and draws.calls == 1
