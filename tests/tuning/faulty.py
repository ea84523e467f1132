"""Models that misbehave under some of the flags that `tune` tries."""

import os
import time

import keras
import tensorflow as tf


def pipeline():
    """It starts TensorFlow's runtime, which fixes the thread counts."""
    inputs = tf.reshape(tf.sin(tf.range(120.0)), [40, 3])
    return tf.data.Dataset.from_tensor_slices((inputs, tf.range(40) % 2))


def by_threads(spec):
    """With 97 threads an op it hangs, with one op at a time it dies, and with both it differs."""
    threads = tf.config.threading
    within, between = (
        threads.get_intra_op_parallelism_threads() == 97,
        threads.get_inter_op_parallelism_threads() == 1,
    )
    if within and not between:
        time.sleep(3600)
    if between and not within:
        os._exit(7)
    inputs = keras.Input(spec.input_shape)
    scaled = inputs * (1.01 if within else 1.0)
    return keras.Model(inputs, keras.layers.Dense(spec.num_classes, name="logits")(scaled))
